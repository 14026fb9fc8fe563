"""BatchNorm for a batch that stacks several views or streams, each normalised on its own."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import ranks


class Group(NamedTuple):
    """Consecutive rows that are normalised together."""

    rows: int
    statistics: int = 0  # which set of running statistics


Groups = tuple[Group, ...]


def per_view(rows: int, views: int, statistics: int = 0) -> Groups:
    return tuple(Group(rows // views, statistics) for _ in range(views))


class Norm(nn.Module):
    """Equal to calling BatchNorm on each group in turn, with one scale and shift but several running statistics.

    Batch statistics span all ranks, unless `normalise_per_rank` has been called.
    """

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channels: int, statistics: int = 1, affine: bool = True) -> None:
        super().__init__()
        self.momentum = 0.1
        self.eps = 1e-5
        self.per_rank = False
        self.weight = nn.Parameter(torch.ones(channels)) if affine else None
        self.bias = nn.Parameter(torch.zeros(channels)) if affine else None
        self.register_buffer("running_mean", torch.zeros(statistics, channels))
        self.register_buffer("running_var", torch.ones(statistics, channels))

    def forward(self, x: Tensor, groups: Groups) -> Tensor:
        if self.folds():
            return self.all_groups_at_once(x, groups)
        parts = x.split([group.rows for group in groups]) if len(groups) > 1 else [x]
        normalised = [self.one_group(part, group.statistics) for part, group in zip(parts, groups, strict=True)]
        return torch.cat(normalised) if len(groups) > 1 else normalised[0]

    def folds(self) -> bool:
        """Whether to take all groups at once. Uncompiled and alone, PyTorch's own kernel is faster."""
        return torch.compiler.is_compiling() or (self.training and self.ranks_spanned() > 1)

    def ranks_spanned(self) -> int:
        return 1 if self.per_rank else ranks.count()

    def one_group(self, x: Tensor, statistics: int) -> Tensor:
        mean, var = self.running_mean[statistics], self.running_var[statistics]
        return F.batch_norm(x, mean, var, self.weight, self.bias, self.training, self.momentum, self.eps)

    def all_groups_at_once(self, x: Tensor, groups: Groups) -> Tensor:
        """One reduction, one collective and one pointwise pass, however many groups there are."""
        channels_last, owners = x.movedim(1, -1), group_of_each_chunk(groups)
        chunks = channels_last.reshape(len(owners), -1, x.shape[1]).float()
        if self.training:
            mean, var = self.batch_moments(chunks, groups, owners)
        else:
            sets = [groups[owner].statistics for owner in owners]
            mean, var = self.running_mean[sets], self.running_var[sets]
        y = (chunks - mean[:, None]) * torch.rsqrt(var + self.eps)[:, None]
        if self.weight is not None and self.bias is not None:
            y = y * self.weight + self.bias
        return y.to(x.dtype).reshape(channels_last.shape).movedim(-1, 1)

    def batch_moments(self, chunks: Tensor, groups: Groups, owners: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        """Each chunk's mean and variance, which are those of its group."""
        mean, square = chunks.mean(1), chunks.square().mean(1)
        if self.ranks_spanned() > 1:
            mean, square = ranks.mean(torch.stack([mean, square]))
        if len(owners) > len(groups):
            pooling = [[(other == owner) / owners.count(owner) for other in owners] for owner in owners]
            mean, square = mix(pooling, mean), mix(pooling, square)
        var = (square - mean.square()).clamp_min(0)
        if self.momentum:
            chunk_values = chunks.shape[1] * self.ranks_spanned()
            kept, of_mean, of_var = running_update(groups, len(self.running_mean), self.momentum, chunk_values)
            kept_share = mean.new_tensor(kept)[:, None]
            self.running_mean.copy_(kept_share * self.running_mean + mix(of_mean, mean.detach()))
            self.running_var.copy_(kept_share * self.running_var + mix(of_var, var.detach()))
        return mean, var


def normalise_per_rank(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, Norm):
            layer.per_rank = True


def per_rank_statistics(model: nn.Module) -> list[Tensor]:
    """The running statistics in which ranks differ."""
    layers = [layer for layer in model.modules() if isinstance(layer, Norm) and layer.per_rank]
    return [buffer for layer in layers for buffer in layer.buffers()]


def mix(shares: Sequence[Sequence[float]], rows: Tensor) -> Tensor:
    """A tiny matrix product, spelt so that it fuses with its neighbours and stays in fp32."""
    return (rows.new_tensor(shares)[:, :, None] * rows).sum(1)


@torch.compiler.assume_constant_result
def group_of_each_chunk(groups: Groups) -> tuple[int, ...]:
    """Groups of unequal size are cut into equal chunks."""
    chunk_rows = math.gcd(*(group.rows for group in groups))
    return tuple(index for index, group in enumerate(groups) for _ in range(group.rows // chunk_rows))


@torch.compiler.assume_constant_result
def running_update(groups: Groups, sets: int, momentum: float, chunk_values: int) -> tuple[list, list, list]:
    """All groups' updates as one: the share of each set that is kept, and each chunk's in its mean and variance."""
    owners = group_of_each_chunk(groups)
    kept, of_mean = np.ones(sets), np.zeros((sets, len(owners)))
    for index, (_, statistics) in enumerate(groups):
        kept[statistics] *= 1 - momentum
        of_mean[statistics] *= 1 - momentum
        of_mean[statistics, owners.index(index)] = momentum
    n = chunk_values * np.bincount(owners)[list(owners)]
    return kept.tolist(), of_mean.tolist(), (of_mean * n / (n - 1)).tolist()
