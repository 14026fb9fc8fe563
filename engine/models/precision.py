"""The way out of mixed precision, for small layers whose outputs are compared closely."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def in_fp32(x: Tensor) -> AbstractContextManager:
    return nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)
