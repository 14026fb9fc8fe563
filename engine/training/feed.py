"""From held images to this rank's batches of views.

Order and augmentation are functions of a key and of the position in the epoch, with no state. So a batch is the same
on any number of ranks, resident or streamed, and after a resume.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from .. import ranks
from ..data import Images, hold
from ..data.scenario import Labelled
from ..kernels.augment import View, draw, render
from ..recipe import Data, Optimization
from ..runtime.hardware import Hardware

if TYPE_CHECKING:
    from ..methods.base import Phase


def epoch_order(
    samples: np.ndarray, key: Sequence[int], optimization: Optimization, balance_by: np.ndarray | None = None
) -> np.ndarray:
    """The samples of each step, over all ranks. With labels in `balance_by`, every class is drawn equally often."""
    generator = np.random.default_rng(key)
    shape = optimization.steps_per_epoch(len(samples)), optimization.batch_size
    if balance_by is None:
        return np.resize(generator.permutation(samples), shape)
    weights = 1 / np.bincount(balance_by)[balance_by]
    return generator.choice(samples, shape, p=weights / weights.sum())


@dataclass(frozen=True)
class Feed:
    images: Images
    samples: np.ndarray  # sorted; those that `images` holds
    labels: np.ndarray  # indexed by sample
    data: Data
    device: torch.device
    dtype: torch.dtype

    def epoch(
        self, phase: "Phase", remembered: np.ndarray, key: Sequence[int], first_step: int = 0
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """What the phase's loss takes at each step of one epoch."""
        balance_by = self.labels[phase.samples] if phase.class_balanced else None
        order = epoch_order(phase.samples, key, phase.optimization, balance_by)
        if phase.replays:
            replayed = np.random.default_rng([*key, 1]).choice(remembered, (phase.replays, *order.shape))
            order = np.stack([order, *replayed], 1)
        return self.batches(order, phase.views, key, first_step, phase.targets)

    def batches(
        self,
        order: np.ndarray,
        views: Sequence[View],
        key: Sequence[int],
        first_step: int = 0,
        targets: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Stacked views and labels for each step of `order`. The host's work is done at once, for all steps.

        `order` is (steps, batch) or (steps, batches, batch). Each rank gets its share of every batch.
        """
        if not np.isin(order, self.samples).all():
            raise ValueError("a method asked for images that are neither of the task nor remembered")
        shares = np.arange(order.size).reshape(*order.shape[:-1], ranks.count(), -1)[..., ranks.index(), :]
        positions = shares.reshape(len(order), -1)[first_step:]
        samples = order.ravel()[positions]
        rows = np.searchsorted(self.samples, samples)
        drawn = draw(views, self.images.sizes[rows.ravel()], positions.ravel(), key, self.data.image_size)
        parameters = self.upload(drawn.unflatten(0, rows.shape))
        labels = self.upload(torch.from_numpy(targets(samples) if targets else self.labels[samples]))
        size, mean, std = self.data.image_size, self.data.mean, self.data.std
        return (
            (render(pool, held, parameters[step], views, size=size, mean=mean, std=std, dtype=self.dtype), labels[step])
            for step, (pool, held) in enumerate(self.images.batches(rows))
        )

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor.pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else tensor


@contextmanager
def open_feed(source: Labelled, samples: np.ndarray, data: Data, hardware: Hardware) -> Iterator[Feed]:
    budget_bytes = None if data.budget_gb is None else int(data.budget_gb * 1e9)
    with hold(source.split, samples, hardware.device, budget_bytes) as images:
        yield Feed(images, samples, source.labels, data, hardware.device, hardware.dtype)
