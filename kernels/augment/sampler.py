"""Every random choice of augmentation, with torchvision's distributions and no state.

A random number is a hash of (key, position, view, counter). Each choice owns its counters, so changing one field of a
`View` leaves the other choices as they were.
"""

import hashlib
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numba import njit
from torch import Tensor

from . import columns, mixing, policies
from .caching import compiled_to_disk
from .view import View

_CROP_ATTEMPTS = 10
_MAX_ASPECT = 4 / 3
_BLUR_REACH = 3.5  # in sigmas; taps further out would add less than a tenth of a gray level

# The first counter of each choice.
_FLIP, _JITTER, _GRAYSCALE, _BLUR, _SOLARIZE, _SIGMA = range(6)
_PLACE, _ORDER, _AMOUNT, _BOX = 8, 12, 16, 20
_CUTOUT, _MIXING, _POLICY = 100, 104, 108


class _Settings(NamedTuple):
    """A `View` at one output size, in types that numba takes."""

    size: int
    random_box: bool
    min_area: float
    max_area: float
    short_side: int
    padding: int
    bicubic: bool
    chances: tuple[float, ...]  # indexed by _FLIP to _SOLARIZE
    strengths: tuple[float, ...]  # indexed by operation
    blur_sigma: tuple[float, ...]
    max_blur_radius: int
    choices: np.ndarray
    picks: int
    fill: int
    cutout: int
    mixes: bool


def draw(views: Sequence[View], sizes: np.ndarray, positions: np.ndarray, key: Sequence[int], size: int) -> Tensor:
    """The parameters that `render` takes: float32, (images, views, columns), on the CPU.

    `sizes` holds each image's height and width, and `size` is the side of the output. Entry [i, v] depends only on
    `views[v]`, `v`, `sizes[i]`, `positions[i]`, `key` and `size`, so any part of a table can be drawn on its own.
    """
    sizes = np.array(sizes, dtype=np.int64, order="C")
    positions = np.array(positions, dtype=np.int64)
    if positions.ndim != 1 or sizes.shape != (len(positions), 2):
        raise ValueError(f"sizes must be (n, 2) and positions (n,), not {sizes.shape} and {positions.shape}")
    if size < 1 or sizes.min(initial=1) < 1:
        raise ValueError("size and every entry of sizes must be at least 1")

    table = np.zeros((len(positions), len(views), columns.COUNT), dtype=np.float32)
    for index, view in enumerate(views):
        _draw_view(table, index, _settings(view, size), sizes, positions, _seed([*key, index]))
        if view.mixes:
            mixing.shape_draws(table[:, index], view, size)
    return torch.from_numpy(table)


def _seed(key: Sequence[int]) -> np.uint64:
    text = ",".join(str(operator.index(part)) for part in key)
    return np.uint64(int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()))


def _settings(view: View, size: int) -> _Settings:
    choices, picks = policies.choices(view, size)
    return _Settings(
        size=int(size),
        random_box=view.crop == "resized",
        min_area=float(view.min_area),
        max_area=float(view.max_area),
        short_side=round(size / view.center_fraction),
        padding=int(view.padding) if view.crop == "pad" else 0,
        bicubic=view.interpolation == "bicubic",
        chances=tuple(map(float, (view.flip, view.jitter, view.grayscale, view.blur, view.solarize))),
        strengths=tuple(map(float, (view.brightness, view.contrast, view.saturation, view.hue))),
        blur_sigma=tuple(map(float, view.blur_sigma)),
        max_blur_radius=int(view.blur_window) // 2,
        choices=choices,
        picks=int(picks),
        fill=int(view.policy_fill),
        cutout=int(view.cutout),
        mixes=view.mixes,
    )


@compiled_to_disk
def _draw_view(
    table: np.ndarray, index: int, view: _Settings, sizes: np.ndarray, positions: np.ndarray, seed: np.uint64
) -> None:
    for image in range(len(positions)):
        row = table[image, index]
        stream = _hash(seed, positions[image])
        if view.random_box:
            _draw_box(row, view, sizes[image, 0], sizes[image, 1], stream)
        else:
            _draw_center(row, view, sizes[image, 0], sizes[image, 1], stream)
        row[columns.BICUBIC] = view.bicubic
        row[columns.HORIZONTAL + columns.FLIP] = _happens(view, stream, _FLIP)
        _draw_colour(row, view, stream)
        _draw_policy(row, view, stream)
        for number in range(4 * view.mixes):
            row[columns.MIXED_SHARE + number] = _uniform(stream, _MIXING + number, 0.0, 1.0)
        if _happens(view, stream, _BLUR):
            sigma = _uniform(stream, _SIGMA, view.blur_sigma[0], view.blur_sigma[1])
            row[columns.BLUR_SIGMA] = sigma
            row[columns.BLUR_RADIUS] = min(math.ceil(_BLUR_REACH * sigma), view.max_blur_radius)
        row[columns.SOLARIZE] = _happens(view, stream, _SOLARIZE)


@njit(error_model="numpy")
def _draw_center(row: np.ndarray, view: _Settings, height: int, width: int, stream: np.uint64) -> None:
    """Resize, CenterCrop, then RandomCrop with padding."""
    for counter, axis, length in ((_PLACE, columns.VERTICAL, height), (_PLACE + 1, columns.HORIZONTAL, width)):
        resized = view.short_side * length // min(height, width)
        row[axis + columns.EXTENT] = length
        row[axis + columns.RESIZED] = resized
        row[axis + columns.OFFSET] = np.rint((resized - view.size) / 2)
        row[axis + columns.SHIFT] = _below(stream, counter, 2 * view.padding + 1) - view.padding


@njit(error_model="numpy")
def _draw_box(row: np.ndarray, view: _Settings, height: int, width: int, stream: np.uint64) -> None:
    """RandomResizedCrop: the first of ten boxes that fits, or else the largest central one."""
    for attempt in range(_CROP_ATTEMPTS):
        area = height * width * _uniform(stream, _BOX + 2 * attempt, view.min_area, view.max_area)
        aspect = math.exp(math.log(_MAX_ASPECT) * _uniform(stream, _BOX + 2 * attempt + 1, -1.0, 1.0))
        box_height, box_width = np.rint(math.sqrt(area / aspect)), np.rint(math.sqrt(area * aspect))
        if 0 < box_height <= height and 0 < box_width <= width:
            top = _below(stream, _PLACE, height - box_height + 1)
            left = _below(stream, _PLACE + 1, width - box_width + 1)
            break
    else:
        box_height = min(height, np.rint(width * _MAX_ASPECT))
        box_width = min(width, np.rint(height * _MAX_ASPECT))
        top, left = int(height - box_height) // 2, int(width - box_width) // 2
    for axis, start, extent in ((columns.VERTICAL, top, box_height), (columns.HORIZONTAL, left, box_width)):
        row[axis + columns.START] = start
        row[axis + columns.EXTENT] = extent
        row[axis + columns.RESIZED] = view.size


@njit(error_model="numpy")
def _draw_colour(row: np.ndarray, view: _Settings, stream: np.uint64) -> None:
    """ColorJitter, then RandomGrayscale."""
    operations, amounts = row[columns.OPERATION :], row[columns.AMOUNT :]
    steps = 0
    if _happens(view, stream, _JITTER):
        for operation, strength in enumerate(view.strengths):
            if strength == 0:
                continue
            low, high = (-strength, strength) if operation == columns.HUE else (max(1 - strength, 0.0), 1 + strength)
            # The inside-out Fisher-Yates shuffle: take a random place, and move its holder to the end.
            place = _below(stream, _ORDER + operation, steps + 1.0)
            operations[steps], amounts[steps] = operations[place], amounts[place]
            operations[place], amounts[place] = operation, _uniform(stream, _AMOUNT + operation, low, high)
            steps += 1
    if _happens(view, stream, _GRAYSCALE):
        operations[steps], amounts[steps] = columns.SATURATION, 0
        steps += 1
    row[columns.COLOUR_STEPS] = row[columns.CONTRAST_STEP] = steps
    for step in range(steps):
        if operations[step] == columns.CONTRAST:
            row[columns.CONTRAST_STEP] = step


@njit(error_model="numpy")
def _draw_policy(row: np.ndarray, view: _Settings, stream: np.uint64) -> None:
    """AutoAugment or RandAugment, then Cutout."""
    operations, amounts, steps = row[columns.OPERATION :], row[columns.AMOUNT :], int(row[columns.COLOUR_STEPS])
    for pick in range(view.picks):
        choice = view.choices[_below(stream, _POLICY + 8 * pick, float(len(view.choices)))]
        for step in range(len(choice)):
            counter = _POLICY + 8 * pick + 1 + 2 * step
            if _uniform(stream, counter, 0.0, 1.0) < choice[step, 1]:
                operations[steps], amounts[steps] = choice[step, 0], choice[step, 2 + _below(stream, counter + 1, 2.0)]
                steps += 1
    if view.cutout:
        operations[steps], amounts[steps] = columns.CUTOUT, _below(stream, _CUTOUT, float(view.size**2))
        steps += 1
    row[columns.STEPS], row[columns.FILL], row[columns.CUTOUT_SIDE] = steps, view.fill, view.cutout


@njit
def _hash(seed: np.uint64, counter: int) -> np.uint64:
    """Output number `counter` of SplitMix64."""
    bits = seed + np.uint64(counter + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@njit
def _uniform(stream: np.uint64, counter: int, low: float, high: float) -> float:
    return low + (high - low) * float(_hash(stream, counter) >> np.uint64(11)) * 2.0**-53


@njit
def _below(stream: np.uint64, counter: int, bound: float) -> int:
    return int(_uniform(stream, counter, 0.0, bound))


@njit
def _happens(view: _Settings, stream: np.uint64, choice: int) -> bool:
    return _uniform(stream, choice, 0.0, 1.0) < view.chances[choice]
