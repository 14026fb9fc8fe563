"""Learning without Forgetting (Li and Hoiem, 2016), as PyCIL computes it."""

from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from ...models.heads import among
from ...recipe import Later, MethodOptions, Search
from ..losses import soft_cross_entropy
from ..phase import Losses
from .baseline import Pass
from .references import FineTuning


class AmongNewClasses(FineTuning):
    """Without exemplars, a cross-entropy that spanned the old classes would only push them down."""

    def classification(self, student: Pass, labels: Tensor) -> Tensor:
        new = self.seen & ~self.old
        return F.cross_entropy(among(student.outputs, torch.where(new.any(), new, self.seen)), labels)


class LwF(AmongNewClasses):
    """On the new images, the old classes' outputs stay close to those of the previous task's model."""

    class Options(MethodOptions):
        temperature: Annotated[PositiveFloat, Later] = 2.0
        """Of the distillation."""
        distillation: Annotated[NonNegativeFloat, Later, Search((1, 2, 3, 5, 10))] = 3.0
        """Weight of the distillation, which has no factor of T^2."""

    options: Options
    distills = True
    begins_as = "replay"
    takes_mixed_labels = True

    def retention(self, student: Pass, teacher: Pass, labels: Tensor) -> Losses:
        return {"logits": soft_cross_entropy(student.outputs, teacher.outputs, self.old, self.options.temperature)}

    def retention_weights(self, beta_kdl: float) -> dict[str, float]:
        return {"logits": self.options.distillation}
