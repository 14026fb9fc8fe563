"""One step of a policy, or Cutout, in Triton. It may need all of a view, so one program walks through all its tiles."""

import triton
import triton.language as tl

from . import columns
from .triton_formulas import blend, equalised, is_cut_out, level, retone, sharpened, stretched, warp_source
from .triton_stages import fetch, sum_luma, tile_of

NOTHING = tl.constexpr(-1)


@triton.jit
def survey(planes: tl.tensor, view: tl.tensor, size: tl.tensor, operation: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """The view's mean luma and each channel's histogram, if the operation needs them."""
    total, reds = 0.0, tl.zeros([256], tl.int32)
    greens, blues = reds, reds
    if (operation == columns.CONTRAST) | (operation == columns.AUTOCONTRAST) | (operation == columns.EQUALIZE):
        for index in range(tl.cdiv(size, TILE) * tl.cdiv(size, TILE)):
            tile = tile_of(view, index, size, TILE)
            r, g, b = fetch(planes, tile)
            total += sum_luma(tile, r, g, b)
            reds += tl.histogram(level(r).to(tl.int32), 256, tile[4])
            greens += tl.histogram(level(g).to(tl.int32), 256, tile[4])
            blues += tl.histogram(level(b).to(tl.int32), 256, tile[4])
    return total / (size * size), reds, greens, blues


@triton.jit
def take_step(
    planes: tl.tensor, parameters: tl.tensor, tile: tl.tuple, operation: tl.tensor, amount: tl.tensor, found: tl.tuple
) -> tl.tuple:
    """`found` is what `survey` returned."""
    _, size, y, x, _ = tile
    r, g, b = fetch(planes, tile)
    if operation == columns.CUTOUT:
        is_black = is_cut_out(parameters, amount, y.to(tl.float32), x.to(tl.float32), size.to(tl.float32))
        r, g, b = tl.where(is_black, 0.0, r), tl.where(is_black, 0.0, g), tl.where(is_black, 0.0, b)
    elif operation >= columns.SHEAR_X:
        r, g, b = _warp(planes, tile, operation, amount, tl.load(parameters + columns.FILL))
    elif operation == columns.SHARPNESS:
        r, g, b = _sharpen(planes, tile, amount, r, g, b)
    elif operation >= columns.AUTOCONTRAST:
        r, g, b = _spread(operation, r, found[1]), _spread(operation, g, found[2]), _spread(operation, b, found[3])
    elif operation >= columns.INVERT:
        r, g, b = retone(operation, amount, r), retone(operation, amount, g), retone(operation, amount, b)
    elif operation != NOTHING:
        r, g, b = blend(operation, amount, found[0], r, g, b)
    return r, g, b


@triton.jit
def _spread(operation: tl.tensor, values: tl.tensor, counts: tl.tensor) -> tl.tensor:
    """Autocontrast or equalise one channel."""
    levels = tl.arange(0, 256)
    low, high = tl.min(tl.where(counts > 0, levels, 255)), tl.max(tl.where(counts > 0, levels, 0))
    darker, below_highest = tl.cumsum(counts) - counts, tl.sum(tl.where(levels < high, counts, 0))
    table = equalised(levels.to(tl.float32), darker.to(tl.float32), below_highest.to(tl.float32))
    looked_up = tl.gather(table, level(values).to(tl.int32), 0)
    contrasted = stretched(values, low.to(tl.float32), high.to(tl.float32))
    return tl.where(operation == columns.EQUALIZE, looked_up, contrasted)


@triton.jit
def _fetch_near(planes: tl.tensor, tile: tl.tuple, y: tl.tensor, x: tl.tensor) -> tl.tuple:
    origin, size, _, _, inside = tile
    last = size - 1
    return fetch(planes, (origin, size, tl.minimum(tl.maximum(y, 0), last), tl.minimum(tl.maximum(x, 0), last), inside))


@triton.jit
def _warp(planes: tl.tensor, tile: tl.tuple, operation: tl.tensor, amount: tl.tensor, fill: tl.tensor) -> tl.tuple:
    _, size, y, x, _ = tile
    from_y, from_x = warp_source(operation, amount, y.to(tl.float32), x.to(tl.float32), size.to(tl.float32))
    r, g, b = _fetch_near(planes, tile, from_y.to(tl.int32), from_x.to(tl.int32))
    is_inside = (from_y >= 0) & (from_y < size) & (from_x >= 0) & (from_x < size)
    return tl.where(is_inside, r, fill), tl.where(is_inside, g, fill), tl.where(is_inside, b, fill)


@triton.jit
def _sharpen(
    planes: tl.tensor, tile: tl.tuple, amount: tl.tensor, r: tl.tensor, g: tl.tensor, b: tl.tensor
) -> tl.tuple:
    _, size, y, x, _ = tile
    reds = tl.zeros(y.shape, tl.float32)
    greens, blues = reds, reds
    for tap in range(9):
        red, green, blue = _fetch_near(planes, tile, y + tap // 3 - 1, x + tap % 3 - 1)
        reds, greens, blues = reds + red, greens + green, blues + blue
    factor = tl.where((y > 0) & (y < size - 1) & (x > 0) & (x < size - 1), amount, 1.0)  # the border stays
    return sharpened(factor, r, reds), sharpened(factor, g, greens), sharpened(factor, b, blues)
