"""SS-IL (Ahn et al., 2021): a softmax for the old classes and one for the new. docs/extending.md walks through this."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat
from torch import Tensor

from onward.methods import Baseline, Losses, Pass, Phase, Plan, Task
from onward.models.heads import among
from onward.recipe import Later, MethodOptions, Recipe


class SSIL(Baseline):
    class Options(MethodOptions):
        temperature: Annotated[PositiveFloat, Later] = 2.0
        """Of the distillation."""

    options: Options
    distills = True
    classes_of: Tensor  # for each task, a mask over the classes

    def __init__(self, recipe: Recipe, plan: Plan) -> None:
        super().__init__(recipe, plan)
        self.require_exemplars("SS-IL replays the old classes")
        self.register_buffer("classes_of", torch.zeros(plan.tasks, plan.classes, dtype=torch.bool), persistent=False)

    def phases(self, task: Task) -> Iterator[Phase]:
        self.begin(task)
        yield replace(self.main_phase(task), samples=task.samples, replays=int(task.index > 0))
        self.classes_of[task.index, task.classes.start : task.classes.stop] = True
        self.exemplars.update(task)

    def classification(self, student: Pass, labels: Tensor) -> Tensor:
        rivals = self.seen & (self.old == self.old[labels, None])  # old against old, and new against new
        return F.cross_entropy(among(student.outputs, rivals), labels)

    def retention(self, student: Pass, teacher: Pass, labels: Tensor) -> Losses:
        ours, theirs = (
            among(one.outputs[:, None] / self.options.temperature, self.classes_of).log_softmax(2)
            for one in (student, teacher)
        )
        # A task that is still to come has no classes, so both sides are alike there and it adds nothing.
        return {"taskwise": F.kl_div(ours, theirs, reduction="batchmean", log_target=True)}
