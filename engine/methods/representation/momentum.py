"""What BYOL and MoCo share: a target network that follows the backbone and the projector."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ...recipe import Recipe, Share
from ..base import teacher_copy
from ..phase import Phase
from ..task import Plan, Task
from .objective import Distillable, ObjectiveOptions


class MomentumOptions(ObjectiveOptions):
    target_momentum: Share = 0.99
    """Of the target network's moving average at a task's start. It rises by a cosine, for BYOL to 1."""


class WithTarget(Distillable):
    """The target normalises with batch statistics."""

    options: MomentumOptions
    step: Tensor
    steps: Tensor

    def __init__(self, recipe: Recipe, plan: Plan) -> None:
        super().__init__(recipe, plan)
        self.teacher_backbone, self.teacher_projector = teacher_copy(self.backbone), teacher_copy(self.projector)
        self.register_buffer("step", torch.zeros(()), persistent=False)
        self.register_buffer("steps", torch.ones(()), persistent=False)

    def final_momentum(self) -> float:
        return 1

    def also_kept(self) -> list[Tensor]:
        return self.target_parameters()

    def target_parameters(self) -> list[Tensor]:
        return [*self.teacher_backbone.parameters(), *self.teacher_projector.parameters()]

    def targets(self, images: Tensor) -> Tensor:
        return self.teacher_projector(self.teacher_backbone(images, views=2).features, views=2)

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
        first, last = self.options.target_momentum, self.final_momentum()
        rate = 1 - last + (last - first) * (1 + torch.cos(math.pi * self.step / self.steps)) / 2
        online: list[Tensor] = [*self.backbone.parameters(), *self.projector.parameters()]
        target = self.target_parameters()
        torch._foreach_add_(target, torch._foreach_mul(torch._foreach_sub(online, target), rate))
        self.step += 1
