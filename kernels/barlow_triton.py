"""The prologue and epilogue of Barlow Twins in Triton. A program owns a few columns of one side.

The columns have unit length, so the products between these kernels can run in float16 without overflow.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .barlow_twins import VARIANCE_EPSILON
from .operators import ceil_div

ROWS = tl.constexpr(256)
LANES = tl.constexpr(16)
EPSILON = tl.constexpr(VARIANCE_EPSILON)
WARPS = 8


@triton.jit
def _tile(top: tl.tensor, lanes: tl.tensor, count: tl.tensor, width: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    rows = top + tl.arange(0, ROWS)[:, None]
    return rows.to(tl.int64) * width + lanes[None, :], (rows < count) & (lanes[None, :] < width)


@triton.jit
def _standardise_side(x: tl.tensor, units: tl.tensor, scales: tl.tensor, count: tl.tensor, width: tl.tensor) -> None:
    lanes = tl.program_id(0) * LANES + tl.arange(0, LANES)
    sums = tl.zeros((ROWS, LANES), tl.float32)
    for top in range(0, count, ROWS):
        offsets, inside = _tile(top, lanes, count, width)
        sums += tl.load(x + offsets, inside, 0.0).to(tl.float32)
    mean = tl.sum(sums, 0)[None, :] / count
    squares = tl.zeros((ROWS, LANES), tl.float32)
    for top in range(0, count, ROWS):
        offsets, inside = _tile(top, lanes, count, width)
        centred = tl.where(inside, tl.load(x + offsets, inside, 0.0).to(tl.float32) - mean, 0.0)
        squares += centred * centred
    scale = tl.rsqrt(tl.sum(squares, 0) + count * EPSILON)
    tl.store(scales + lanes, scale, lanes < width)
    for top in range(0, count, ROWS):
        offsets, inside = _tile(top, lanes, count, width)
        centred = tl.load(x + offsets, inside, 0.0).to(tl.float32) - mean
        tl.store(units + offsets, (centred * scale[None, :]).to(tl.float16), inside)


@triton.jit
def standardise_columns(
    a: tl.tensor, b: tl.tensor, units: tl.tensor, scales: tl.tensor, count: tl.tensor, width: tl.tensor
) -> None:
    side = tl.program_id(1).to(tl.int64)
    if side == 0:  # two calls, as the inputs may differ in type
        _standardise_side(a, units, scales, count, width)
    else:
        _standardise_side(b, units + side * count * width, scales + width, count, width)


@triton.jit
def finish_columns(
    units: tl.tensor, scales: tl.tensor, products: tl.tensor, losses: tl.tensor, gradients: tl.tensor,
    count: tl.tensor, width: tl.tensor, off_diagonal: tl.tensor, excess: tl.tensor,
) -> None:  # fmt: skip
    side = tl.program_id(1).to(tl.int64)
    lanes = tl.program_id(0) * LANES + tl.arange(0, LANES)
    own, other = units + side * count * width, units + (1 - side) * count * width
    products += side * count * width
    gradients += side * count * width

    diagonal_terms = tl.zeros((ROWS, LANES), tl.float32)
    square_terms = tl.zeros((ROWS, LANES), tl.float32)
    for top in range(0, count, ROWS):
        offsets, inside = _tile(top, lanes, count, width)
        unit = tl.load(own + offsets, inside, 0.0).to(tl.float32)
        diagonal_terms += unit * tl.load(other + offsets, inside, 0.0).to(tl.float32)
        square_terms += unit * tl.load(products + offsets, inside, 0.0).to(tl.float32)
    diagonal, squares = tl.sum(diagonal_terms, 0), tl.sum(square_terms, 0)
    loss = (diagonal - 1) * (diagonal - 1) + off_diagonal * squares - excess * diagonal * diagonal
    tl.store(losses + lanes, loss, (lanes < width) & (side == 0))

    slope = diagonal - 1 - excess * diagonal
    radial = off_diagonal * squares + slope * diagonal
    scale = 2 * tl.load(scales + side * width + lanes, lanes < width, 0.0)
    for top in range(0, count, ROWS):
        offsets, inside = _tile(top, lanes, count, width)
        gradient = off_diagonal * tl.load(products + offsets, inside, 0.0).to(tl.float32)
        gradient += slope[None, :] * tl.load(other + offsets, inside, 0.0).to(tl.float32)
        gradient -= radial[None, :] * tl.load(own + offsets, inside, 0.0).to(tl.float32)
        tl.store(gradients + offsets, gradient * scale[None, :], inside)


def standardise(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    count, width = a.shape
    units = a.new_empty((2, count, width), dtype=torch.float16)
    scales = a.new_empty((2, width), dtype=torch.float32)
    standardise_columns[(ceil_div(width, LANES.value), 2)](
        a.contiguous(), b.contiguous(), units, scales, count, width, num_warps=WARPS
    )
    return units, scales


def loss_and_gradients(
    units: Tensor, scales: Tensor, products: Tensor, off_diagonal: float, excess: float
) -> tuple[Tensor, Tensor]:
    sides, count, width = products.shape
    losses, gradients = scales.new_empty(width), scales.new_empty(products.shape)
    finish_columns[(ceil_div(width, LANES.value), sides)](
        units, scales, products, losses, gradients, count, width, off_diagonal, excess, num_warps=WARPS
    )
    return losses.sum(), gradients
