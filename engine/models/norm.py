"""BatchNorm for a batch that stacks several views or streams, each normalised on its own."""

import math
from enum import IntEnum
from functools import reduce
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import ranks


class Statistics(IntEnum):
    PLAIN = 0
    GATED = 1
    SSL = 2


class Group(NamedTuple):
    """Consecutive rows that are normalised together."""

    rows: int
    statistics: int = Statistics.PLAIN.value


Groups = tuple[Group, ...]


def per_view(rows: int, views: int, statistics: Statistics = Statistics.PLAIN) -> Groups:
    return tuple(Group(rows // views, statistics.value) for _ in range(views))


class Norm(nn.Module):
    """Equal to calling BatchNorm on each group in turn, with one scale and shift but several running statistics.

    Batch statistics span all ranks.
    """

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channels: int, statistics: int = 1, affine: bool = True) -> None:
        super().__init__()
        self.momentum = 0.1
        self.eps = 1e-5
        self.weight = nn.Parameter(torch.ones(channels)) if affine else None
        self.bias = nn.Parameter(torch.zeros(channels)) if affine else None
        self.register_buffer("running_mean", torch.zeros(statistics, channels))
        self.register_buffer("running_var", torch.ones(statistics, channels))

    def forward(self, x: Tensor, groups: Groups) -> Tensor:
        if torch.compiler.is_compiling() or (self.training and ranks.count() > 1):
            return self.all_groups_at_once(x, groups)
        # Uncompiled, PyTorch's own kernel beats the spelt-out arithmetic.
        parts = x.split([group.rows for group in groups]) if len(groups) > 1 else [x]
        normalised = [self.one_group(part, group.statistics) for part, group in zip(parts, groups, strict=True)]
        return torch.cat(normalised) if len(groups) > 1 else normalised[0]

    def one_group(self, x: Tensor, statistics: int) -> Tensor:
        mean, var = self.running_mean[statistics], self.running_var[statistics]
        return F.batch_norm(x, mean, var, self.weight, self.bias, self.training, self.momentum, self.eps)

    def all_groups_at_once(self, x: Tensor, groups: Groups) -> Tensor:
        """One reduction, one collective and one pointwise pass, however many groups there are."""
        chunk_rows = reduce(math.gcd, [group.rows for group in groups])
        chunks_in = [group.rows // chunk_rows for group in groups]
        channels_last = x.movedim(1, -1)
        chunks = channels_last.reshape(sum(chunks_in), -1, x.shape[1]).float()
        if self.training:
            mean, var = self.batch_moments(chunks, groups, chunks_in)
        else:
            sets = [group.statistics for group in groups for _ in range(group.rows // chunk_rows)]
            mean, var = (torch.stack([running[s] for s in sets]) for running in (self.running_mean, self.running_var))
        y = (chunks - mean[:, None]) * torch.rsqrt(var + self.eps)[:, None]
        if self.weight is not None and self.bias is not None:
            y = y * self.weight + self.bias
        return y.to(x.dtype).reshape(channels_last.shape).movedim(-1, 1)

    def batch_moments(self, chunks: Tensor, groups: Groups, chunks_in: list[int]) -> tuple[Tensor, Tensor]:
        """Each chunk's mean and variance, which are those of its group."""
        mean, square = chunks.mean(1), chunks.square().mean(1)
        if ranks.count() > 1 or max(chunks_in) > 1:
            moments = ranks.mean(torch.stack([mean, square], 1)).split(chunks_in)
            mean, square = torch.cat([group.mean(0).expand_as(group) for group in moments]).unbind(1)
        var = (square - mean.square()).clamp_min(0)
        if self.momentum:
            self.track(mean.detach(), var.detach(), groups, chunks_in, chunks.shape[1] * ranks.count())
        return mean, var

    def track(self, mean: Tensor, var: Tensor, groups: Groups, chunks_in: list[int], chunk_values: int) -> None:
        means, variances = list(self.running_mean), list(self.running_var)
        chunk = 0
        for group, chunks in zip(groups, chunks_in, strict=True):
            s, n = group.statistics, chunks * chunk_values
            means[s] = means[s].lerp(mean[chunk], self.momentum)
            variances[s] = variances[s].lerp(var[chunk] * (n / (n - 1)), self.momentum)
            chunk += chunks
        self.running_mean.copy_(torch.stack(means))
        self.running_var.copy_(torch.stack(variances))
