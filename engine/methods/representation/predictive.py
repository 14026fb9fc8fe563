"""Objectives in which one view predicts the other: SimSiam (Chen and He, 2021) and BYOL (Grill et al., 2020)."""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn

from ...models.mlp import MLP, PROJECTORS, simsiam_predictor
from ...recipe import Recipe, Share
from ..base import teacher_copy
from ..losses import cosine_to_other_view, mean_cosine
from ..phase import Losses, Phase
from ..task import Plan, Task
from .objective import Distillable, ObjectiveOptions


class SimSiam(Distillable):
    default_projector = "simsiam"

    def __init__(self, recipe: Recipe, plan: Plan) -> None:
        super().__init__(recipe, plan)
        self.predictor = simsiam_predictor(self.projector.outputs)

    def heads(self) -> list[nn.Module]:
        return [self.predictor]

    def objective(self, images: Tensor, z: Tensor, labels: Tensor) -> Losses:
        return {"simsiam": -cosine_to_other_view(self.predictor(z, views=2), z)}

    def distill(self, p: Tensor, z_bar: Tensor) -> Tensor:
        return -mean_cosine(p, z_bar)


class BYOL(Distillable):
    class Options(ObjectiveOptions):
        target_momentum: Share = 0.99
        """Of the target network's moving average at a task's start. It rises to 1 by a cosine."""

    options: Options
    default_projector = "byol"
    step: Tensor
    steps: Tensor

    def __init__(self, recipe: Recipe, plan: Plan) -> None:
        super().__init__(recipe, plan)
        width = self.projector.outputs
        self.predictor = MLP(width, replace(PROJECTORS["byol"].scaled(recipe.model.width), output=width))
        self.teacher_backbone, self.teacher_projector = teacher_copy(self.backbone), teacher_copy(self.projector)
        self.register_buffer("step", torch.zeros(()), persistent=False)
        self.register_buffer("steps", torch.ones(()), persistent=False)

    def heads(self) -> list[nn.Module]:
        return [self.predictor]

    def reset_projector(self) -> None:
        super().reset_projector()
        self.teacher_projector.load_state_dict(self.projector.state_dict())

    def main_phase(self, task: Task) -> Phase:
        phase = super().main_phase(task)
        self.step.zero_()
        self.steps.fill_(phase.optimization.epochs * phase.steps_per_epoch)
        training = [*phase.training, self.teacher_backbone, self.teacher_projector]
        return replace(phase, training=training, after_step=self.follow)

    @torch.no_grad()
    def follow(self) -> None:
        rate = (1 - self.options.target_momentum) * (1 + torch.cos(math.pi * self.step / self.steps)) / 2
        online: list[Tensor] = [*self.backbone.parameters(), *self.projector.parameters()]
        target: list[Tensor] = [*self.teacher_backbone.parameters(), *self.teacher_projector.parameters()]
        torch._foreach_add_(target, torch._foreach_mul(torch._foreach_sub(online, target), rate))
        self.step += 1

    def objective(self, images: Tensor, z: Tensor, labels: Tensor) -> Losses:
        target = self.teacher_projector(self.teacher_backbone(images, views=2).features, views=2)
        return {"byol": 2 * (2 - 2 * cosine_to_other_view(self.predictor(z, views=2), target))}

    def distill(self, p: Tensor, z_bar: Tensor) -> Tensor:
        return 2 - 2 * mean_cosine(p, z_bar)
