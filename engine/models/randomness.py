"""Random layers whose draws depend on an image's position in the global batch, and not on the rank that holds it.

Before each step, the loop seeds PyTorch's generator alike on all ranks. A layer takes one number from it, and hashes
that with each element's position.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .. import ranks
from ..errors import UserError

BITS = 2**32 - 1
QUANTILES = 4096
# How many leading axes get draws of their own; None is all. timm and torchvision are not imported for this.
DROPPING_LAYERS = {
    "torch.nn.modules.dropout.Dropout": None,
    "torch.nn.modules.dropout.Dropout1d": 2,
    "torch.nn.modules.dropout.Dropout2d": 2,
    "torch.nn.modules.dropout.Dropout3d": 2,
    "timm.layers.drop.DropPath": 1,
    "torchvision.ops.stochastic_depth.StochasticDepth": 1,
}


class _Share:
    rows = 1  # of one view of one batch, on this rank


@contextmanager
def rank_share(rows: int) -> Iterator[None]:
    before, _Share.rows = _Share.rows, rows
    try:
        yield
    finally:
        _Share.rows = before


def scrambled(x: Tensor) -> Tensor:
    """A 32-bit hash, with factors small enough that int64 never overflows."""
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & BITS
    x = ((x ^ (x >> 15)) * 0x735A2D97) & BITS
    return x ^ (x >> 15)


def global_rows(x: Tensor) -> Tensor:
    """Where each row would stand if one rank held the whole batch. Rows are stacked views, each shared among ranks."""
    rows = torch.arange(len(x), device=x.device)
    if ranks.count() == 1:
        return rows
    share = _Share.rows if len(x) % _Share.rows == 0 else len(x)
    return (rows // share * ranks.count() + ranks.index_on(x)) * share + rows % share


def uniform_like(x: Tensor, axes: int | None = None) -> Tensor:
    """Numbers from [0, 1) for a tensor whose rows are images: one for each entry of its first `axes` axes, or of all.

    The result is fp32, broadcasts against `x`, and is the same for an image on any number of ranks.
    """
    shape = x.shape[:axes]
    row_key, column_key = torch.randint(BITS, (2,), device=x.device)
    rows = scrambled(global_rows(x) ^ row_key)
    columns = scrambled(torch.arange(math.prod(shape[1:]), device=x.device) ^ column_key)
    drawn = (scrambled((rows[:, None] + columns) & BITS) >> 8).float() / 2**24
    return drawn.view(*shape, *[1] * (x.ndim - len(shape)))


class Dropout(nn.Dropout):
    """Stands in for dropout of elements, of channels, or of whole residual branches."""

    def __init__(self, p: float, axes: int | None = None) -> None:
        super().__init__(p)
        self.axes = axes

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or not self.p:
            return x
        return torch.where(uniform_like(x, self.axes) >= self.p, x / ((1 - self.p) or 1), 0)


def adopt_dropouts(model: nn.Module) -> None:
    for name, layer in [*model.named_modules(remove_duplicate=False)]:
        kind = f"{type(layer).__module__}.{type(layer).__name__}"
        as_usual = getattr(layer, "scale_by_keep", True) and getattr(layer, "mode", "row") == "row"
        if kind in DROPPING_LAYERS and as_usual:
            p = vars(layer).get("p", vars(layer).get("drop_prob"))
            if p:
                model.set_submodule(name, Dropout(p, DROPPING_LAYERS[kind]).train(layer.training))


class Mixed(NamedTuple):
    images: Tensor
    partners: Tensor  # for each row, the row that was mixed into it
    share: Tensor  # a scalar: how much of each image is its own


class Mixup(nn.Module):
    """mixup (Zhang et al., 2018), with one share from Beta(alpha, alpha) for the batch.

    Neighbouring rows are partners. The batch is shuffled, so they are random ones, and no rank needs another's images.

    Example:
        mixed, partners, share = self.mixup(images)
        outputs = self.head(self.backbone(mixed).features)
        loss = share * F.cross_entropy(outputs, labels) + (1 - share) * F.cross_entropy(outputs, labels[partners])
    """

    quantiles: Tensor

    def __init__(self, alpha: float) -> None:
        from scipy.special import betaincinv  # slow to import

        super().__init__()
        quantiles = betaincinv(alpha, alpha, (np.arange(QUANTILES) + 0.5) / QUANTILES)
        self.register_buffer("quantiles", torch.from_numpy(quantiles).float(), persistent=False)

    def forward(self, images: Tensor) -> Mixed:
        if len(images) % 2:
            raise UserError("mixup pairs neighbouring images: choose a batch size that gives each rank an even share")
        partners = torch.arange(len(images), device=images.device) ^ 1
        share = self.quantiles.gather(0, torch.randint(QUANTILES, (1,), device=images.device))[0]
        return Mixed(torch.lerp(images[partners], images, share.to(images.dtype)), partners, share)
