"""Launches the kernels of `pairwise_tiles`. Tile sizes come from a table, so that results repeat exactly."""

import functools
import math
from typing import NamedTuple

import torch
import torch.distributed as dist
import triton
from torch import Tensor

from .operators import ceil_div, next_power_of_2
from .pairwise import Problem, Target
from .pairwise_tiles import LOSS, WIDEST_TILE, normalise_rows, sweep_gradient, sweep_statistics


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int


# In order of preference: a sweep takes the first that fits in shared memory.
STATISTICS_TILES = (Tile(128, 128, 8, 3), Tile(128, 64, 8, 3), Tile(64, 128, 4, 3), Tile(64, 64, 4, 3))
GRADIENT_TILES = (Tile(128, 64, 8, 3), Tile(64, 64, 4, 3))
SMALL_TILES = (Tile(64, 64, 4, 2), Tile(64, 32, 4, 2), Tile(32, 16, 4, 2), Tile(16, 16, 4, 2))
TALL_TILES_FROM = 16384  # rows; with fewer, tiles of 128 would leave multiprocessors idle
NORMALISED_ROWS = 16


@functools.cache
def shared_memory_bytes(device: torch.device) -> int:
    most = triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]
    return usable_bytes(most, torch.cuda.get_device_capability(device)[0])


def usable_bytes(shared_bytes: int, major: int) -> int:
    """For the tensor cores of sm_100 and sm_110, Triton buffers up to twice what `choose_tile` counts."""
    return shared_bytes // 2 if major in (10, 11) else shared_bytes


@functools.cache
def choose_tile(tiles: tuple[Tile, ...], tall: bool, width: int, matrices: int, budget_bytes: int) -> Tile:
    """Each matrix of cosines holds its queries and, for every pipeline stage, a tile of keys."""
    for tile in tiles + SMALL_TILES:
        operand_bytes = 2 * matrices * width * (tile.rows + tile.stages * tile.columns)
        if (tall or tile.rows < 128) and operand_bytes + 8192 <= budget_bytes:
            return tile
    return SMALL_TILES[-1]


def _needs_exact_cosines(x: Tensor, temperature: float) -> bool:
    """Rounding to float16 moves a score by about 3e-4 / (temperature sqrt(width)), too much for a sharp softmax.

    Half-precision inputs were rounded at least as coarsely before they arrived.
    """
    return x.dtype == torch.float32 and temperature * math.sqrt(x.shape[1]) < 0.6


def _with_dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(1) == 1 else x.contiguous()


def loss_and_gradient(problem: Problem) -> tuple[Tensor, Tensor]:
    target, student = problem.target, _with_dense_rows(problem.student)
    teacher = student if problem.teacher is None else _with_dense_rows(problem.teacher)
    labels = None if problem.labels is None else problem.labels.contiguous()
    anchors = None if problem.anchors is None else problem.anchors.contiguous()
    count, width = student.shape
    first, last = problem.rows.start, problem.rows.stop
    sides = 1 if target == Target.SAME_LABEL else 2
    directions = 2 if target == Target.DIAGONAL else 1
    matrices = 2 if target == Target.TEACHER_SOFTMAX else 1

    lanes = min(max(next_power_of_2(width), 16), WIDEST_TILE.value)
    padded = ceil_div(width, lanes) * lanes
    exact = _needs_exact_cosines(student, problem.temperature)
    exact_teacher = matrices == 2 and _needs_exact_cosines(teacher, problem.teacher_temperature)
    row = 2 * padded if exact or exact_teacher else padded
    if sides * count * row >= 2**31:
        raise ValueError(f"{count} rows of width {width} are too many for the kernels' 32-bit offsets")

    units = student.new_empty((sides, count, row), dtype=torch.float16)
    allocate = student.new_empty if problem.group is None else student.new_zeros
    statistics = allocate((4, directions, count), dtype=torch.float32)
    normalise_rows[(ceil_div(count, NORMALISED_ROWS),)](
        student, student.stride(0), teacher, teacher.stride(0), units, statistics, count, width,
        problem.zero_row_scale, padded, row, NORMALISED_ROWS, target.value,
    )  # fmt: skip

    scales = math.log2(math.e) / problem.temperature, math.log2(math.e) / problem.teacher_temperature
    shared = first, last, count, *scales, target.value, padded, row, exact, exact_teacher
    fit = last - first >= TALL_TILES_FROM, lanes, matrices, shared_memory_bytes(student.device)

    tile = choose_tile(STATISTICS_TILES, *fit)
    sweep_statistics[(ceil_div(last - first, tile.rows), directions)](
        units, statistics, labels, anchors, *shared, tile.rows, tile.columns,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    if problem.group is not None:  # each rank has filled in its own rows, and found all the norms (the last plane)
        dist.all_reduce(statistics[:-1], group=problem.group)

    gradient = statistics.new_empty((last - first, width) if problem.with_gradient else 0)
    if problem.with_gradient:
        tile = choose_tile(GRADIENT_TILES, *fit)
        sweep_gradient[(ceil_div(last - first, tile.rows), padded // lanes)](
            units, statistics, labels, gradient, width, problem.gradient_scale, *shared, tile.rows, tile.columns,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
    return statistics[LOSS.value].mean(), gradient
