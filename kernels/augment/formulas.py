"""The arithmetic of a view, written once for both renderers.

numba runs these functions on one pixel at a time. `triton_formulas.py` compiles the same source with Triton, where a
value is a block of pixels. So a formula may use only operators, the primitives, `columns` and other formulas, and
chooses with `where`, not `if`. Values run from 0 to 255.
"""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from numba import njit

from . import columns

# Triton evaluates annotations, and refuses these types. Under these names it can be given its own.
Row = np.ndarray
Flag = bool
RGB = tuple[float, float, float]

# The licence to reorder sums and assume finite values is what lets LLVM vectorise the loops around these.
compiled = njit(fastmath=True, error_model="numpy", nogil=True)

# The primitives. `f32` wraps each constant, because numba would widen the arithmetic around a bare one to float64.
f32: Callable[[float], float] = cast(Any, np.float32)
floor, exp, sin, cos, minimum, maximum = np.floor, np.exp, np.sin, np.cos, np.minimum, np.maximum


@compiled
def where(condition: Flag, if_true: float, if_false: float) -> float:
    return if_true if condition else if_false


@compiled
def read(parameters: Row, column: int) -> float:
    return parameters[column]


# The formulas.


@compiled
def filter_reach(parameters: Row, axis: int) -> tuple[float, float, float]:
    """Source pixels per output pixel, the factor that widens the filter against aliasing, and the filter's radius."""
    scale = read(parameters, axis + columns.EXTENT) / read(parameters, axis + columns.RESIZED)
    stretch = maximum(scale, f32(1.0))
    return scale, stretch, stretch * (f32(1.0) + read(parameters, columns.BICUBIC))


@compiled
def footprint(parameters: Row, axis: int, index: float, size: float) -> tuple[float, float, float]:
    """The source pixels [first, stop) under output pixel `index`, and the filter's centre. Padding has none."""
    scale, _, radius = filter_reach(parameters, axis)
    flipped = where(read(parameters, axis + columns.FLIP) > f32(0.0), size - f32(1.0) - index, index)
    shifted = flipped + read(parameters, axis + columns.SHIFT)
    centre = (shifted + read(parameters, axis + columns.OFFSET) + f32(0.5)) * scale - f32(0.5)
    first = maximum(floor(centre - radius) + f32(1.0), f32(0.0))
    stop = minimum(floor(centre + radius) + f32(1.0), read(parameters, axis + columns.EXTENT))
    stop = where((shifted >= f32(0.0)) & (shifted < size), stop, first)
    start = read(parameters, axis + columns.START)
    return start + first, start + stop, start + centre


@compiled
def filter_weight(distance: float, bicubic: Flag) -> float:
    """Pillow's filters, within their radius: the triangle, and Keys' cubic with a = -1/2."""
    x = maximum(distance, -distance)
    near = (f32(1.5) * x - f32(2.5)) * x * x + f32(1.0)
    far = ((f32(2.5) - f32(0.5) * x) * x - f32(4.0)) * x + f32(2.0)
    return where(bicubic, where(x < f32(1.0), near, far), f32(1.0) - x)


@compiled
def clamp(value: float, top: float) -> float:
    return minimum(maximum(value, f32(0.0)), top)


@compiled
def luma(red: float, green: float, blue: float) -> float:
    return f32(0.299) * red + f32(0.587) * green + f32(0.114) * blue


@compiled
def blend(operation: int, amount: float, mean: float, red: float, green: float, blue: float) -> RGB:
    """Move away from black for brightness, from the image's `mean` luma for contrast, from gray for saturation."""
    flat = where(operation == columns.CONTRAST, mean, f32(0.0))
    base = (f32(1.0) - amount) * where(operation == columns.SATURATION, luma(red, green, blue), flat)
    white = f32(255.0)
    return clamp(base + amount * red, white), clamp(base + amount * green, white), clamp(base + amount * blue, white)


@compiled
def turn_hue(turns: float, red: float, green: float, blue: float) -> RGB:
    """To HSV and back with no division: the hue is kept multiplied by the chroma, so a full circle is 6 chromas."""
    high, low = maximum(maximum(red, green), blue), minimum(minimum(red, green), blue)
    chroma = high - low
    third, circle = f32(2.0) * chroma, f32(6.0) * chroma
    hue = where(red == high, green - blue, where(green == high, third + blue - red, red - green - third))
    hue += turns * circle
    return (
        low + primary_share(hue, chroma),
        low + primary_share(hue - third, chroma),
        low + primary_share(hue + third, chroma),
    )


@compiled
def primary_share(angle: float, chroma: float) -> float:
    """How much of a primary is in the hue at `angle` from it: all within a sixth of a circle, none beyond a third."""
    one_way = maximum(angle, -angle)
    other_way = f32(6.0) * chroma - one_way
    distance = minimum(one_way, maximum(other_way, -other_way))
    return clamp(f32(2.0) * chroma - distance, chroma)


@compiled
def level(value: float) -> float:
    """The nearest 8-bit value, for the operations that are defined on those."""
    return floor(value + f32(0.5))


@compiled
def retone(operation: int, amount: float, value: float) -> float:
    """Invert, posterise, or invert from a threshold up."""
    posterised = floor((level(value) + f32(0.5)) / maximum(amount, f32(1.0))) * amount
    inverts = (operation == columns.INVERT) | (level(value) >= amount)
    return where(operation == columns.POSTERIZE, posterised, where(inverts, f32(255.0) - value, value))


@compiled
def stretched(value: float, low: float, high: float) -> float:
    """Autocontrast: a channel's lowest level becomes black, and its highest white."""
    return where(high > low, clamp((value - low) * f32(255.0) / maximum(high - low, f32(1.0)), f32(255.0)), value)


@compiled
def equalised(value: float, darker: float, below_highest: float) -> float:
    """From the numbers of a channel's pixels that are below this level, and below its highest."""
    per_level = floor((below_highest + f32(0.5)) / f32(255.0))
    rank = floor((darker + floor(per_level * f32(0.5)) + f32(0.5)) / maximum(per_level, f32(1.0)))
    return where(per_level > f32(0.0), minimum(rank, f32(255.0)), value)


@compiled
def sharpened(amount: float, value: float, sum_of_nine: float) -> float:
    """Move away from Pillow's smoothed image."""
    smooth = (sum_of_nine + f32(4.0) * value) / f32(13.0)
    return clamp(smooth + amount * (value - smooth), f32(255.0))


@compiled
def warp_source(operation: int, amount: float, y: float, x: float, size: float) -> tuple[float, float]:
    """The nearest pixel that a shear from the top left corner, a shift, or a rotation about the middle brings here."""
    zero, half, middle = f32(0.0), f32(0.5), f32(0.5) * size
    angle = where(operation == columns.ROTATE, amount * f32(0.017453292519943295), zero)
    down, across = y + half - middle, x + half - middle
    from_y = sin(angle) * across + cos(angle) * down - where(operation == columns.TRANSLATE_Y, amount, zero)
    from_x = cos(angle) * across - sin(angle) * down - where(operation == columns.TRANSLATE_X, amount, zero)
    from_y += where(operation == columns.SHEAR_Y, amount, zero) * (x + half)
    from_x += where(operation == columns.SHEAR_X, amount, zero) * (y + half)
    origin = middle + f32(0.001)  # shears often land between two pixels, where rounding must not decide
    return floor(from_y + origin), floor(from_x + origin)


@compiled
def is_cut_out(parameters: Row, middle: float, y: float, x: float, size: float) -> Flag:
    side, row = read(parameters, columns.CUTOUT_SIDE), floor((middle + f32(0.5)) / size)
    top, left = row - floor(side * f32(0.5)), middle - row * size - floor(side * f32(0.5))
    return (top <= y) & (y < top + side) & (left <= x) & (x < left + side)


@compiled
def gaussian(distance: float, sigma: float) -> float:
    return exp(f32(-0.5) * distance * distance / (sigma * sigma))


@compiled
def reflect(index: float, size: float) -> float:
    """Mirror `index` about the first and last pixels, as often as it takes to land inside."""
    period = maximum(f32(2.0) * (size - f32(1.0)), f32(1.0))
    folded = index - period * floor(index / period + f32(0.5))
    return minimum(maximum(folded, -folded), size - f32(1.0))


@compiled
def finish(value: float, solarize: Flag, gain: float, bias: float) -> float:
    """Solarise and normalise. Inverting from 128 up is taking the lesser of a value and its inverse."""
    return where(solarize, minimum(value, f32(255.0) - value), value) * gain + bias
