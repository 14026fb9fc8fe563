"""EASE (Zhou et al., CVPR 2024): each task trains adapters of its own, which span a subspace of the features.

An old class has no images left for a newer subspace, so its prototype there is composed from those of newer classes.
"""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from ...models.heads import cosines
from ...models.vit import new_adapters
from ...recipe import Later, Recipe
from ..base import Scorer
from ..phase import Phase
from ..task import Plan, Task
from .adapting import AdapterOptions, Adapting
from .base import mean_of


class EASE(Adapting):
    class Options(AdapterOptions):
        alpha: Annotated[NonNegativeFloat, Later] = 0.1
        """Weight of a class's mean cosine in the other tasks' subspaces."""

    options: Options
    prototypes: Tensor  # (classes, subspaces, width)
    task_of: Tensor  # by class

    def __init__(self, recipe: Recipe, plan: Plan) -> None:
        super().__init__(recipe, plan)
        self.add_adapters(self.options.adapter_width)  # every task trains in these, so one compiled graph serves all
        self.subspaces: Any = nn.ModuleList()
        self.register_buffer("prototypes", torch.zeros(plan.classes, plan.tasks, self.width))
        self.register_buffer("task_of", torch.full((plan.classes,), -1))

    def grow(self, task: int, classes: range) -> None:
        self.subspaces.append(new_adapters(self.backbone, self.options.adapter_width).requires_grad_(False))

    def passes(self) -> Sequence[nn.ModuleList | None]:
        return [*self.subspaces]

    def phases(self, task: Task) -> Iterator[Phase]:
        self.adapters.load_state_dict(self.subspaces[-1].state_dict())
        yield from self.adapt(task)
        self.subspaces[-1].load_state_dict(self.adapters.state_dict())
        for label, features in zip(task.classes, self.features_by_class(task), strict=True):
            self.prototypes[label, : task.index + 1] = mean_of(features).view(-1, self.width)
            self.task_of[label] = task.index
        self.complete_prototypes(task.index)

    def complete_prototypes(self, last: int) -> None:
        p = self.prototypes
        for own in range(last):
            for later in range(own + 1, last + 1):
                old, measured = self.task_of == own, self.task_of >= later
                p[old, later] = cosines(p[old, own], p[measured, own]).softmax(1) @ p[measured, later]

    def subspace_ensemble(self, features: Tensor) -> Tensor:
        count = len(self.subspaces)
        is_own = self.task_of[:, None] == torch.arange(count, device=features.device)
        shares = torch.where(is_own, 1.0, self.options.alpha / max(count - 1, 1))
        weights = shares[..., None] * F.normalize(self.prototypes[:, :count], dim=2)
        return F.linear(F.normalize(features.unflatten(1, (count, -1)), dim=2).flatten(1), weights.flatten(1))

    def classifiers(self) -> dict[str, Scorer]:
        return {"classifier": self.subspace_ensemble}
