"""What UCIR and PODNet share: new classes start at their features, and old classes' weights are frozen."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ...models.heads import CosineHead, ProxyHead, learning_only
from ..phase import Phase
from ..task import Task
from .baseline import Baseline


class Imprinting(Baseline):
    head: CosineHead | ProxyHead
    distills = True

    def prototype(self, unit_features: Tensor) -> Tensor:
        """A class's initial weights, at the scale of its unit features."""
        raise NotImplementedError

    def betas(self, task: Task) -> tuple[float, float]:
        return 1, math.sqrt(task.classes.stop / len(task.classes))

    def phases(self, task: Task) -> Iterator[Phase]:
        self.begin(task)
        if task.index > 0:
            self.imprint(task)
        with learning_only(self.head, task.classes):
            yield self.main_phase(task)
        self.exemplars.update(task)

    @torch.no_grad()
    def imprint(self, task: Task) -> None:
        weight = self.head.weight.values
        old_norm = weight[: task.classes.start].norm(dim=-1).mean()
        unit = F.normalize(task.features(task.samples, self.recipe.test_view), dim=1).cpu()
        for label in task.classes:
            weight[label] = self.prototype(unit[task.labels[task.samples] == label]).to(weight) * old_norm
