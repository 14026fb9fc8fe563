"""FeTrIL (Petit et al., 2023), with the linear head that PyCIL trains by cross-entropy."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.augment import View
from ...models.heads import among, cosines, learning_only
from ...recipe import Recipe
from ..phase import Losses, Phase
from ..task import Plan, Task
from .references import FineTuning

SMALLEST_SIDE = 8


class FeTrIL(FineTuning):
    """The backbone is frozen after the first task. An old class borrows the features of the most similar new one,
    translated to its own mean."""

    means: Tensor
    translations: Tensor  # of each class
    task_features: Tensor
    begins_as = "replay"
    refuses_framework = "trains its backbone only in the first task"

    def __init__(self, recipe: Recipe, plan: Plan) -> None:
        super().__init__(recipe, plan)
        width = self.backbone.feature_width
        for name, rows in {"means": plan.classes, "translations": plan.classes, "task_features": 0}.items():
            self.register_buffer(name, torch.zeros(rows, width), persistent=False)

    def phases(self, task: Task) -> Iterator[Phase]:
        if task.index == 0:
            yield from super().phases(task)
        self.task_features = task.features(task.samples, self.recipe.test_view)
        rows_of = {label: np.flatnonzero(task.labels[task.samples] == label) for label in task.classes}
        for label, rows in rows_of.items():
            self.means[label] = self.task_features[rows].mean(0)
        if task.index > 0:
            self.begin(task)
            lenders = self.lenders(task.classes)
            self.translations[: len(lenders)] = self.means[: len(lenders)] - self.means[lenders]
            with learning_only(self.head, self.learning_rows(task)):
                yield self.head_phase(task, [rows_of[lender] for lender in lenders])
        self.task_features = self.task_features[:0].clone()

    def lenders(self, new: range) -> list[int]:
        """For each class so far, the new class whose features stand for it."""
        nearest = cosines(self.means[: new.start], self.means[new.start : new.stop]).argmax(1)
        return [*(new.start + nearest).tolist(), *new]

    def head_phase(self, task: Task, rows_by_label: list[np.ndarray]) -> Phase:
        """An epoch passes over pairs of a label and a row of `task_features`. The images go unused, so are tiny."""
        phase = self.main_phase(task)
        pairs = np.concatenate([np.stack([np.full_like(r, label), r], 1) for label, r in enumerate(rows_by_label)])
        targets = pairs[task.shuffled(np.arange(len(pairs)), phase.optimization)]
        return replace(
            phase,
            name="head",
            order=task.samples[targets[..., 1]],
            targets=targets,
            views=[View()],
            sizes=[SMALLEST_SIDE],
            loss=self.head_loss,
            parameters=[*self.head.parameters()],
            training=[],
        )

    def head_loss(self, images: Tensor, targets: Tensor) -> Losses:
        labels, rows = targets.unbind(1)
        outputs = self.head(self.task_features[rows] + self.translations[labels])
        return {"classification": F.cross_entropy(among(outputs, self.seen), labels)}
