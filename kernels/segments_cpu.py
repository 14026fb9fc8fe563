"""The segments' sums in plain PyTorch."""

import torch
from torch import Tensor

from .operators import working_dtype
from .segments import multiply_add


def sums(x: Tensor, weights: Tensor | None, scale: Tensor | None, shift: Tensor | None) -> tuple[Tensor, Tensor]:
    x = x.to(working_dtype(x))
    w = x if weights is None else weights.to(x.dtype)
    if scale is not None and shift is not None:
        w = torch.where(multiply_add(x, scale, shift) > 0, w, 0)
    return w.sum(1), (w * x).sum(1)
