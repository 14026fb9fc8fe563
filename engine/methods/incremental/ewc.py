"""Elastic weight consolidation (Kirkpatrick et al., 2017), as PyCIL computes it: one running Fisher, of batches."""

from collections.abc import Iterator
from typing import Annotated

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from ...models.heads import among
from ...recipe import Later, MethodOptions, Recipe, Search
from ..base import teacher_copy
from ..phase import Losses, Phase
from ..task import Plan, Task
from .lwf import AmongNewClasses


class EWC(AmongNewClasses):
    """L = CE among the new classes + strength * sum F (theta - theta_bar)^2 / 2."""

    class Options(MethodOptions):
        strength: Annotated[NonNegativeFloat, Later, Search((10, 100, 1000, 10000))] = 1000.0
        """Weight of the penalty."""
        fisher_limit: Annotated[PositiveFloat, Later] = 1e-4
        """Caps each entry of a task's Fisher information."""

    options: Options
    begins_as = "replay"

    def __init__(self, recipe: Recipe, plan: Plan) -> None:
        super().__init__(recipe, plan)
        # Copies of the network, so that they have an entry for each of its weights. They are never run.
        self.anchor, self.fisher = (teacher_copy(nn.ModuleList([*self.networks()])) for _ in range(2))
        torch._foreach_zero_([*self.fisher.parameters()])
        self.is_anchored = False

    def networks(self) -> list:
        return [self.backbone, self.head]

    def weights(self) -> list[nn.Parameter]:
        return [weight for network in self.networks() for weight in network.parameters()]

    def also_kept(self) -> Iterator[Tensor]:
        return self.fisher.parameters()

    def loss(self, images: Tensor, labels: Tensor) -> Losses:
        terms = super().loss(images, labels)
        if not self.is_anchored:
            return terms
        entries = zip(self.fisher.parameters(), self.weights(), self.anchor.parameters(), strict=True)
        moved = [(fisher * (theta - theta_bar).square()).sum() for fisher, theta, theta_bar in entries]
        return {**terms, "penalty": torch.stack(moved).sum() / 2}

    def retention_weights(self, beta_kdl: float) -> dict[str, float]:
        return {"penalty": self.options.strength}

    def phases(self, task: Task) -> Iterator[Phase]:
        yield from super().phases(task)
        self.consolidate(task, self.fisher_of(task))

    def fisher_of(self, task: Task) -> dict[nn.Parameter, Tensor]:
        """The mean over batches of the squared gradient. The pass is in training mode, so it moves BatchNorm."""
        trained, batch = [weight for weight in self.weights() if weight.requires_grad], self.recipe.train.batch_size
        samples = np.random.permutation(task.samples)
        if len(samples) % batch == 1:  # BatchNorm cannot normalise one image
            samples = np.append(samples, samples[0])
        sums = [torch.zeros_like(weight) for weight in trained]
        self.backbone.train(not self.recipe.model.frozen)
        for images, labels in task.batches(samples, self.recipe.views[self.options.view], batch):
            loss = F.cross_entropy(among(self.head(self.backbone(images).features), self.seen), labels)
            gradients = torch.autograd.grad(loss, trained)
            torch._foreach_addcmul_(sums, gradients, gradients)
        batches, limit = len(range(0, len(samples), batch)), self.options.fisher_limit
        return {weight: (total / batches).clamp_max(limit) for weight, total in zip(trained, sums, strict=True)}

    @torch.no_grad()
    def consolidate(self, task: Task, of_task: dict[nn.Parameter, Tensor]) -> None:
        """Blend the task's Fisher in by its share of the classes. The new rows of the head have no other."""
        new_share, rows = 1 - task.old_share, slice(task.old_classes, task.classes.stop)
        of_head = {*self.head.parameters()}
        for fisher, theta, anchor in zip(
            self.fisher.parameters(), self.weights(), self.anchor.parameters(), strict=True
        ):
            anchor.copy_(theta)
            if theta in of_task:
                fisher.lerp_(of_task[theta], new_share)
            if theta in of_head:
                fisher[rows] = of_task[theta][rows]
        self.is_anchored = True
