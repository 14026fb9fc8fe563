"""iCaRL (Rebuffi et al., 2017)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...errors import UserError
from ...recipe import Recipe
from ..base import Losses, Plan, Scorer
from .baseline import Baseline, Pass


class ICaRL(Baseline):
    """One sigmoid per class. New classes learn the labels, old ones the teacher's sigmoids."""

    distills = True

    def __init__(self, recipe: Recipe, plan: Plan) -> None:
        super().__init__(recipe, plan)
        if not self.exemplars.enabled:
            raise UserError("iCaRL classifies by its exemplars: set memory.per_class or memory.total above 0")

    def classification(self, student: Pass, labels: Tensor) -> Tensor:
        one_hot = labels[:, None] == torch.arange(len(self.seen), device=labels.device)
        return self.sigmoid_loss(student.outputs, one_hot.float(), self.seen & ~self.old)

    def retention(self, student: Pass, teacher: Pass, labels: Tensor) -> Losses:
        return {"logits": self.sigmoid_loss(student.outputs, teacher.outputs.sigmoid(), self.old)}

    def sigmoid_loss(self, logits: Tensor, targets: Tensor, classes: Tensor) -> Tensor:
        """The part that `classes` have in the mean over all seen classes."""
        per_class = F.binary_cross_entropy_with_logits(logits, targets, reduction="none").mean(0)
        return (per_class * classes).sum() / self.seen.sum()

    def classifiers(self) -> dict[str, Scorer]:
        return {"nme": self.nearest_mean, "classifier": self.head}
