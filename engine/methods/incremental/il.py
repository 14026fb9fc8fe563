"""IL-Baseline and its balanced-softmax variant BSCE (Jodelet et al., 2021)."""

from typing import Annotated

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from ...recipe import Later, MethodOptions, Recipe
from ..losses import soft_cross_entropy
from ..phase import Losses
from ..task import Plan, Task
from .baseline import Baseline, Pass


class ILBaseline(Baseline):
    class Options(MethodOptions):
        temperature: Annotated[PositiveFloat, Later] = 2.0
        """Of the distillation."""
        distillation: Annotated[NonNegativeFloat, Later] = 1.0
        """Weight of the distillation; 4 gives the factor T^2 that some implementations have."""

    options: Options
    distills = True
    begins_as = "replay"
    revisits_classes = True
    takes_mixed_labels = True

    def retention(self, student: Pass, teacher: Pass, labels: Tensor) -> Losses:
        return {"logits": soft_cross_entropy(student.outputs, teacher.outputs, self.old, self.options.temperature)}

    def retention_weights(self, beta_kdl: float) -> dict[str, float]:
        return {"logits": beta_kdl * self.options.distillation}

    def betas(self, task: Task) -> tuple[float, float]:
        return 1 - task.old_share, task.old_share


class BSCE(ILBaseline):
    log_counts: Tensor

    def __init__(self, recipe: Recipe, plan: Plan) -> None:
        super().__init__(recipe, plan)
        self.register_buffer("log_counts", torch.zeros(plan.classes), persistent=False)

    def begin(self, task: Task) -> None:
        super().begin(task)
        counts = np.bincount(task.labels[self.main_phase(task).samples], minlength=len(self.log_counts))
        self.log_counts.copy_(torch.from_numpy(counts).log())

    def classification(self, student: Pass, labels: Tensor) -> Tensor:
        # log 0 masks the classes that are not in the training set.
        return F.cross_entropy(student.outputs + self.log_counts, labels)
