"""The segments' sums in Triton: one read of the maps, and no atomics, so the result is repeatable.

A segment is cut into as many parts as fill the device, and the caller adds up the parts.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .operators import ceil_div
from .segments import TILE_ELEMENTS, parts_of

WARPS, STAGES = 4, 3


@triton.jit
def sum_parts(
    x: tl.tensor, weights: tl.tensor, scale: tl.tensor, shift: tl.tensor, totals: tl.tensor, products: tl.tensor,
    LENGTH: tl.constexpr, C: tl.constexpr, PART: tl.constexpr,
    TILE_L: tl.constexpr, TILE_C: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    BLOCKS: tl.constexpr = (C + TILE_C - 1) // TILE_C
    PARTS: tl.constexpr = (LENGTH + PART - 1) // PART
    # Last to first: the cache holds the end of what was just written, and keeps the start for the next kernel.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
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


def part_sums(x: Tensor, weights: Tensor | None, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    """From (segments, length, channels) to (2, segments, parts, channels)."""
    segments, length, channels = x.shape
    parts = parts_of(segments, length, channels)
    sums = x.new_empty(2, segments, parts.number, channels, dtype=torch.float32)
    sum_parts[(segments * parts.number * ceil_div(channels, parts.tile_channels),)](
        x, weights, scale, shift, *sums,
        LENGTH=length, C=channels, PART=parts.length, TILE_L=parts.tile_length, TILE_C=parts.tile_channels,
        STAGES=STAGES, num_warps=max(1, WARPS * parts.tile_length * parts.tile_channels // TILE_ELEMENTS),
    )  # fmt: skip
    return sums
