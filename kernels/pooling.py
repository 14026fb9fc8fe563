"""A stem's 3x3 max-pooling of stride 2, spelt so that `torch.compile` fuses both directions with their neighbours.

Inductor's own backward pass scatters into a zeroed fp32 map. Here each position gathers from its at most four windows.
"""

from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def max_pool(maps: Tensor) -> Tensor:
    """Equal to `F.max_pool2d(maps, 3, 2, 1)` in value and gradient. Slow unless it is compiled."""
    return _MaxPool.apply(maps.movedim(1, -1)).movedim(-1, 1)


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:  # (images, height, width, channels)
        ctx.height, ctx.width = height, width = x.shape[1:3]
        padded = F.pad(x, (0, 0, 1, 1, 1, 1), value=-torch.inf)
        best, *others = (padded[:, i : i + height : 2, j : j + width : 2] for i, j in product(range(3), repeat=2))
        winner = torch.zeros_like(best, dtype=torch.int8)  # its place in the window, row by row
        for place, other in enumerate(others, 1):
            winner, best = torch.where(other > best, place, winner), torch.maximum(best, other)
        ctx.save_for_backward(winner)
        return best

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        (winner,) = ctx.saved_tensors
        shares = []
        for (row, i), (column, j) in product(windows(ctx.height, winner), windows(ctx.width, winner)):
            has_won = winner[:, row[:, None], column] == (3 * i[:, None] + j)[..., None]
            shares.append(torch.where(has_won, upstream[:, row[:, None], column], 0))
        return sum(shares[1:], shares[0])


def windows(length: int, beside: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Along one axis, each position's first and second window, with its place in them. -9 is in no window."""
    position, last = torch.arange(length, device=beside.device), (length - 1) // 2
    has_second = (position % 2 == 1) & (position // 2 < last)
    return [(position // 2, position % 2 + 1), (((position + 1) // 2).clamp_max(last), torch.where(has_second, 0, -9))]
