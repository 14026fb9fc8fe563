"""The segments' sums in Triton: one read of the maps, and no atomics, so the result is repeatable.

A segment is cut into as many parts as fill the device, and a second launch adds up the parts.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .operators import ceil_div, next_power_of_2


class Tiling(NamedTuple):
    elements: int
    channels: int
    warps: int
    stages: int
    programs: int
    backwards: bool


TILING = Tiling(2048, 64, 4, 3, 1056, True)
PART_CHANNELS = 8  # one sector of fp32


@triton.jit
def sum_parts(
    x: tl.tensor, weights: tl.tensor, scale: tl.tensor, shift: tl.tensor, totals: tl.tensor, products: tl.tensor,
    LENGTH: tl.constexpr, C: tl.constexpr, PART: tl.constexpr,
    TILE_L: tl.constexpr, TILE_C: tl.constexpr, STAGES: tl.constexpr, BACKWARDS: tl.constexpr,
) -> None:  # fmt: skip
    BLOCKS: tl.constexpr = (C + TILE_C - 1) // TILE_C
    PARTS: tl.constexpr = (LENGTH + PART - 1) // PART
    # Last to first: the cache holds the end of what was just written, and keeps the start for the next kernel.
    program = tl.num_programs(0) - 1 - tl.program_id(0) if BACKWARDS else tl.program_id(0)
    part, c = program // BLOCKS, program % BLOCKS * TILE_C + tl.arange(0, TILE_C)[None, :]
    segment, start = part // PARTS, part % PARTS * PART
    base = (segment.to(tl.int64) * LENGTH + start) * C
    if scale is not None:
        factor, offset = tl.load(scale + segment * C + c, c < C), tl.load(shift + segment * C + c, c < C)
    total = tl.zeros((TILE_L, TILE_C), tl.float32)
    product = tl.zeros((TILE_L, TILE_C), tl.float32)
    for done in tl.range(0, PART, TILE_L, num_stages=STAGES):
        position = done + tl.arange(0, TILE_L)[:, None]
        inside = (start + position < LENGTH) & (c < C)
        values = tl.load(x + base + position * C + c, inside, 0.0).to(tl.float32)
        w = values if weights is None else tl.load(weights + base + position * C + c, inside, 0.0).to(tl.float32)
        if scale is not None:
            w = tl.where(values * factor + offset > 0, w, 0.0)
        total += w
        product += w * values
    tl.store(totals + part * C + c, tl.sum(total, 0, keep_dims=True), c < C)
    tl.store(products + part * C + c, tl.sum(product, 0, keep_dims=True), c < C)


@triton.jit
def join_parts(
    part_totals: tl.tensor, part_products: tl.tensor, totals: tl.tensor, products: tl.tensor,
    PARTS: tl.constexpr, C: tl.constexpr, TILE_P: tl.constexpr, TILE_C: tl.constexpr,
) -> None:  # fmt: skip
    segment, part = tl.program_id(0), tl.arange(0, TILE_P)[:, None]
    c = tl.program_id(1) * TILE_C + tl.arange(0, TILE_C)[None, :]
    offsets, inside = (segment * PARTS + part) * C + c, (part < PARTS) & (c < C)
    total, product = tl.load(part_totals + offsets, inside, 0.0), tl.load(part_products + offsets, inside, 0.0)
    tl.store(totals + segment * C + c, tl.sum(total, 0, keep_dims=True), c < C)
    tl.store(products + segment * C + c, tl.sum(product, 0, keep_dims=True), c < C)


def sums(x: Tensor, weights: Tensor | None, scale: Tensor | None, shift: Tensor | None) -> tuple[Tensor, Tensor]:
    segments, length, channels = x.shape
    tile_c = min(next_power_of_2(channels), TILING.channels)
    tile_l = min(next_power_of_2(length), TILING.elements // tile_c)
    blocks = ceil_div(channels, tile_c)
    tiles_per_part = max(4, ceil_div(ceil_div(length, tile_l), max(1, TILING.programs // (segments * blocks))))
    part = tile_l * min(tiles_per_part, ceil_div(length, tile_l))
    parts = ceil_div(length, part)

    def pair(rows: int) -> tuple[Tensor, Tensor]:
        return x.new_empty(rows, channels, dtype=torch.float32), x.new_empty(rows, channels, dtype=torch.float32)

    of_parts = pair(segments * parts)
    sum_parts[(segments * parts * blocks,)](
        x, weights, scale, shift, *of_parts, length, channels, part, tile_l, tile_c, TILING.stages, TILING.backwards,
        num_warps=max(1, TILING.warps * tile_l * tile_c // TILING.elements),
    )  # fmt: skip
    if parts == 1:
        return of_parts
    whole, tile_p = pair(segments), next_power_of_2(parts)
    tile_c = min(tile_c, max(PART_CHANNELS, 512 // tile_p))
    join_parts[(segments, ceil_div(channels, tile_c))](
        *of_parts, *whole, parts, channels, tile_p, tile_c, num_warps=8 if tile_p > 128 else 4
    )
    return whole
