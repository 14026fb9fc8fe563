"""iCaRL (Rebuffi et al., 2017)."""

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from ...models.heads import LinearHead
from ...recipe import MethodOptions, Recipe
from ..base import Scorer
from ..phase import Losses
from ..task import Plan, Task
from .baseline import Baseline, Pass


class ICaRL(Baseline):
    """One sigmoid per output. Old classes learn the teacher's sigmoids, and all other outputs the one-hot labels."""

    class Options(MethodOptions):
        outputs: PositiveInt = 100
        """The loss is a mean over this many sigmoids, or over the classes seen once there are more. Those that have no
        class yet learn 0. The published rate of 2 goes with 100."""

    options: Options
    distills = True

    def __init__(self, recipe: Recipe, plan: Plan) -> None:
        super().__init__(recipe, plan)
        self.require_exemplars("iCaRL classifies by its exemplars")
        self.register_buffer("class_means", self.class_means)  # saved with the model, which predicts by them

    def make_head(self, width: int, classes: int) -> nn.Module:
        return LinearHead(width, max(self.options.outputs, classes))

    def learning_rows(self, task: Task) -> range:
        return range(max(self.options.outputs, task.classes.stop))

    def classification(self, student: Pass, labels: Tensor) -> Tensor:
        outputs = torch.arange(student.outputs.shape[1], device=labels.device)
        new = (self.old.sum() <= outputs) & (outputs < self.sigmoids())
        return self.sigmoid_loss(student.outputs, (labels[:, None] == outputs).float(), new)

    def retention(self, student: Pass, teacher: Pass, labels: Tensor) -> Losses:
        old = torch.arange(student.outputs.shape[1], device=labels.device) < self.old.sum()
        return {"logits": self.sigmoid_loss(student.outputs, teacher.outputs.sigmoid(), old)}

    def sigmoids(self) -> Tensor:
        return self.seen.sum().clamp_min(self.options.outputs)

    def sigmoid_loss(self, logits: Tensor, targets: Tensor, outputs: Tensor) -> Tensor:
        """The part that the masked `outputs` have in the mean over all sigmoids."""
        per_output = F.binary_cross_entropy_with_logits(logits, targets, reduction="none").mean(0)
        return (per_output * outputs).sum() / self.sigmoids()

    def classifiers(self) -> dict[str, Scorer]:
        return {"nme": self.nearest_mean, "classifier": self.head}
