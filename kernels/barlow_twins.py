"""Barlow Twins, as library matrix products between a fused prologue and a fused epilogue.

With the columns of A and B centred and scaled to unit length, C = A'B. The squares of C have the gradients 2 B C' and
2 A C, and their sum is <A, B C'>. So loss and gradients all follow from those two products, column by column.
"""

import torch
from torch import Tensor

from .operators import backend, check_inputs, define, wants_gradient, working_dtype

VARIANCE_EPSILON = 1e-5


def barlow(a: Tensor, b: Tensor, *, off_diagonal: float) -> Tensor:
    """Barlow Twins (Zbontar et al. 2021): sum_i (C_ii - 1)^2 + off_diagonal * sum_{i != j} C_ij^2, unscaled.

    C is the cross-correlation of the columns of `a` and `b` over the batch. Both get a gradient.
    """
    check_inputs(("rows", "width"), a=a, b=b)
    return _barlow(a, b, off_diagonal, 2 if wants_gradient(b) else 1)[0]


def _products(units: Tensor, sides: int) -> tuple[Tensor, bool]:
    """B C' and, for a second side, A C, by the cheaper route; and whether C kept its diagonal in them."""
    _, rows, width = units.shape
    a, b = units.unbind()
    products = units.new_empty(sides, rows, width)  # autocast leaves the `out=` forms alone
    through_rows = 2 * sides * rows < (1 + sides) * width
    if through_rows:  # B C' = (B B') A
        factors = [(torch.mm(y, y.T, out=a.new_empty(rows, rows)), x) for x, y in [(a, b), (b, a)][:sides]]
    else:
        correlation = torch.mm(a.T, b, out=a.new_empty(width, width))
        correlation.diagonal().zero_()  # near convergence, its rounding would swamp the other entries
        factors = [(b, correlation.T), (a, correlation)]
    for (left, right), product in zip(factors, products.unbind(), strict=False):
        torch.mm(left, right, out=product)
    return products, through_rows


def _compute(a: Tensor, b: Tensor, off_diagonal: float, sides: int) -> tuple[Tensor, Tensor]:
    """The loss, and its gradients with respect to the first `sides` inputs."""
    kernels = backend("barlow", a)
    units, scales = kernels.standardise(a, b)
    products, with_diagonal = _products(units, sides)
    return kernels.loss_and_gradients(units, scales, products, off_diagonal, off_diagonal if with_diagonal else 0.0)


def _fake(a: Tensor, b: Tensor, off_diagonal: float, sides: int) -> tuple[Tensor, Tensor]:
    return a.new_empty((), dtype=working_dtype(a)), a.new_empty(sides, *a.shape, dtype=working_dtype(a))


_barlow = define("barlow", _compute, _fake, lambda upstream, gradients: (gradients * upstream).unbind())
