"""What a method may know of the run, and of the task in hand."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from torch import Tensor

from ..kernels.augment import View
from ..recipe import Optimization


@dataclass(frozen=True)
class Plan:
    """The size of the whole scenario, for what is allocated at the start. `scenario.tasks` does not shorten it."""

    classes: int
    tasks: int
    samples: int = 0
    """Every sample is a number below this, so a buffer of this length has a row for each."""


class Reader(Protocol):
    """The engine's side of a task."""

    def features(self, samples: np.ndarray, view: View) -> Tensor: ...
    def batches(self, samples: np.ndarray, view: View, batch_size: int) -> Iterator[tuple[Tensor, Tensor]]: ...
    def shuffled(self, samples: np.ndarray, optimization: Optimization) -> np.ndarray: ...


@dataclass(frozen=True)
class Task:
    """A sample is the number of a training image. Only the task's own and the remembered ones can be read."""

    index: int
    """Counted from 0."""
    classes: range
    """The task's labels. Labels count classes in the order they arrive."""
    samples: np.ndarray
    """The task's own training images."""
    labels: np.ndarray
    """Indexed by sample."""
    reader: Reader

    @property
    def revisits(self) -> bool:
        """Whether it brings further images of known classes, as with `scenario.kind` domains or data."""
        return self.index > 0 and self.classes.start == 0

    @property
    def old_classes(self) -> int:
        """How many earlier tasks have taught."""
        return self.classes.stop if self.revisits else self.classes.start

    @property
    def old_share(self) -> float:
        """The earlier tasks' share of the classes so far or, if it revisits those, of the tasks."""
        return self.index / (self.index + 1) if self.revisits else self.classes.start / self.classes.stop

    def samples_of(self, label: int) -> np.ndarray:
        """The task's own samples of one class."""
        return self.samples[self.labels[self.samples] == label]

    def features(self, samples: np.ndarray, view: View) -> Tensor:
        """The method's `evaluated_features` as (samples, width), in fp32 and evaluation mode, with no gradient."""
        return self.reader.features(samples, view)

    def batches(self, samples: np.ndarray, view: View, batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Each sample once, in the order given, as fp32 images (batch, 3, size, size) and labels (batch,).

        The last batch may be short. Every rank gets whole batches, so a gradient taken on one needs no all-reduce.
        """
        return self.reader.batches(samples, view, batch_size)

    def shuffled(self, samples: np.ndarray, optimization: Optimization) -> np.ndarray:
        """The order in which the task's first phase would pass over these samples: (epochs, steps, batch size)."""
        return self.reader.shuffled(samples, optimization)
