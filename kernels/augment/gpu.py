"""The Triton renderer. A program builds one block of pixels of one view, and each view leaves at its last stage.

1. `resample_kernel` crops, resizes and recolours. For most small views that is all.
2. `contrast_kernel` takes over where contrast needs the mean of a view that spans several blocks.
3. `blur_kernel` runs once across and once down.

Between stages a view waits in float32 planes. The kernels are specialised on the output's dtype and nothing else.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import columns
from .caching import SOURCES_DIGEST
from .pool import Pool
from .triton_formulas import (
    blend,
    clamp,
    filter_reach,
    filter_weight,
    finish,
    footprint,
    gaussian,
    luma,
    reflect,
    turn_hue,
)
from .view import View

BLOCK = 1024  # a whole 32 px view
_OPTIONS = {"BLOCK": BLOCK, "DIGEST": SOURCES_DIGEST, "num_warps": 8}


def render_into(
    out: Tensor, pool: Pool, rows: Tensor, parameters: Tensor, affine: tuple[float, ...], views: Sequence[View]
) -> None:
    """Fill `out`, (views * images, size, size, 3). `affine` is three gains and three biases."""
    count, size = out.shape[:2]
    if count == 0:
        return
    blocks = -(-size * size // BLOCK)
    needs_mean = blocks > 1 and any(view.jitter and view.contrast for view in views)
    blurs = any(view.blur for view in views)

    def scratch(needed: bool, *shape: int) -> Tensor:
        # A stage that does not run still needs a float32 pointer, which is never followed.
        return parameters.new_empty(shape) if needed else parameters

    planes = scratch(needs_mean or blurs, count, 3, size, size)
    sums = scratch(needs_mean, count, blocks)
    grid = (count * blocks,)
    common = (out, planes, parameters, rows.shape[0], size, affine)
    resample_kernel[grid](*common, sums, *pool, rows, pool.offsets.shape[0], int(needs_mean), int(blurs), **_OPTIONS)
    if needs_mean:
        contrast_kernel[grid](*common, sums, int(blurs), **_OPTIONS)
    if blurs:
        halfway = torch.empty_like(planes)
        for down in (0, 1):
            blur_kernel[grid](*common, halfway, down, **_OPTIONS)


def _kernel(function: Callable[..., None]) -> Any:
    """Left alone, Triton would compile again whenever an integer or a slice's address became a multiple of 16."""
    names = [name for name in inspect.signature(function).parameters if name not in ("affine", *_OPTIONS)]
    return triton.jit(function, do_not_specialize=names)


@_kernel
def resample_kernel(
    out: tl.tensor,
    planes: tl.tensor,
    table: tl.tensor,
    batch: tl.tensor,
    size: tl.tensor,
    affine: tl.tuple,
    sums: tl.tensor,
    pixels: tl.tensor,
    offsets: tl.tensor,
    sizes: tl.tensor,
    rows: tl.tensor,
    images: tl.tensor,
    needs_mean: tl.tensor,
    blurs: tl.tensor,
    BLOCK: tl.constexpr,
    DIGEST: tl.constexpr,
) -> None:
    view, pixel, parameters = _locate(table, batch, size, BLOCK)
    # The host cannot check rows or crops without a synchronisation, so whatever lies outside the pool reads as black.
    row = tl.load(rows + view % batch)
    known = (row >= 0) & (row < images)
    image = pixels + tl.load(offsets + row, mask=known, other=0)
    height = tl.load(sizes + 2 * row, mask=known, other=0)
    width = tl.load(sizes + 2 * row + 1, mask=known, other=0)
    red, green, blue = _resample(image, height, width, parameters, pixel, size, BLOCK)

    split = _integer(parameters, columns.CONTRAST_STEP)
    red, green, blue = _recolour(parameters, 0, split, 0.0, red, green, blue)
    total = tl.sum(tl.where(pixel < size * size, luma(red, green, blue), 0.0), axis=0)
    if (needs_mean != 0) & (split < _integer(parameters, columns.STEPS)):
        tl.store(sums + tl.program_id(0), total)
        _stash(planes, view, pixel, size, red, green, blue)
    else:
        _resume_at_contrast(out, planes, parameters, view, pixel, size, affine, blurs, total, red, green, blue)


@_kernel
def contrast_kernel(
    out: tl.tensor,
    planes: tl.tensor,
    table: tl.tensor,
    batch: tl.tensor,
    size: tl.tensor,
    affine: tl.tuple,
    sums: tl.tensor,
    blurs: tl.tensor,
    BLOCK: tl.constexpr,
    DIGEST: tl.constexpr,
) -> None:
    view, pixel, parameters = _locate(table, batch, size, BLOCK)
    if _integer(parameters, columns.CONTRAST_STEP) < _integer(parameters, columns.STEPS):
        red, green, blue = _fetch(planes, view, pixel, pixel < size * size, size)
        # Every block adds the view's sums up in the same order. Atomics would make the pixels vary from run to run.
        blocks = tl.cdiv(size * size, BLOCK)
        partial = tl.zeros([64], tl.float32)
        for first in range(0, blocks, 64):
            block = first + tl.arange(0, 64)
            partial += tl.load(sums + view * blocks + block, mask=block < blocks, other=0.0)
        total = tl.sum(partial, axis=0)
        _resume_at_contrast(out, planes, parameters, view, pixel, size, affine, blurs, total, red, green, blue)


@_kernel
def blur_kernel(
    out: tl.tensor,
    planes: tl.tensor,
    table: tl.tensor,
    batch: tl.tensor,
    size: tl.tensor,
    affine: tl.tuple,
    halfway: tl.tensor,
    down: tl.tensor,
    BLOCK: tl.constexpr,
    DIGEST: tl.constexpr,
) -> None:
    view, pixel, parameters = _locate(table, batch, size, BLOCK)
    if _integer(parameters, columns.BLUR_RADIUS) > 0:
        if down == 0:
            red, green, blue = _blur(planes, parameters, view, pixel, size, pixel % size, 1, BLOCK)
            _stash(halfway, view, pixel, size, red, green, blue)
        else:
            red, green, blue = _blur(halfway, parameters, view, pixel, size, pixel // size, size, BLOCK)
            _write(out, parameters, view, pixel, size, affine, red, green, blue)


@triton.jit
def _locate(table: tl.tensor, batch: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """This program's view, its pixels' flat indices (the last block's run past the end), and its parameter row."""
    blocks = tl.cdiv(size * size, BLOCK)
    views_per_image = tl.num_programs(0) // blocks // batch
    view = tl.program_id(0) // blocks
    pixel = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    return view, pixel, table + (view % batch * views_per_image + view // batch) * columns.COUNT


@triton.jit
def _integer(parameters: tl.tensor, column: tl.tensor) -> tl.tensor:
    return tl.load(parameters + column).to(tl.int32)


@triton.jit
def _taps(parameters: tl.tensor, axis: tl.constexpr, index: tl.tensor, size: tl.tensor, length: tl.tensor) -> tl.tuple:
    """Along one axis: each pixel's first tap and tap count, the most taps, and the filter's first input and step."""
    _, stretch, radius = filter_reach(parameters, axis)
    first, stop, centre = footprint(parameters, axis, index.to(tl.float32), size.to(tl.float32))
    count = tl.minimum(stop.to(tl.int32), length) - first.to(tl.int32)
    step = 1.0 / stretch
    return first.to(tl.int32), count, tl.ceil(2.0 * radius).to(tl.int32), (first - centre) * step, step


@triton.jit
def _resample(
    image: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    parameters: tl.tensor,
    pixel: tl.tensor,
    size: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """Gather each pixel's whole footprint. Neighbours share it through L1, which beats a second pass over memory."""
    top, rows, most_rows, y, y_step = _taps(parameters, columns.VERTICAL, pixel // size, size, height)
    left, cols, most_cols, x, x_step = _taps(parameters, columns.HORIZONTAL, pixel % size, size, width)
    bicubic = tl.load(parameters + columns.BICUBIC) > 0
    red = tl.zeros([BLOCK], tl.float32)
    green, blue, total = red, red, red
    for i in range(most_rows):
        row_weight = filter_weight(y + i * y_step, bicubic)
        row_taps = tl.where(i < rows, cols, 0)
        row_start = image + ((top + i) * width + left) * 3
        for j in range(most_cols):
            inside = j < row_taps
            weight = tl.where(inside, row_weight * filter_weight(x + j * x_step, bicubic), 0.0)
            red += weight * _byte(row_start + 3 * j, inside)
            green += weight * _byte(row_start + 3 * j + 1, inside)
            blue += weight * _byte(row_start + 3 * j + 2, inside)
            total += weight
    scale = 1.0 / tl.maximum(total, 1e-6)  # padding has no taps
    return clamp(red * scale, 255.0), clamp(green * scale, 255.0), clamp(blue * scale, 255.0)


@triton.jit
def _byte(address: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load a byte as float32 by writing it into the mantissa of 2**23: the conversion unit is eight times slower."""
    bits = tl.load(address, mask=mask, other=0).to(tl.int32) | 0x4B000000
    return bits.to(tl.float32, bitcast=True) - 8388608.0


@triton.jit
def _recolour(
    parameters: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    mean: tl.tensor,
    red: tl.tensor,
    green: tl.tensor,
    blue: tl.tensor,
) -> tl.tuple:
    for step in range(first, stop):
        operation = _integer(parameters, columns.OPERATION + step)
        amount = tl.load(parameters + columns.AMOUNT + step)
        if operation == columns.HUE:
            red, green, blue = turn_hue(amount, red, green, blue)
        else:
            red, green, blue = blend(operation, amount, mean, red, green, blue)
    return red, green, blue


@triton.jit
def _resume_at_contrast(
    out: tl.tensor,
    planes: tl.tensor,
    parameters: tl.tensor,
    view: tl.tensor,
    pixel: tl.tensor,
    size: tl.tensor,
    affine: tl.tuple,
    blurs: tl.tensor,
    total_luma: tl.tensor,
    red: tl.tensor,
    green: tl.tensor,
    blue: tl.tensor,
) -> None:
    """Take the remaining colour steps, then leave the pixels to the blur or write them out."""
    first, stop = _integer(parameters, columns.CONTRAST_STEP), _integer(parameters, columns.STEPS)
    red, green, blue = _recolour(parameters, first, stop, total_luma / (size * size), red, green, blue)
    if (blurs != 0) & (_integer(parameters, columns.BLUR_RADIUS) > 0):
        _stash(planes, view, pixel, size, red, green, blue)
    else:
        _write(out, parameters, view, pixel, size, affine, red, green, blue)


@triton.jit
def _blur(
    planes: tl.tensor,
    parameters: tl.tensor,
    view: tl.tensor,
    pixel: tl.tensor,
    size: tl.tensor,
    index: tl.tensor,
    stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """Blur along the axis on which the pixels stand at `index`, `stride` apart."""
    radius, sigma = _integer(parameters, columns.BLUR_RADIUS), tl.load(parameters + columns.BLUR_SIGMA)
    red = tl.zeros([BLOCK], tl.float32)
    green, blue, total = red, red, 0.0
    for tap in range(2 * radius + 1):
        distance = (tap - radius).to(tl.float32)
        weight = gaussian(distance, sigma)
        neighbour = reflect(index.to(tl.float32) + distance, size.to(tl.float32)).to(tl.int32)
        r, g, b = _fetch(planes, view, pixel + (neighbour - index) * stride, pixel < size * size, size)
        red, green, blue, total = red + weight * r, green + weight * g, blue + weight * b, total + weight
    return red / total, green / total, blue / total


@triton.jit
def _fetch(planes: tl.tensor, view: tl.tensor, pixel: tl.tensor, mask: tl.tensor, size: tl.tensor) -> tl.tuple:
    area = size * size
    address = planes + view.to(tl.int64) * 3 * area + pixel
    return tl.load(address, mask=mask), tl.load(address + area, mask=mask), tl.load(address + 2 * area, mask=mask)


@triton.jit
def _stash(
    planes: tl.tensor, view: tl.tensor, pixel: tl.tensor, size: tl.tensor, r: tl.tensor, g: tl.tensor, b: tl.tensor
) -> None:
    area = size * size
    address = planes + view.to(tl.int64) * 3 * area + pixel
    tl.store(address, r, mask=pixel < area)
    tl.store(address + area, g, mask=pixel < area)
    tl.store(address + 2 * area, b, mask=pixel < area)


@triton.jit
def _write(
    out: tl.tensor,
    parameters: tl.tensor,
    view: tl.tensor,
    pixel: tl.tensor,
    size: tl.tensor,
    affine: tl.tuple,
    red: tl.tensor,
    green: tl.tensor,
    blue: tl.tensor,
) -> None:
    area = size * size
    solarize = tl.load(parameters + columns.SOLARIZE) > 0
    address = out + (view.to(tl.int64) * area + pixel) * 3
    tl.store(address, finish(red, solarize, affine[0], affine[3]), mask=pixel < area)
    tl.store(address + 1, finish(green, solarize, affine[1], affine[4]), mask=pixel < area)
    tl.store(address + 2, finish(blue, solarize, affine[2], affine[5]), mask=pixel < area)
