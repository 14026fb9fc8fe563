"""SimpleCIL (Zhou et al., IJCV 2024): predict the class whose mean feature has the largest cosine."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ...models.heads import cosines
from ...recipe import Recipe
from ..base import Scorer
from ..phase import Phase
from ..task import Plan, Task
from .base import Pretrained, mean_of


class SimpleCIL(Pretrained):
    prototypes: Tensor
    revisits_classes = True

    def __init__(self, recipe: Recipe, plan: Plan) -> None:
        super().__init__(recipe, plan)
        self.register_buffer("prototypes", torch.zeros(plan.classes, self.width))
        self.counts: Counter[int] = Counter()  # of each class's images so far

    @classmethod
    def trains(cls, options: Any, task: int) -> bool:
        return False

    def phases(self, task: Task) -> Iterator[Phase]:
        for label, features in zip(task.classes, self.features_by_class(task), strict=True):
            self.counts[label] += len(features)
            self.prototypes[label].lerp_(mean_of(features), len(features) / max(1, self.counts[label]))
        yield from ()

    def nearest_prototype(self, features: Tensor) -> Tensor:
        return cosines(features, self.prototypes)

    def classifiers(self) -> dict[str, Scorer]:
        return {"classifier": self.nearest_prototype}
