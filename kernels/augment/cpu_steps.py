"""A view's list of operations in numba, on `planes[channel, x, y]`."""

import numpy as np

from . import columns, formulas
from .formulas import compiled, f32


@compiled
def recolour(planes: np.ndarray, parameters: np.ndarray) -> None:
    for step in range(int(parameters[columns.COLOUR_STEPS])):
        _recolour(planes, int(parameters[columns.OPERATION + step]), parameters[columns.AMOUNT + step])


@compiled
def take_later_steps(planes: np.ndarray, spare: np.ndarray, parameters: np.ndarray) -> None:
    for step in range(int(parameters[columns.COLOUR_STEPS]), int(parameters[columns.STEPS])):
        operation, amount = int(parameters[columns.OPERATION + step]), parameters[columns.AMOUNT + step]
        if operation <= columns.HUE:
            _recolour(planes, operation, amount)
        elif operation <= columns.THRESHOLD:
            values = planes.ravel()
            for i in range(len(values)):
                values[i] = formulas.retone(operation, amount, values[i])
        elif operation <= columns.EQUALIZE:
            for channel in range(3):
                _spread_levels(planes[channel].ravel(), operation)
        elif operation == columns.CUTOUT:
            _cut_out(planes, parameters, amount)
        else:
            values, before = planes.ravel(), spare.ravel()
            for i in range(len(values)):
                before[i] = values[i]
            if operation == columns.SHARPNESS:
                _sharpen(planes, spare, amount)
            else:
                _warp(planes, spare, operation, amount, parameters[columns.FILL])


@compiled
def _recolour(planes: np.ndarray, operation: int, amount: float) -> None:
    red, green, blue = planes[0].ravel(), planes[1].ravel(), planes[2].ravel()
    if operation == columns.HUE:
        for i in range(len(red)):
            red[i], green[i], blue[i] = formulas.turn_hue(amount, red[i], green[i], blue[i])
    else:
        mean = _mean_luma(planes) if operation == columns.CONTRAST else f32(0)
        for i in range(len(red)):
            red[i], green[i], blue[i] = formulas.blend(operation, amount, mean, red[i], green[i], blue[i])


@compiled
def _mean_luma(planes: np.ndarray) -> float:
    size = planes.shape[1]
    total = 0.0
    for x in range(size):
        line_total = f32(0)  # float32 is fast, and exact enough for one line
        for y in range(size):
            line_total += formulas.luma(planes[0, x, y], planes[1, x, y], planes[2, x, y])
        total += line_total
    return f32(total / size**2)


@compiled
def _spread_levels(values: np.ndarray, operation: int) -> None:
    """Autocontrast or equalise one channel."""
    counts, low, high = np.zeros(256, np.int32), 255, 0
    for i in range(len(values)):
        level = int(formulas.level(values[i]))
        counts[np.uint8(level)] += 1
        low, high = min(low, level), max(high, level)
    if operation == columns.AUTOCONTRAST:
        for i in range(len(values)):
            values[i] = formulas.stretched(values[i], f32(low), f32(high))
        return
    table, darker = np.empty(256, np.float32), 0
    for level in range(256):
        table[level] = formulas.equalised(f32(level), f32(darker), f32(len(values) - counts[high]))
        darker += counts[level]
    for i in range(len(values)):
        values[i] = table[np.uint8(formulas.level(values[i]))]


@compiled
def _cut_out(planes: np.ndarray, parameters: np.ndarray, middle: float) -> None:
    size = planes.shape[1]
    for channel in range(3):
        for x in range(size):
            line = planes[channel, x]
            for y in range(size):
                line[y] = f32(0) if formulas.is_cut_out(parameters, middle, f32(y), f32(x), f32(size)) else line[y]


@compiled
def _sharpen(planes: np.ndarray, before: np.ndarray, amount: float) -> None:
    """The border stays as it is."""
    size = planes.shape[1]
    for channel in range(3):
        for x in range(1, size - 1):
            line, a, b, c = planes[channel, x][1:], before[channel, x - 1], before[channel, x], before[channel, x + 1]
            for y in range(size - 2):
                nine = a[y] + a[y + 1] + a[y + 2] + b[y] + b[y + 1] + b[y + 2] + c[y] + c[y + 1] + c[y + 2]
                line[y] = formulas.sharpened(amount, b[y + 1], nine)


@compiled
def _warp(planes: np.ndarray, before: np.ndarray, operation: int, amount: float, fill: float) -> None:
    size = planes.shape[1]
    for x in range(size):
        for y in range(size):
            from_y, from_x = formulas.warp_source(operation, amount, f32(y), f32(x), f32(size))
            is_inside = 0 <= from_y < size and 0 <= from_x < size
            for channel in range(3):
                planes[channel, x, y] = before[channel, np.uint32(from_x), np.uint32(from_y)] if is_inside else fill
