"""POD in Triton, bound by memory traffic: two maps are read forward, and one is read and one written backward.

Tiles are (channels, height, width), always of the whole width. Shapes are compile-time constants, as a network has few,
and this lets the compiler vectorise along whichever axis is dense. An image's pooled sums are laid out like a map with
height + width pixels, in the maps' own memory format.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .operators import NORM_FLOOR, ceil_div, next_power_of_2
from .pod import DISTANCE_FLOOR

FLOOR = tl.constexpr(NORM_FLOOR)
NOISE = tl.constexpr(DISTANCE_FLOOR)


class Tile(NamedTuple):
    elements: int
    run: int  # the least channels (in channels-last memory) or pixels (otherwise) that are read together
    warps: int
    stages: int


POOL_TILE = Tile(2048, 16, 2, 5)
SPREAD_TILE = Tile(8192, 64, 8, 1)
LONGEST_STEP = 16384  # of the pooled sums, compared at once


@triton.jit
def _offsets(c: tl.tensor, pixel: tl.tensor, C: tl.constexpr, PIXELS: tl.constexpr, LAST: tl.constexpr) -> tl.tensor:
    return pixel * C + c if LAST else c * PIXELS + pixel


@triton.jit
def _pool_image(
    image: tl.tensor, pooled: tl.tensor, first_channel: tl.tensor,
    C: tl.constexpr, H: tl.constexpr, W: tl.constexpr, LAST: tl.constexpr,
    TILE_C: tl.constexpr, TILE_H: tl.constexpr, TILE_W: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    c = first_channel + tl.arange(0, TILE_C)[:, None, None]
    w = tl.arange(0, TILE_W)[None, None, :]
    # Summed over the tile's height only after the loop, which then needs one exchange between threads, not two.
    columns = tl.zeros((TILE_C, TILE_H, TILE_W), tl.float32)
    for top in tl.range(0, H, TILE_H, num_stages=STAGES):
        h = top + tl.arange(0, TILE_H)[None, :, None]
        values = tl.load(image + _offsets(c, h * W + w, C, H * W, LAST), (c < C) & (h < H) & (w < W), 0.0)
        squares = values.to(tl.float32) * values.to(tl.float32)
        columns += squares
        tl.store(pooled + _offsets(c, h, C, H + W, LAST), tl.sum(squares, 2, keep_dims=True), (c < C) & (h < H))
    tl.store(pooled + _offsets(c, H + w, C, H + W, LAST), tl.sum(columns, 1, keep_dims=True), (c < C) & (w < W))


@triton.jit
def pool(
    student: tl.tensor, teacher: tl.tensor, pooled_student: tl.tensor, pooled_teacher: tl.tensor,
    C: tl.constexpr, H: tl.constexpr, W: tl.constexpr, LAST: tl.constexpr,
    TILE_C: tl.constexpr, TILE_H: tl.constexpr, TILE_W: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    BLOCKS: tl.constexpr = (C + TILE_C - 1) // TILE_C
    n, channel = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(0) % BLOCKS * TILE_C
    image, sums = n * (C * H * W), n * (C * (H + W))
    if tl.program_id(1) == 0:  # two calls, as the maps may differ in type
        _pool_image(student + image, pooled_student + sums, channel, C, H, W, LAST, TILE_C, TILE_H, TILE_W, STAGES)
    else:
        _pool_image(teacher + image, pooled_teacher + sums, channel, C, H, W, LAST, TILE_C, TILE_H, TILE_W, STAGES)


@triton.jit
def _inverse_norm(vector: tl.tensor, LENGTH: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    squares = 0.0
    for start in range(0, LENGTH, STEP):
        i = start + tl.arange(0, STEP)
        values = tl.load(vector + i, i < LENGTH, 0.0)
        squares += tl.sum(values * values)
    return 1 / tl.maximum(tl.sqrt(squares), FLOOR)


@triton.jit
def compare(
    student: tl.tensor, teacher: tl.tensor, distances: tl.tensor, LENGTH: tl.constexpr, STEP: tl.constexpr
) -> None:
    """Store an image's distance, and replace the student's pooled sums by the batch mean's gradient."""
    n = tl.program_id(0).to(tl.int64)
    student += n * LENGTH
    teacher += n * LENGTH
    student_scale, teacher_scale = _inverse_norm(student, LENGTH, STEP), _inverse_norm(teacher, LENGTH, STEP)
    squares = 0.0
    radial = 0.0
    for start in range(0, LENGTH, STEP):
        i = start + tl.arange(0, STEP)
        unit = tl.load(student + i, i < LENGTH, 0.0) * student_scale
        difference = unit - tl.load(teacher + i, i < LENGTH, 0.0) * teacher_scale
        squares += tl.sum(difference * difference)
        radial += tl.sum(difference * unit)
    distance = tl.sqrt(squares)
    tl.store(distances + n, distance)
    scale = tl.where(distance < NOISE, 0.0, student_scale / (tl.maximum(distance, NOISE) * tl.num_programs(0)))
    for start in range(0, LENGTH, STEP):
        i = start + tl.arange(0, STEP)
        unit = tl.load(student + i, i < LENGTH, 0.0) * student_scale
        difference = unit - tl.load(teacher + i, i < LENGTH, 0.0) * teacher_scale
        tl.debug_barrier()  # on a short vector several warps load the same sums, which one of them now overwrites
        tl.store(student + i, (difference - unit * radial) * scale, i < LENGTH)


@triton.jit
def spread(
    upstream: tl.tensor, pooled_gradient: tl.tensor, student: tl.tensor, gradient: tl.tensor,
    C: tl.constexpr, H: tl.constexpr, W: tl.constexpr, LAST: tl.constexpr,
    TILE_C: tl.constexpr, TILE_H: tl.constexpr, TILE_W: tl.constexpr,
) -> None:  # fmt: skip
    BLOCKS_C: tl.constexpr = (C + TILE_C - 1) // TILE_C
    BLOCKS_H: tl.constexpr = (H + TILE_H - 1) // TILE_H
    block = tl.program_id(0)
    n = (block // (BLOCKS_C * BLOCKS_H)).to(tl.int64)
    c = block % BLOCKS_C * TILE_C + tl.arange(0, TILE_C)[:, None, None]
    h = block // BLOCKS_C % BLOCKS_H * TILE_H + tl.arange(0, TILE_H)[None, :, None]
    w = tl.arange(0, TILE_W)[None, None, :]
    offsets, inside = _offsets(c, h * W + w, C, H * W, LAST), (c < C) & (h < H) & (w < W)
    values = tl.load(student + n * (C * H * W) + offsets, inside, 0.0).to(tl.float32)
    pooled_gradient += n * (C * (H + W))
    rows = tl.load(pooled_gradient + _offsets(c, h, C, H + W, LAST), (c < C) & (h < H), 0.0)
    columns = tl.load(pooled_gradient + _offsets(c, H + w, C, H + W, LAST), (c < C) & (w < W), 0.0)
    result = (rows + columns) * (2 * tl.load(upstream)) * values
    tl.store(gradient + n * (C * H * W) + offsets, result.to(gradient.dtype.element_ty), inside)


@functools.cache
def tile_shape(tile: Tile, channels: int, height: int, width: int, channels_last: bool) -> tuple[int, int, int]:
    """Fill the tile along the dense axes first."""
    channels, height, width = map(next_power_of_2, (channels, height, width))
    lines = max(tile.elements // width, 1)
    least_channels = min(tile.run, channels, max(4 * lines, 1)) if channels_last else 1
    rows = min(height, max(lines // least_channels, 1), height if channels_last else max(8 * tile.run // width, 1))
    return min(channels, max(lines // rows, least_channels)), rows, width


def forward(student: Tensor, teacher: Tensor, channels_last: bool) -> tuple[Tensor, Tensor]:
    batch, channels, height, width = student.shape
    length = channels * (height + width)
    pooled = student.new_empty((batch, length), dtype=torch.float32)
    pooled_teacher, distances = torch.empty_like(pooled), pooled.new_empty(batch)
    layout = channels, height, width, channels_last
    shape = tile_shape(POOL_TILE, *layout)
    pool[(batch * ceil_div(channels, shape[0]), 2)](
        student, teacher, pooled, pooled_teacher, *layout, *shape, POOL_TILE.stages, num_warps=POOL_TILE.warps
    )
    step = min(next_power_of_2(length), LONGEST_STEP)
    # With fused multiply-adds, equal maps would not cancel exactly.
    compare[(batch,)](pooled, pooled_teacher, distances, length, step, num_warps=16, enable_fp_fusion=False)
    return distances.mean(), pooled


def backward(upstream: Tensor, pooled_gradient: Tensor, student: Tensor, gradient: Tensor, channels_last: bool) -> None:
    batch, channels, height, width = student.shape
    layout = channels, height, width, channels_last
    shape = tile_shape(SPREAD_TILE, *layout)
    spread[(batch * ceil_div(channels, shape[0]) * ceil_div(height, shape[1]),)](
        upstream, pooled_gradient, student, gradient, *layout, *shape, num_warps=SPREAD_TILE.warps
    )
