"""The prologue and epilogue of Barlow Twins in torch."""

import torch
from torch import Tensor

from .barlow_twins import VARIANCE_EPSILON
from .operators import working_dtype


def standardise(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Both inputs, stacked, with centred columns of unit length; and the factors that scaled those columns."""
    units = torch.stack([a, b]).to(working_dtype(a)).contiguous()
    units -= units.mean(1, keepdim=True)
    scales = units.square().sum(1, keepdim=True).add_(len(a) * VARIANCE_EPSILON).rsqrt_()
    return units.mul_(scales), scales


def loss_and_gradients(
    units: Tensor, scales: Tensor, products: Tensor, off_diagonal: float, excess: float
) -> tuple[Tensor, Tensor]:
    """`excess` is the weight with which the products count C's diagonal, which the loss must give back."""
    diagonal = (units[0] * units[1]).sum(0)
    squares = (units[: len(products)] * products).sum(1)  # of each row of C, then of each column
    loss = ((diagonal - 1).square() + off_diagonal * squares[0] - excess * diagonal.square()).sum()
    slope = diagonal - 1 - excess * diagonal
    radial = off_diagonal * squares + slope * diagonal
    for side, gradient in enumerate(products):
        scale = 2 * scales[side]
        gradient.mul_(off_diagonal * scale).addcmul_(units[1 - side], slope * scale)
        gradient.addcmul_(units[side], radial[side] * scale, value=-1)
    return loss, products
