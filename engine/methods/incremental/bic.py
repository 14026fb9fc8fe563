"""Bias correction (Wu et al., 2019), after PyCIL, but with one softmax and a still backbone in the second phase."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from ...models.heads import among, learning_only
from ...recipe import Later, Recipe
from ..phase import Losses, Phase
from ..task import Plan, Task
from .il import ILBaseline


class CorrectedHead(nn.Module):
    """a o + b, with the pair (a, b) of each class's task."""

    a: Tensor
    b: Tensor

    def __init__(self, linear: nn.Module, classes: int) -> None:
        super().__init__()
        self.linear = linear
        self.register_buffer("a", torch.ones(classes))
        self.register_buffer("b", torch.zeros(classes))

    def forward(self, features: Tensor) -> Tensor:
        return self.a * self.linear(features) + self.b


class BiC(ILBaseline):
    """A balanced set is held out of training, and then fits two numbers that correct the new classes' logits."""

    class Options(ILBaseline.Options):
        held_out: Annotated[float, Field(gt=0, lt=1), Later] = 0.1
        """The share of an old class's exemplars that is held out, but at least one. New classes give as many images."""

    options: Options
    head: CorrectedHead
    revisits_classes = False

    def __init__(self, recipe: Recipe, plan: Plan) -> None:
        super().__init__(recipe, plan)
        self.require_exemplars("BiC fits its correction on exemplars")
        self.head = CorrectedHead(self.head, plan.classes)
        self.add_teacher()
        self.newest = nn.Parameter(torch.tensor([1.0, 0.0]))  # (a, b), until the head takes them over

    def phases(self, task: Task) -> Iterator[Phase]:
        self.begin(task)
        phase = self.main_phase(task)
        held_out = self.hold_out(phase.samples, task) if task.index > 0 else np.empty(0, np.int64)
        with learning_only(self.head, self.learning_rows(task)):
            yield replace(phase, samples=phase.samples[~np.isin(phase.samples, held_out)])
        if task.index > 0:
            self.newest.detach().copy_(torch.tensor([1.0, 0.0]))

            yield replace(
                phase,
                name="correction",
                samples=held_out,
                loss=self.correction_loss,
                parameters=[self.newest],
                training=[],
                loss_weights={},
            )
            new = slice(task.classes.start, task.classes.stop)
            self.head.a[new], self.head.b[new] = self.newest.detach()
        self.exemplars.update(task)

    def hold_out(self, samples: np.ndarray, task: Task) -> np.ndarray:
        """Equally many random images of every class."""
        of_class = [samples[task.labels[samples] == label] for label in range(task.classes.stop)]
        count = max(1, int(self.options.held_out * min(map(len, of_class)) + 1e-9))
        return np.concatenate([np.random.permutation(one)[:count] for one in of_class])

    def correction_loss(self, images: Tensor, labels: Tensor) -> Losses:
        o, (a, b) = self.head(self.backbone(images).features), self.newest.unbind()
        return {"classification": F.cross_entropy(among(torch.where(self.old, o, a * o + b), self.seen), labels)}
