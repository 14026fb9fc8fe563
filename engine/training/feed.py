"""From held images to this rank's batches of views.

Order and augmentation are functions of a key and of the position in the epoch, with no state. So a batch is the same
on any number of ranks, resident or streamed, and after a resume.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import ranks
from ..data import Images, hold
from ..data.scenario import Labelled
from ..errors import UserError
from ..kernels.augment import View, draw, mixed_labels, render
from ..methods.phase import Phase
from ..recipe import Data, Optimization
from ..runtime.hardware import Hardware
from .policy_check import require_right_policies

Views = Any  # a stack of views or, if they differ in size, a tuple of stacks
Batch = tuple[Views, Tensor]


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

    def epoch(self, phase: Phase, remembered: np.ndarray, key: Sequence[int], first_step: int = 0) -> Iterator[Batch]:
        """What the phase's loss takes at each step of one epoch. The key ends with the epoch's number."""
        if phase.order is None:
            balance_by = self.labels[phase.samples] if phase.class_balanced else None
            order = epoch_order(phase.samples, key, phase.optimization, balance_by)
        else:
            order = phase.order[key[-1]]
        targets = phase.targets[key[-1]] if isinstance(phase.targets, np.ndarray) else phase.targets
        if phase.replays:
            replayed = np.random.default_rng([*key, 1]).choice(remembered, (phase.replays, *order.shape))
            order = np.stack([order, *replayed], 1)
        parts = phase.optimization.micro_batches
        return self.batches(order, phase.views, key, first_step, targets, phase.sizes, parts, phase.soft_labels)

    def batches(
        self,
        order: np.ndarray,
        views: Sequence[View],
        key: Sequence[int],
        first_step: int = 0,
        targets: Callable[[np.ndarray], np.ndarray] | np.ndarray | None = None,
        sizes: Sequence[int] = (),
        micro_batches: int = 1,
        soft_labels: int = 0,
    ) -> Iterator[Batch]:
        """Stacked views and targets for each step of `order`. The host's work is done at once, for all steps.

        `order` is (steps, batch) or (steps, batches, batch). Each rank gets its share of every micro-batch. Images
        are mixed only if their labels can be, among `soft_labels` classes.
        """
        views = views if soft_labels else [view.unmixed() for view in views]
        if self.device.type == "cuda" and any(view.whole_image_steps for view in views):
            require_right_policies(self.device)
        if not np.isin(order, self.samples).all():
            raise UserError("a method asked for images that are neither of the task nor remembered")
        parts = np.arange(order.size).reshape(len(order), -1, micro_batches, order.shape[-1] // micro_batches)
        shares = np.split(parts.swapaxes(1, 2), ranks.count(), -1)[ranks.index()]
        positions = shares.reshape(len(order), -1)[first_step:]
        samples = order.ravel()[positions]
        rows = np.searchsorted(self.samples, samples)
        if isinstance(targets, np.ndarray):
            given = targets.reshape(order.size, *targets.shape[order.ndim :])[positions]
        else:
            given = targets(samples) if targets else self.labels[samples]
        uploaded, renderers = self.upload(torch.from_numpy(given)), self.renderers(views, sizes, rows, positions, key)

        def each_step() -> Iterator[Batch]:
            for step, (pool, held) in enumerate(self.images.batches(rows)):
                stacks = tuple(renderer(pool, held, parameters[step]) for renderer, parameters in renderers)
                labels = uploaded[step]
                if views[0].mixes:
                    labels = mixed_labels(labels, renderers[0][1][step, :, 0], stacks[0].shape[-1], soft_labels)
                yield stacks if len(stacks) > 1 else stacks[0], labels

        return each_step()

    def renderers(
        self, views: Sequence[View], sizes: Sequence[int], rows: np.ndarray, positions: np.ndarray, key: Sequence[int]
    ) -> list[tuple[Callable[..., Tensor], Tensor]]:
        """For each run of views of one size, what renders them and its parameters for each step."""
        renderers: list[tuple[Callable[..., Tensor], Tensor]] = []
        sized = zip(sizes or [self.data.image_size] * len(views), views, strict=True)
        for size, run in groupby(sized, key=lambda pair: pair[0]):
            alike, own_key = [view for _, view in run], [*key, *[0] * len(renderers)]
            drawn = draw(alike, self.images.sizes[rows.ravel()], positions.ravel(), own_key, size)
            renderer = partial(render, views=alike, size=size, mean=self.data.mean, std=self.data.std, dtype=self.dtype)
            renderers.append((renderer, self.upload(drawn.unflatten(0, rows.shape))))
        return renderers

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor.pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else tensor


def made_ahead(batches: Iterator[Batch], device: torch.device) -> Iterator[Batch]:
    """Each batch is rendered on a side stream, beside the step on the batch before it."""
    main, side = torch.cuda.current_stream(device), rendering_stream(device)
    side.wait_stream(main)
    while True:
        with torch.cuda.stream(side):
            batch = next(batches, None)
        main.wait_stream(side)
        side.wait_stream(main)  # from here on it may reuse the memory of the batch before
        if batch is None:
            return
        yield batch


@cache
def rendering_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def open_feed(source: Labelled, samples: np.ndarray, data: Data, hardware: Hardware) -> Iterator[Feed]:
    budget_bytes = None if data.budget_gb is None else int(data.budget_gb * 1e9)
    with hold(source.split, samples, hardware.device, budget_bytes) as images:
        yield Feed(images, samples, source.labels, data, hardware.device, hardware.dtype)
