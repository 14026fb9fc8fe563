"""BatchNorm for a batch that stacks several views or streams, each normalised on its own."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import ranks
from ..kernels.segments import Segments
from ..runtime.candidates import InUse


class Group(NamedTuple):
    """Consecutive rows that are normalised together."""

    rows: int
    statistics: int = 0  # which set of running statistics


Groups = tuple[Group, ...]
Moments = Callable[[], Sequence[Tensor]]  # each chunk's mean and mean square


def per_view(rows: int, views: int, statistics: int = 0) -> Groups:
    return tuple(Group(rows // views, statistics) for _ in range(views))


class Norm(nn.Module):
    """Equal to calling BatchNorm on each group in turn, with one scale and shift but several running statistics.

    Batch statistics span all ranks, unless `normalise_per_rank` has been called.
    """

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channels: int, statistics: int = 1, affine: bool = True) -> None:
        nn.Module.__init__(self)  # a stand-in for one of PyTorch's layers has that among its bases too
        self.momentum = 0.1
        self.eps = 1e-5
        self.per_rank = False
        self.weight = nn.Parameter(torch.ones(channels)) if affine else None
        self.bias = nn.Parameter(torch.zeros(channels)) if affine else None
        self.register_buffer("running_mean", torch.zeros(statistics, channels))
        self.register_buffer("running_var", torch.ones(statistics, channels))

    def forward(self, x: Tensor, groups: Groups, relu: bool = False) -> Tensor:
        if self.fuses(x):
            chunks = Segments(x, len(group_of_each_chunk(groups)))
            return chunks.affine(*self.coefficients(x, groups, chunks.moments), relu)
        y = self.all_groups_at_once(x, groups) if self.folds() else self.group_by_group(x, groups)
        return y.relu() if relu else y

    def rescaled(
        self, x: Tensor, groups: Groups, factors: Callable[[Tensor], Tensor], rows: slice
    ) -> tuple[Tensor, Tensor]:
        """The normalised maps times `factors(z)`, one for each row and channel; and z, the spatial mean of `rows`."""
        if not self.fuses(x):
            y = self(x, groups)
            z = spatial_mean(y, rows)
            return y * factors(z).to(y.dtype)[:, :, None, None], z
        # Each image's moments give both the batch's statistics and z, so the maps are read once for both.
        images, chunks = Segments(x, len(x)), len(group_of_each_chunk(groups))
        moments = images.moments() if self.training else ()
        of_chunks = self.coefficients(x, groups, lambda: [m.unflatten(0, (chunks, -1)).mean(1) for m in moments])
        scale, shift = (values.repeat_interleave(len(x) // chunks, 0) for values in of_chunks)
        z = (moments[0][rows] if moments else spatial_mean(x, rows)) * scale[rows] + shift[rows]
        factor = factors(z)
        return images.affine(factor * scale, factor * shift), z

    @property
    def is_fixed(self) -> bool:
        """Whether it is the same scale and shift for every image."""
        is_frozen = not any(parameter.requires_grad for parameter in self.parameters(recurse=False))
        return is_frozen and not self.training and len(self.running_mean) == 1

    def fixed_coefficients(self) -> tuple[Tensor, Tensor]:
        return self.affine_of(self.running_mean[0], self.running_var[0])

    def fuses(self, x: Tensor) -> bool:
        """Whether to take the candidate that folds the layer, its ReLU and any factors into one multiply-add."""
        return InUse.fused_norm and self.folds() and x.ndim == 4

    def folds(self) -> bool:
        """Whether to take all groups at once. Uncompiled and alone, PyTorch's own kernel is faster."""
        return torch.compiler.is_compiling() or (self.training and self.ranks_spanned() > 1)

    def ranks_spanned(self) -> int:
        return 1 if self.per_rank else ranks.count()

    def group_by_group(self, x: Tensor, groups: Groups) -> Tensor:
        parts = x.split([group.rows for group in groups]) if len(groups) > 1 else [x]
        normalised = [self.one_group(part, group.statistics) for part, group in zip(parts, groups, strict=True)]
        return torch.cat(normalised) if len(groups) > 1 else normalised[0]

    def one_group(self, x: Tensor, statistics: int) -> Tensor:
        mean, var = self.running_mean[statistics], self.running_var[statistics]
        return F.batch_norm(x, mean, var, self.weight, self.bias, self.training, self.momentum, self.eps)

    def all_groups_at_once(self, x: Tensor, groups: Groups) -> Tensor:
        """One reduction, one collective and one pointwise pass, however many groups there are."""
        chunks = channels_last(x).reshape(len(group_of_each_chunk(groups)), -1, x.shape[1]).float()
        mean, var = self.statistics(x, groups, lambda: (chunks.mean(1), chunks.square().mean(1)))
        y = (chunks - mean[:, None]) * torch.rsqrt(var + self.eps)[:, None]
        if self.weight is not None and self.bias is not None:
            y = y * self.weight + self.bias
        return y.to(x.dtype).reshape(channels_last(x).shape).movedim(-1, 1)

    def coefficients(self, x: Tensor, groups: Groups, moments: Moments) -> tuple[Tensor, Tensor]:
        """Each chunk's scale and shift."""
        return self.affine_of(*self.statistics(x, groups, moments))

    def affine_of(self, mean: Tensor, var: Tensor) -> tuple[Tensor, Tensor]:
        scale = torch.rsqrt(var + self.eps)
        if self.weight is None or self.bias is None:
            return scale, -mean * scale
        return scale * self.weight, self.bias - mean * scale * self.weight

    def statistics(self, x: Tensor, groups: Groups, moments: Moments) -> tuple[Tensor, Tensor]:
        """Each chunk's mean and variance, which are those of its group. Only training asks for `moments`."""
        owners = group_of_each_chunk(groups)
        if not self.training:
            sets = [groups[owner].statistics for owner in owners]
            return self.running_mean[sets], self.running_var[sets]
        mean, square = moments()
        if self.ranks_spanned() > 1:
            mean, square = ranks.mean(torch.stack([mean, square]))
        if len(owners) > len(groups):
            pooling = [[(other == owner) / owners.count(owner) for other in owners] for owner in owners]
            mean, square = mix(pooling, mean), mix(pooling, square)
        var = (square - mean.square()).clamp_min(0)
        if self.momentum:
            chunk_values = x.numel() // (x.shape[1] * len(owners)) * self.ranks_spanned()
            kept, of_mean, of_var = running_update(groups, len(self.running_mean), self.momentum, chunk_values)
            kept_share = mean.new_tensor(kept)[:, None]
            self.running_mean.copy_(kept_share * self.running_mean + mix(of_mean, mean.detach()))
            self.running_var.copy_(kept_share * self.running_var + mix(of_var, var.detach()))
        return mean, var


def channels_last(maps: Tensor) -> Tensor:
    """A view to slice and pool through: autograd builds their gradients contiguously, so in this layout."""
    return maps.movedim(1, -1)


def spatial_mean(maps: Tensor, rows: slice = slice(None)) -> Tensor:
    return channels_last(maps)[rows].mean((1, 2), dtype=torch.float32)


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
