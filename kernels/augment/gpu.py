"""The Triton renderer. A program builds one tile of one view, and each view leaves at its last stage.

1. `resample_kernel` crops, resizes and recolours. For most small views that is all.
2. `contrast_kernel` takes over where contrast needs the mean of a view that spans several tiles.
3. `step_kernel` runs once for each step of a policy, and for Cutout. Its programs take whole views.
4. `blur_kernel` runs once across and once down.

Between stages a view waits in float32 planes. The kernels are specialised on the output's dtype and nothing else.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from . import columns
from .caching import SOURCES_DIGEST
from .pool import Pool
from .triton_stages import (
    ALL_GO_ON,
    blur,
    fetch,
    integer,
    locate,
    parameters_of,
    recolour,
    resample,
    resume_at_contrast,
    stash,
    sum_luma,
    tile_of,
    write,
)
from .triton_steps import NOTHING, survey, take_step
from .view import View

TILE = 32  # a whole CIFAR view, and a warp to a row
# 80 registers let three programs share a multiprocessor, so an H100 takes 384 small views in one wave.
_OPTIONS = {"TILE": TILE, "DIGEST": SOURCES_DIGEST, "num_warps": 8, "maxnreg": 80}


def render_into(
    out: Tensor, pool: Pool, rows: Tensor, parameters: Tensor, affine: tuple[float, ...], views: Sequence[View]
) -> None:
    """Fill `out`, (views * images, size, size, 3). `affine` is three gains and three biases."""
    count, size = out.shape[:2]
    if count == 0:
        return
    tiles = math.ceil(size / TILE) ** 2
    needs_mean = tiles > 1 and any(view.jitter and view.contrast for view in views)
    blurs, steps = any(view.blur for view in views), max(view.whole_image_steps for view in views)
    goes_on = ALL_GO_ON.value if steps else int(blurs)

    def scratch(needed: bool, *shape: int) -> Tensor:
        # A stage that does not run still needs a float32 pointer, which is never followed.
        return parameters.new_empty(shape) if needed else parameters

    planes = scratch(needs_mean or goes_on > 0, count, 3, size, size)
    sums = scratch(needs_mean, count, tiles)
    grid = (count * tiles,)
    common = (parameters, rows.shape[0], size, affine)
    source = (*pool, rows, pool.offsets.shape[0])
    resample_kernel[grid](out, planes, *common, sums, *source, int(needs_mean), goes_on, **_OPTIONS)
    if needs_mean:
        contrast_kernel[grid](out, planes, *common, sums, tiles, goes_on, **_OPTIONS)
    spare = scratch(goes_on > 0, *planes.shape)
    for number in range(steps):
        step_kernel[(count,)](out, planes, *common, spare, number, steps, **_OPTIONS | {"maxnreg": 128})
        planes, spare = spare, planes
    for down in (0, 1) if blurs else ():
        blur_kernel[grid](out, planes, *common, spare, down, **_OPTIONS)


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
    goes_on: tl.tensor,
    TILE: tl.constexpr,
    DIGEST: tl.constexpr,
) -> None:
    view, parameters, tile = locate(table, batch, size, TILE)
    # The host cannot check rows or crops without a synchronisation, so the kernel keeps its own reads in bounds.
    row = tl.load(rows + view % batch)
    known = (row >= 0) & (row < images)
    image = pixels + tl.load(offsets + row, mask=known, other=0)
    height = tl.load(sizes + 2 * row, mask=known, other=0)
    width = tl.load(sizes + 2 * row + 1, mask=known, other=0)
    red, green, blue = resample(image, height, width, parameters, tile)

    split = integer(parameters, columns.CONTRAST_STEP)
    red, green, blue = recolour(parameters, 0, split, 0.0, red, green, blue)
    total = sum_luma(tile, red, green, blue)
    if (needs_mean != 0) & (split < integer(parameters, columns.COLOUR_STEPS)):
        tl.store(sums + tl.program_id(0), total)
        stash(planes, tile, red, green, blue)
    else:
        resume_at_contrast(out, planes, parameters, tile, affine, goes_on, total, red, green, blue)


@_kernel
def contrast_kernel(
    out: tl.tensor,
    planes: tl.tensor,
    table: tl.tensor,
    batch: tl.tensor,
    size: tl.tensor,
    affine: tl.tuple,
    sums: tl.tensor,
    tiles: tl.tensor,
    goes_on: tl.tensor,
    TILE: tl.constexpr,
    DIGEST: tl.constexpr,
) -> None:
    view, parameters, tile = locate(table, batch, size, TILE)
    if integer(parameters, columns.CONTRAST_STEP) < integer(parameters, columns.COLOUR_STEPS):
        # Every tile adds up the view's sums in the same order. Atomics would make the pixels vary from run to run.
        partial = tl.zeros([32], tl.float32)
        for first in range(0, tiles, 32):
            index = first + tl.arange(0, 32)
            partial += tl.load(sums + view * tiles + index, mask=index < tiles, other=0.0)
        total = tl.sum(partial, axis=0)
        red, green, blue = fetch(planes, tile)
        resume_at_contrast(out, planes, parameters, tile, affine, goes_on, total, red, green, blue)


@_kernel
def step_kernel(
    out: tl.tensor,
    planes: tl.tensor,
    table: tl.tensor,
    batch: tl.tensor,
    size: tl.tensor,
    affine: tl.tuple,
    results: tl.tensor,
    number: tl.tensor,
    steps: tl.tensor,
    TILE: tl.constexpr,
    DIGEST: tl.constexpr,
) -> None:
    view = tl.program_id(0)
    parameters = parameters_of(table, view, batch, tl.num_programs(0))
    step = integer(parameters, columns.COLOUR_STEPS) + number
    has_step = step < integer(parameters, columns.STEPS)
    operation = tl.where(has_step, integer(parameters, columns.OPERATION + step), NOTHING)
    amount = tl.load(parameters + columns.AMOUNT + step)
    found = survey(planes, view, size, operation, TILE)
    for index in range(tl.cdiv(size, TILE) * tl.cdiv(size, TILE)):
        tile = tile_of(view, index, size, TILE)
        red, green, blue = take_step(planes, parameters, tile, operation, amount, found)
        if (number + 1 < steps) | (integer(parameters, columns.BLUR_RADIUS) > 0):
            stash(results, tile, red, green, blue)
        else:
            write(out, parameters, tile, affine, red, green, blue)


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
    TILE: tl.constexpr,
    DIGEST: tl.constexpr,
) -> None:
    _, parameters, tile = locate(table, batch, size, TILE)
    if integer(parameters, columns.BLUR_RADIUS) > 0:
        if down == 0:
            red, green, blue = blur(planes, parameters, tile, False)
            stash(halfway, tile, red, green, blue)
        else:
            red, green, blue = blur(halfway, parameters, tile, True)
            write(out, parameters, tile, affine, red, green, blue)
