"""Reservoir sampling (Vitter, 1985). Its draws do not depend on the model, so a task's are made before the task."""

from typing import NamedTuple

import numpy as np
from torch import nn

NOWHERE = 0  # the row of an image that does not enter, and of a replay while nothing is held


def distinct_draws(generator: np.random.Generator, population: int, count: int) -> np.ndarray:
    """Numbers below `population`. If there are too few for `count`, they repeat evenly."""
    return np.resize(generator.choice(population, min(count, population), replace=False), count)


class Steps(NamedTuple):
    """Both are (epochs, steps, 1 + replays, batch size), with the task's batch first."""

    samples: np.ndarray
    rows: np.ndarray
    """Where the task's images store what they keep, and where the replayed ones find it."""


class Reservoir(nn.Module):
    """Every image that has been offered is equally likely to be held, counting each epoch's offer of it.

    A slot has two rows of storage, which take turns, so that no step writes to a row that it reads.
    """

    only_for_training = True

    def __init__(self, slots: int) -> None:
        super().__init__()
        self.slots, self.offered = slots, 0
        self.samples: list[int] = []
        self.rows: list[int] = []

    @property
    def storage_rows(self) -> int:
        return 1 + 2 * self.slots

    def plan(self, batches: np.ndarray, replays: int, generator: np.random.Generator) -> Steps:
        """For each of the batches (epochs, steps, batch size), draw the replays and then offer its images.

        While nothing is held, the batch itself stands in for its replays.
        """
        samples = np.stack([batches] * (1 + replays), 2)
        rows = np.full_like(samples, NOWHERE)
        for step in np.ndindex(batches.shape[:2]):
            for replay in range(1, 1 + replays) if self.samples else ():
                slots = distinct_draws(generator, len(self.samples), batches.shape[2]).tolist()
                samples[step][replay] = [self.samples[slot] for slot in slots]
                rows[step][replay] = [self.rows[slot] for slot in slots]
            rows[step][0] = self.offer(batches[step], generator)
        return Steps(samples, rows)

    def offer(self, batch: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        """The row of each image that is held afterwards."""
        filled, positions = len(self.samples), np.arange(len(batch))
        drawn = generator.integers(self.offered + positions + 1)
        slots = np.where(filled + positions < self.slots, filled + positions, drawn)
        self.offered += len(batch)
        last_to_enter = {slot: position for position, slot in enumerate(slots.tolist()) if slot < self.slots}
        rows = np.full(len(batch), NOWHERE)
        for slot, position in last_to_enter.items():
            first_row = 1 + 2 * slot
            row = first_row + (self.rows[slot : slot + 1] == [first_row])
            self.samples[slot : slot + 1], self.rows[slot : slot + 1] = [int(batch[position])], [row]
            rows[position] = row
        return rows
