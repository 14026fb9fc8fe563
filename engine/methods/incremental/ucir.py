"""UCIR (Hou et al., 2019)."""

from typing import Annotated

import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from ... import ranks
from ...models.heads import CosineHead, among
from ...recipe import HALVES, Later, MethodOptions, Search
from ..losses import mean_cosine
from ..phase import Losses
from .baseline import Pass
from .imprinting import Imprinting


class UCIR(Imprinting):
    class Options(MethodOptions):
        flat: Annotated[NonNegativeFloat, Later, Search(HALVES)] = 7.5
        """Weight of the distillation of features."""
        ranking: Annotated[NonNegativeFloat, Later, Search(HALVES[:5])] = 2.0
        """Weight of the margin ranking loss."""
        margin: Annotated[NonNegativeFloat, Later, Search((0.1, 0.3, 0.5, 0.7))] = 0.7
        """By how much an exemplar's own cosine should lead those of new classes."""
        negatives: Annotated[PositiveInt, Later] = 2
        """How many of the nearest new classes the ranking loss counts."""

    options: Options

    def make_head(self, width: int, classes: int) -> nn.Module:
        return CosineHead(width, classes)

    def prototype(self, unit_features: Tensor) -> Tensor:
        return F.normalize(unit_features.mean(0), dim=0)

    def classification(self, student: Pass, labels: Tensor) -> Tensor:
        return F.cross_entropy(among(self.head.scale * student.outputs, self.seen), labels)

    def retention(self, student: Pass, teacher: Pass, labels: Tensor) -> Losses:
        flat = 1 - mean_cosine(student.encoding.features, teacher.encoding.features)
        return {"flat": flat, "ranking": self.ranking(student.outputs, labels)}

    def retention_weights(self, beta_kdl: float) -> dict[str, float]:
        return {"flat": beta_kdl * self.options.flat, "ranking": self.options.ranking}

    def ranking(self, cos: Tensor, labels: Tensor) -> Tensor:
        """The mean over the batch's exemplars, or 0 if it has none."""
        cos_y = cos.gather(1, labels[:, None])
        cos_k = among(cos, self.seen & ~self.old).topk(min(self.options.negatives, cos.shape[1])).values
        is_exemplar = self.old[labels].float()
        violations = (self.options.margin - cos_y + cos_k).relu().sum(1) * is_exemplar
        return violations.mean() / ranks.mean(is_exemplar.mean()).clamp_min(1e-9)
