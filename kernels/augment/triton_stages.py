"""What the Triton kernels do to one tile of one view.

A `tile` is (origin, size, y, x, inside): the view's first element in a buffer, its side, each pixel's place, and
whether the pixel is real. Those that overhang the view repeat its edge, so that only stores need a mask.
"""

import triton
import triton.language as tl

from . import columns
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

ALL_GO_ON = tl.constexpr(2)  # to the steps on whole images; at 1, only the views that are blurred go on


@triton.jit
def locate(table: tl.tensor, batch: tl.tensor, size: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """This program's view, parameter row and tile."""
    across = tl.cdiv(size, TILE)
    tiles = across * across
    view, index = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    return view, parameters_of(table, view, batch, tl.num_programs(0) // tiles), tile_of(view, index, size, TILE)


@triton.jit
def parameters_of(table: tl.tensor, view: tl.tensor, batch: tl.tensor, views: tl.tensor) -> tl.tensor:
    """The table is ordered by image, and the output by view."""
    return table + (view % batch * (views // batch) + view // batch) * columns.COUNT


@triton.jit
def tile_of(view: tl.tensor, index: tl.tensor, size: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    # A thread's pixels fall in one column, so it computes their horizontal weights once.
    across = tl.cdiv(size, TILE)
    pixel = tl.arange(0, TILE * TILE)
    y, x = index // across * TILE + pixel // TILE, index % across * TILE + pixel % TILE
    origin = view.to(tl.int64) * (3 * size * size)
    return origin, size, tl.minimum(y, size - 1), tl.minimum(x, size - 1), (y < size) & (x < size)


@triton.jit
def integer(parameters: tl.tensor, column: tl.tensor) -> tl.tensor:
    return tl.load(parameters + column).to(tl.int32)


@triton.jit
def resample(image: tl.tensor, height: tl.tensor, width: tl.tensor, parameters: tl.tensor, tile: tl.tuple) -> tl.tuple:
    """Gather each pixel's whole footprint. Neighbours share it through the cache, so there is no halfway image."""
    _, size, y, x, _ = tile
    most_rows, vertical = _taps(parameters, columns.VERTICAL, y, size, height)
    most_columns, horizontal = _taps(parameters, columns.HORIZONTAL, x, size, width)
    bicubic = tl.load(parameters + columns.BICUBIC) > 0
    red = tl.zeros(y.shape, tl.float32)
    green, blue, total = red, red, red
    for i in range(most_rows):
        row, row_weight = _tap(vertical, i, height, bicubic)
        line = image + row * (3 * width)
        for j in range(most_columns):
            column, column_weight = _tap(horizontal, j, width, bicubic)
            address, weight = line + 3 * column, row_weight * column_weight
            red += weight * _byte(address)
            green += weight * _byte(address + 1)
            blue += weight * _byte(address + 2)
            total += weight
    scale = 1.0 / tl.maximum(total, 1e-6)  # padding has no taps
    return clamp(red * scale, 255.0), clamp(green * scale, 255.0), clamp(blue * scale, 255.0)


@triton.jit
def _taps(parameters: tl.tensor, axis: tl.constexpr, index: tl.tensor, size: tl.tensor, length: tl.tensor) -> tl.tuple:
    """The most taps that a pixel has along an axis, and what `_tap` needs to find each."""
    _, stretch, radius = filter_reach(parameters, axis)
    first, stop, centre = footprint(parameters, axis, index.to(tl.float32), size.to(tl.float32))
    most = tl.minimum(tl.ceil(2.0 * radius).to(tl.int32), length)
    step = 1.0 / stretch
    return most, (first.to(tl.int32), tl.minimum(stop.to(tl.int32), length), (first - centre) * step, step)


@triton.jit
def _tap(taps: tl.tuple, number: tl.tensor, length: tl.tensor, bicubic: tl.tensor) -> tl.tuple:
    """A source index and its weight. A tap beyond the footprint weighs nothing, which is cheaper than a masked load."""
    first, stop, distance, step = taps
    weight = tl.where(first + number < stop, filter_weight(distance + number * step, bicubic), 0.0)
    return tl.minimum(first + number, length - 1), weight


@triton.jit
def _byte(address: tl.tensor) -> tl.tensor:
    """Load a byte as float32 by writing it into the mantissa of 2**23, which spares the slow conversion unit."""
    bits = tl.load(address).to(tl.int32) | 0x4B000000
    return bits.to(tl.float32, bitcast=True) - 8388608.0


@triton.jit
def recolour(
    parameters: tl.tensor, first: tl.tensor, stop: tl.tensor, mean: tl.tensor, r: tl.tensor, g: tl.tensor, b: tl.tensor
) -> tl.tuple:
    for step in range(first, stop):
        operation = integer(parameters, columns.OPERATION + step)
        amount = tl.load(parameters + columns.AMOUNT + step)
        if operation == columns.HUE:
            r, g, b = turn_hue(amount, r, g, b)
        else:
            r, g, b = blend(operation, amount, mean, r, g, b)
    return r, g, b


@triton.jit
def sum_luma(tile: tl.tuple, r: tl.tensor, g: tl.tensor, b: tl.tensor) -> tl.tensor:
    _, _, _, _, inside = tile
    return tl.sum(tl.where(inside, luma(r, g, b), 0.0), axis=0)


@triton.jit
def resume_at_contrast(
    out: tl.tensor,
    planes: tl.tensor,
    parameters: tl.tensor,
    tile: tl.tuple,
    affine: tl.tuple,
    goes_on: tl.tensor,
    total_luma: tl.tensor,
    r: tl.tensor,
    g: tl.tensor,
    b: tl.tensor,
) -> None:
    """Take the remaining colour steps, then leave the pixels to a later stage or write them out."""
    _, size, _, _, _ = tile
    first, stop = integer(parameters, columns.CONTRAST_STEP), integer(parameters, columns.COLOUR_STEPS)
    r, g, b = recolour(parameters, first, stop, total_luma / (size * size), r, g, b)
    if (goes_on == ALL_GO_ON) | ((goes_on != 0) & (integer(parameters, columns.BLUR_RADIUS) > 0)):
        stash(planes, tile, r, g, b)
    else:
        write(out, parameters, tile, affine, r, g, b)


@triton.jit
def blur(planes: tl.tensor, parameters: tl.tensor, tile: tl.tuple, DOWN: tl.constexpr) -> tl.tuple:
    origin, size, y, x, inside = tile
    radius, sigma = integer(parameters, columns.BLUR_RADIUS), tl.load(parameters + columns.BLUR_SIGMA)
    red = tl.zeros(y.shape, tl.float32)
    green, blue, total = red, red, 0.0
    for tap in range(2 * radius + 1):
        distance = tl.cast(tap - radius, tl.float32)
        if DOWN:
            r, g, b = fetch(planes, (origin, size, _neighbour(y, distance, size), x, inside))
        else:
            r, g, b = fetch(planes, (origin, size, y, _neighbour(x, distance, size), inside))
        weight = gaussian(distance, sigma)
        red, green, blue, total = red + weight * r, green + weight * g, blue + weight * b, total + weight
    return red / total, green / total, blue / total


@triton.jit
def _neighbour(index: tl.tensor, distance: tl.tensor, size: tl.tensor) -> tl.tensor:
    return reflect(index.to(tl.float32) + distance, size.to(tl.float32)).to(tl.int32)


@triton.jit
def fetch(planes: tl.tensor, tile: tl.tuple) -> tl.tuple:
    origin, size, y, x, _ = tile
    address = planes + origin + (y * size + x)
    return tl.load(address), tl.load(address + size * size), tl.load(address + 2 * size * size)


@triton.jit
def stash(planes: tl.tensor, tile: tl.tuple, r: tl.tensor, g: tl.tensor, b: tl.tensor) -> None:
    origin, size, y, x, inside = tile
    address = planes + origin + (y * size + x)
    tl.store(address, r, mask=inside)
    tl.store(address + size * size, g, mask=inside)
    tl.store(address + 2 * size * size, b, mask=inside)


@triton.jit
def write(
    out: tl.tensor, parameters: tl.tensor, tile: tl.tuple, affine: tl.tuple, r: tl.tensor, g: tl.tensor, b: tl.tensor
) -> None:
    origin, size, y, x, inside = tile
    solarize = tl.load(parameters + columns.SOLARIZE) > 0
    address = out + origin + 3 * (y * size + x)
    tl.store(address, finish(r, solarize, affine[0], affine[3]), mask=inside)
    tl.store(address + 1, finish(g, solarize, affine[1], affine[4]), mask=inside)
    tl.store(address + 2, finish(b, solarize, affine[2], affine[5]), mask=inside)
