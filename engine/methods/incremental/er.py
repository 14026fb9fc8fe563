"""Replay from a reservoir, as Mammoth computes it: ER, DER++ (Buzzega et al., 2020), ER-ACE (Caccia et al., 2022)."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from ...models.heads import FixedCosineHead, among
from ...ranks import whole_batch
from ...recipe import MethodOptions, Recipe, Search
from ..phase import Losses, Phase
from ..task import Plan, Task
from .buffered import Buffered
from .reservoir import NOWHERE, Reservoir, Steps


class ER(Buffered):
    """One pass and one cross-entropy over the task's batch and a replayed one.

    The reservoir is empty at the run's first step, whose replays therefore count for nothing.
    """

    remembers_in_first_task = True
    replays = 1
    revisits_classes = True

    def __init__(self, recipe: Recipe, plan: Plan) -> None:
        super().__init__(recipe, plan)
        self.reservoir = Reservoir(self.capacity)

    def remembered(self) -> np.ndarray:
        return np.array(self.reservoir.samples, np.int64)

    def phases(self, task: Task) -> Iterator[Phase]:
        self.begin(task)
        phase = replace(self.main_phase(task), samples=task.samples)
        generator = np.random.default_rng(np.random.randint(2**32))
        steps = self.reservoir.plan(task.shuffled(task.samples, phase.optimization), self.replays, generator)
        yield self.replaying(phase, steps, task)

    def replaying(self, phase: Phase, steps: Steps, task: Task) -> Phase:
        targets = np.stack([task.labels[steps.samples], steps.rows], -1)
        return replace(phase, order=steps.samples, targets=targets, loss=self.replay_loss)

    def by_batch(self, targets: Tensor) -> tuple[Tensor, ...]:
        """Each column of the targets as (1 + replays, batch)."""
        return targets.unflatten(0, (1 + self.replays, -1)).unbind(-1)

    def replay_loss(self, images: Tensor, targets: Tensor) -> Losses:
        (labels, rows), (new, replayed) = self.by_batch(targets), self.outputs(images).chunk(2)
        own, other = F.cross_entropy(new, labels[0]), F.cross_entropy(replayed, labels[1])
        return {"classification": own.lerp(other, is_held(rows) / 2)}


def is_held(rows: Tensor) -> Tensor:
    """1 if the step's replays come from the reservoir, and 0 if that is still empty."""
    return (rows[1, 0] != NOWHERE).float()


class DERpp(ER):
    """L = CE + alpha MSE(logits, those that the image entered the reservoir with) + beta CE, on three batches."""

    class Options(MethodOptions):
        alpha: Annotated[NonNegativeFloat, Search((0.1, 0.2, 0.3, 0.5))] = 0.1
        """Weight of the squared distance to the stored logits."""
        beta: Annotated[NonNegativeFloat, Search((0.5, 1.0))] = 0.5
        """Weight of the cross-entropy on replayed images."""

    options: Options
    logits: Tensor
    replays = 2

    def __init__(self, recipe: Recipe, plan: Plan) -> None:
        super().__init__(recipe, plan)
        self.register_buffer("logits", torch.zeros(self.reservoir.storage_rows, plan.classes), persistent=False)

    def retention_weights(self, beta_kdl: float) -> dict[str, float]:
        return {"logits": self.options.alpha, "replay": self.options.beta}

    def replay_loss(self, images: Tensor, targets: Tensor) -> Losses:
        (labels, rows), (new, dark, replayed) = self.by_batch(targets), self.outputs(images, passes=3).chunk(3)
        stored = self.logits[rows[1]]
        # The images that do not enter share a row. They all write zeros, so their order does not matter.
        self.logits.index_copy_(0, whole_batch(rows[0]), whole_batch(new.detach() * (rows[0] != NOWHERE)[:, None]))
        return {
            "classification": F.cross_entropy(new, labels[0]),
            "logits": is_held(rows) * F.mse_loss(dark, stored),
            "replay": is_held(rows) * F.cross_entropy(replayed, labels[2]),
        }


class ERACE(ER):
    """The task's images compete only among the classes in their batch and those yet to come. Replays meet all."""

    class Options(MethodOptions):
        from_first_task: bool = False
        """Mask and replay in the first task too, as the authors' code does. Mammoth's default does neither there."""

    options: Options
    revisits_classes = False

    def make_head(self, width: int, classes: int) -> nn.Module:
        return FixedCosineHead(width, classes, temperature=0.1)

    def replaying(self, phase: Phase, steps: Steps, task: Task) -> Phase:
        if task.index == 0 and not self.options.from_first_task:
            return replace(phase, order=steps.samples[:, :, 0])
        labels = task.labels[steps.samples]
        # Labels rise from task to task, so the largest so far is one of this task's.
        largest = np.maximum.accumulate(labels[:, :, 0].max(-1).ravel()).reshape(*labels.shape[:2], 1, 1)
        targets = np.stack(np.broadcast_arrays(labels, steps.rows, largest), -1)
        return replace(super().replaying(phase, steps, task), targets=targets)

    def replay_loss(self, images: Tensor, targets: Tensor) -> Losses:
        (labels, rows, largest), (new, replayed) = self.by_batch(targets), self.outputs(images, passes=2).chunk(2)
        classes = torch.arange(new.shape[1], device=new.device)
        competing = (whole_batch(labels[0])[:, None] == classes).any(0) | (classes >= largest[0, 0])
        return {
            "classification": F.cross_entropy(among(new, competing), labels[0]),
            "replay": is_held(rows) * F.cross_entropy(replayed, labels[1]),
        }
