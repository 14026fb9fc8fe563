"""POD in numba, an image to a thread, so that the pooled sums never leave the cache.

Maps are seen as (batch, planes, height, width, lanes). The channels are the lanes in channels-last memory and the
planes otherwise, so the loops follow the memory in both. Pooled sums are (planes, height + width, lanes).
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from numba.extending import overload
from torch import Tensor

from .operators import NORM_FLOOR, working_dtype
from .pod import DISTANCE_FLOOR

# Sums may be reordered, to vectorise. Fused multiply-adds stay off: with them, equal maps would not cancel exactly.
_OPTIONS: dict[str, Any] = {"cache": True, "fastmath": {"reassoc"}, "error_model": "numpy"}


def _widen(value: Any) -> Any:
    """A map's element as a float. NumPy has no bfloat16, so that type arrives as its 16 bits."""
    raise TypeError("only numba can call this")


def _narrow(value: Any, like: np.ndarray) -> Any:
    """The inverse of `_widen`, rounding to nearest even."""
    raise TypeError("only numba can call this")


@overload(_widen, strict=False)
def _compile_widen(value: Any) -> Callable[..., Any]:
    if value == numba.uint16:
        return lambda value: np.uint32(np.uint32(value) << 16).view(np.float32)
    return lambda value: value


@overload(_narrow, strict=False)
def _compile_narrow(value: Any, like: Any) -> Callable[..., Any]:
    def to_bfloat16(value: Any, like: Any) -> Any:
        bits = np.float32(value).view(np.uint32)
        return np.uint16(np.uint32(bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)

    return to_bfloat16 if like.dtype == numba.uint16 else lambda value, like: value


@numba.njit(**_OPTIONS)
def _pool(image: np.ndarray, pooled: np.ndarray) -> None:
    planes, height, width, lanes = image.shape
    pooled[:] = 0
    for p in range(planes):
        for h in range(height):
            if lanes == 1:  # the same sums, with the width as the loop to vectorise
                total = pooled[p, h, 0]
                for w in range(width):
                    square = _widen(image[p, h, w, 0]) ** 2
                    total += square
                    pooled[p, height + w, 0] += square
                pooled[p, h, 0] = total
                continue
            for w in range(width):
                pixel, row, column = image[p, h, w], pooled[p, h], pooled[p, height + w]
                for c in range(lanes):
                    square = _widen(pixel[c]) ** 2
                    row[c] += square
                    column[c] += square


@numba.njit(**_OPTIONS)
def _normalise(vector: np.ndarray) -> float:
    squares = 0.0
    for i in range(len(vector)):
        squares += np.float64(vector[i]) ** 2
    inverse_norm = 1 / max(np.sqrt(squares), NORM_FLOOR)
    for i in range(len(vector)):
        vector[i] *= inverse_norm
    return inverse_norm


@numba.njit(**_OPTIONS)
def _compare(u: np.ndarray, v: np.ndarray, batch: int) -> float:
    """Return the distance between the two directions, and leave the batch mean's gradient in `u`."""
    inverse_norm = _normalise(u)
    _normalise(v)
    squares = radial = 0.0
    for i in range(len(u)):
        v[i] = u[i] - v[i]
        squares += np.float64(v[i]) ** 2
        radial += np.float64(v[i]) * u[i]
    distance = np.sqrt(squares)
    scale = 0.0 if distance < DISTANCE_FLOOR else inverse_norm / (distance * batch)
    for i in range(len(u)):
        u[i] = (v[i] - u[i] * radial) * scale
    return distance


@numba.njit(parallel=True, **_OPTIONS)
def _forward(student: np.ndarray, teacher: np.ndarray, pooled: np.ndarray, distances: np.ndarray) -> None:
    for n in numba.prange(len(student)):
        pooled_teacher = np.empty(pooled.shape[1:], pooled.dtype)
        _pool(student[n], pooled[n])
        _pool(teacher[n], pooled_teacher)
        distances[n] = _compare(pooled[n].reshape(-1), pooled_teacher.reshape(-1), len(student))


@numba.njit(**_OPTIONS)
def _spread(scale: Any, pooled: np.ndarray, image: np.ndarray, out: np.ndarray) -> None:
    planes, height, width, lanes = image.shape
    for p in range(planes):
        for h in range(height):
            if lanes == 1:
                for w in range(width):
                    slope = (pooled[p, h, 0] + pooled[p, height + w, 0]) * scale
                    out[p, h, w, 0] = _narrow(slope * _widen(image[p, h, w, 0]), out)
                continue
            for w in range(width):
                pixel, row, column, result = image[p, h, w], pooled[p, h], pooled[p, height + w], out[p, h, w]
                for c in range(lanes):
                    result[c] = _narrow((row[c] + column[c]) * scale * _widen(pixel[c]), out)


@numba.njit(parallel=True, **_OPTIONS)
def _backward(scale: Any, pooled: np.ndarray, student: np.ndarray, gradient: np.ndarray) -> None:
    for n in numba.prange(len(student)):
        _spread(scale, pooled[n], student[n], gradient[n])


def _as_array(maps: Tensor, channels_last: bool) -> np.ndarray:
    maps = maps.detach().float() if maps.dtype == torch.float16 else maps.detach()
    array = (maps.view(torch.uint16) if maps.dtype == torch.bfloat16 else maps).numpy()
    return array.transpose(0, 2, 3, 1)[:, None] if channels_last else array[..., None]


def _as_pooled(flat: Tensor, maps: np.ndarray) -> np.ndarray:
    batch, planes, height, width, lanes = maps.shape
    return flat.numpy().reshape(batch, planes, height + width, lanes)


def _follow_torch_threads() -> None:
    threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
    if torch.get_num_threads() != threads:  # starting numba's threads resets the OpenMP count that both share
        torch.set_num_threads(threads)


def forward(student: Tensor, teacher: Tensor, channels_last: bool) -> tuple[Tensor, Tensor]:
    batch, channels, height, width = student.shape
    pooled = student.new_empty(batch, channels * (height + width), dtype=working_dtype(student))
    distances = pooled.new_empty(batch)
    maps = _as_array(student, channels_last)
    _follow_torch_threads()
    _forward(maps, _as_array(teacher, channels_last), _as_pooled(pooled, maps), distances.numpy())
    return distances.mean(), pooled


def backward(upstream: Tensor, pooled_gradient: Tensor, student: Tensor, gradient: Tensor, channels_last: bool) -> None:
    out = gradient.float() if gradient.dtype == torch.float16 else gradient
    maps = _as_array(student, channels_last)
    pooled = _as_pooled(pooled_gradient, maps)
    _follow_torch_threads()
    _backward(pooled.dtype.type(2 * upstream.item()), pooled, maps, _as_array(out, channels_last))
    if out is not gradient:
        gradient.copy_(out)
