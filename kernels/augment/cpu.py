"""The numba renderer: one view at a time, in buffers that stay in the core's cache.

A weighted sum of whole rows vectorises, and one along a row does not. So the image is resized vertically, transposed,
and resized again. It stays transposed, as `planes[channel, x, y]`, until it is written out.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numba import njit
from torch import Tensor

from . import columns, formulas
from .caching import compiled_to_disk
from .cpu_steps import recolour, take_later_steps
from .formulas import compiled, f32
from .pool import Pool
from .view import View

_STRIP = 16  # rows transposed together: a cache line of float32


def render_into(
    out: Tensor, pool: Pool, rows: Tensor, parameters: Tensor, affine: tuple[float, ...], views: Sequence[View]
) -> None:
    """Fill float32 `out`, (views * images, size, size, 3). `affine` is three gains and three biases."""
    arrays = [tensor.numpy() for tensor in (out, *pool, rows, parameters)]
    threads = max(min(torch.get_num_threads(), len(out)), 1)
    has_later_steps = any(view.whole_image_steps for view in views) or None

    def work(thread: int) -> None:
        _render_share(*arrays, np.array(affine, dtype=np.float32), thread, threads, has_later_steps)

    # Python's threads, because numba's own pool makes a later fork unsafe, and reading images forks.
    with ThreadPoolExecutor(threads) as executor:
        others = [executor.submit(work, thread) for thread in range(1, threads)]
        work(0)
        for other in others:
            other.result()


@compiled_to_disk
def _render_share(
    out: np.ndarray,
    pixels: np.ndarray,
    offsets: np.ndarray,
    sizes: np.ndarray,
    rows: np.ndarray,
    table: np.ndarray,
    affine: np.ndarray,
    thread: int,
    threads: int,
    has_later_steps: bool | None,
) -> None:
    size = out.shape[1]
    planes = np.empty((3, size, size), np.float32)
    blurred = np.empty((3, size, size), np.float32)
    for index in range(thread, len(out), threads):
        view, sample = divmod(index, len(rows))
        row, parameters = rows[sample], table[sample, view]
        if not 0 <= row < len(offsets):
            raise IndexError("rows names an image that the pool does not have")
        height, stride = sizes[row, 0], 3 * sizes[row, 1]
        if not 0 <= offsets[row] <= len(pixels) - height * stride:
            raise ValueError("an image of the pool runs past the end of its pixels")
        if not (_fits(parameters, columns.VERTICAL, height) and _fits(parameters, columns.HORIZONTAL, sizes[row, 1])):
            raise ValueError("a crop leaves its image: the parameters were drawn for other sizes")

        _resample(planes, pixels[offsets[row] :], stride, parameters)
        recolour(planes, parameters)
        if has_later_steps is not None:  # numba leaves this out of the code that it compiles for None
            take_later_steps(planes, blurred, parameters)
        blurs = parameters[columns.BLUR_RADIUS] > 0
        if blurs:
            _blur(blurred, planes, parameters)
        _write(out[index], blurred if blurs else planes, parameters[columns.SOLARIZE] > 0, affine)


@njit
def _fits(parameters: np.ndarray, axis: int, length: int) -> bool:
    start, extent = parameters[axis + columns.START], parameters[axis + columns.EXTENT]
    return 0 <= start < start + extent <= length


@compiled
def _taps(parameters: np.ndarray, axis: int, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each output pixel along an axis: its first source pixel, how many it reads, and their weights."""
    _, stretch, radius = formulas.filter_reach(parameters, axis)
    firsts, counts = np.empty(size, np.int64), np.empty(size, np.int64)
    weights = np.empty((size, int(2 * radius) + 2), np.float32)
    for index in range(size):
        first, stop, centre = formulas.footprint(parameters, axis, f32(index), f32(size))
        firsts[index], counts[index] = first, max(stop - first, 0)
        total = f32(0)
        for tap in range(counts[index]):
            weight = formulas.filter_weight((first + f32(tap) - centre) / stretch, parameters[columns.BICUBIC] > 0)
            weights[index, tap] = weight
            total += weight
        for tap in range(counts[index]):
            weights[index, tap] /= total
    return firsts, counts, weights


@njit(inline="always")
def _sum_rows(out: np.ndarray, source: np.ndarray, start: int, stride: int, weights: np.ndarray, count: int) -> None:
    """Set `out` to the weighted sum of `count` rows of flat `source`, taken two at a time to halve the stores."""
    # Unsigned indices spare numba's test for negative ones, which would stop vectorisation.
    length = np.uint64(len(out))
    if count % 2:
        last, weight = np.uint64(start + (count - 1) * stride), weights[count - 1]
        for i in range(length):
            out[i] = weight * f32(source[last + i])
    else:
        for i in range(length):
            out[i] = 0
    for tap in range(0, count - 1, 2):
        upper, lower = np.uint64(start + tap * stride), np.uint64(start + (tap + 1) * stride)
        upper_weight, lower_weight = weights[tap], weights[tap + 1]
        for i in range(length):
            out[i] += upper_weight * f32(source[upper + i]) + lower_weight * f32(source[lower + i])


@compiled
def _resample(planes: np.ndarray, image: np.ndarray, stride: int, parameters: np.ndarray) -> None:
    size = planes.shape[1]
    tops, heights, vertical = _taps(parameters, columns.VERTICAL, size)
    lefts, widths, horizontal = _taps(parameters, columns.HORIZONTAL, size)
    left, right = stride, 0
    for x in range(size):
        if widths[x]:
            left, right = min(left, lefts[x]), max(right, lefts[x] + widths[x])
    span = 3 * max(right - left, 0)

    pitch = (size + _STRIP - 1) // _STRIP * _STRIP
    strip = np.zeros((_STRIP, span), np.float32)
    transposed = np.empty(span * pitch, np.float32)
    for top in range(0, size, _STRIP):
        for y in range(top, min(top + _STRIP, size)):
            _sum_rows(strip[y - top], image, tops[y] * stride + 3 * left, stride, vertical[y], heights[y])
        for i in range(span):
            for y in range(_STRIP):
                transposed[np.uint64(i * pitch + top + y)] = strip[y, i]

    for x in range(size):
        for channel in range(3):
            line = planes[channel, x]
            _sum_rows(line, transposed, (3 * (lefts[x] - left) + channel) * pitch, 3 * pitch, horizontal[x], widths[x])
            if parameters[columns.BICUBIC] > 0:  # the cubic overshoots
                for y in range(size):
                    line[y] = formulas.clamp(line[y], f32(255))


@compiled
def _blur(out: np.ndarray, planes: np.ndarray, parameters: np.ndarray) -> None:
    size, radius = planes.shape[1], int(parameters[columns.BLUR_RADIUS])
    window, padded = 2 * radius + 1, size + 2 * radius
    weights, total = np.empty(window, np.float32), f32(0)
    for tap in range(window):
        weights[tap] = formulas.gaussian(f32(tap - radius), parameters[columns.BLUR_SIGMA])
        total += weights[tap]
    for tap in range(window):
        weights[tap] /= total
    mirror = np.empty(padded, np.uint64)
    for i in range(padded):
        mirror[i] = formulas.reflect(f32(i - radius), f32(size))

    line, halfway = np.empty(padded, np.float32), np.empty(padded * size, np.float32)
    for channel in range(3):
        for x in range(padded):
            source = planes[channel, mirror[x]]
            for y in range(size):
                line[np.uint64(radius + y)] = source[y]
            for y in range(radius):
                line[y], line[padded - 1 - y] = source[mirror[y]], source[mirror[padded - 1 - y]]
            _sum_rows(halfway[x * size : (x + 1) * size], line, 0, 1, weights, window)
        for x in range(size):
            _sum_rows(out[channel, x], halfway, x * size, size, weights, window)


@compiled
def _write(out: np.ndarray, planes: np.ndarray, solarize: bool, affine: np.ndarray) -> None:
    size = planes.shape[1]
    for channel in range(3):
        plane, gain, bias = planes[channel].ravel(), affine[channel], affine[3 + channel]
        for i in range(len(plane)):
            plane[i] = formulas.finish(plane[i], solarize, gain, bias)
    for y in range(size):
        for x in range(size):
            for channel in range(3):
                out[y, x, channel] = planes[channel, x, y]
