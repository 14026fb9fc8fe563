"""SwAV (Caron et al., 2020), as in CaSSLe: each view predicts the balanced codes that prototypes give another."""

from dataclasses import replace
from types import MappingProxyType
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeInt, PositiveFloat
from torch import Tensor, nn

from ...models.precision import in_fp32
from ...recipe import Recipe
from ..base import teacher_copy
from ..phase import Losses, Phase
from ..task import Plan, Task
from .multicrop import MultiCrop, MultiCropOptions
from .objective import Distillable, by_view
from .queue import Queue
from .strategies import CaSSLe

SINKHORN_ROUNDS = 3


class Prototypes(nn.Module):
    """A linear layer with weight normalisation, on unit vectors. Its gains train."""

    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        self.direction = nn.Linear(width, count, bias=False).weight
        self.gain = nn.Parameter(self.direction.detach().norm(dim=1, keepdim=True))

    def weight(self) -> Tensor:
        return self.gain * F.normalize(self.direction, dim=1)

    def forward(self, z: Tensor) -> Tensor:
        return scores_of(z, self.weight())


def scores_of(z: Tensor, prototypes: Tensor) -> Tensor:
    with in_fp32(z):
        return F.normalize(z.float(), dim=-1) @ prototypes.T


def sinkhorn(logits: Tensor, counts: Tensor, kept: int) -> Tensor:
    """The first rows of exp(logits), (views, rows, prototypes), once columns and rows have been scaled in turn.

    Only the scales are updated, so a round reads the matrix and writes nothing of its size. `counts` is 1 for each row
    that takes part, and 0 for the others.
    """
    with in_fp32(logits):
        q, of_rows = (logits - logits.amax(1, keepdim=True)).exp(), counts[:, None].expand(len(logits), -1, -1)
        for _ in range(SINKHORN_ROUNDS):
            of_columns = 1 / (of_rows.mT @ q).clamp_min(1e-30)
            of_rows = counts[:, None] / (q @ of_columns.mT).clamp_min(1e-30)
        return q[:, :kept] * of_rows[:, :kept] * of_columns


class PrototypeDistillation(CaSSLe):
    """The predictions, under prototypes of their own, must match the teacher's softmax over its prototypes."""

    def __init__(self, method: "SwAV") -> None:
        super().__init__(method)
        self.teacher_prototypes = teacher_copy(method.prototypes)
        self.distillation_prototypes = Prototypes(method.projector.outputs, method.options.prototypes)

    def keep(self, method: "SwAV", finished_task: int) -> None:  # type: ignore[override]
        super().keep(method, finished_task)
        self.teacher_prototypes.load_state_dict(method.prototypes.state_dict())

    def distillation(self, method: "SwAV", h: Tensor, z: Tensor, h_bar: Tensor) -> Tensor:  # type: ignore[override]
        ours = self.distillation_prototypes(self.distillation_predictor(z, views=2))
        theirs, temperature = (
            self.teacher_prototypes(self.teacher_projector(h_bar, views=2)),
            method.options.temperature,
        )
        return F.cross_entropy(ours / temperature, (theirs / temperature).softmax(1))


class SwAV(MultiCrop, Distillable):
    class Options(MultiCropOptions):
        prototypes: Annotated[int, Field(ge=2, le=65_536)] = 3000
        """How many."""
        temperature: PositiveFloat = 0.1
        """Divides the scores that predict a code."""
        epsilon: PositiveFloat = 0.05
        """Divides the scores that make a code."""
        queue: Annotated[int, Field(ge=2, le=65_536)] = 3840
        """Earlier projections of each view that help to balance the codes. Each task starts with none."""
        queue_from_epoch: NonNegativeInt = 50
        """The epoch of each task, counted from 0, from which they do."""
        frozen_epochs: NonNegativeInt = 2
        """For so many epochs of each task, the prototypes get no gradient."""

    options: Options
    default_projector = "swav"
    own_strategies = MappingProxyType({"cassle": PrototypeDistillation})
    step: Tensor
    steps_per_epoch: Tensor

    def __init__(self, recipe: Recipe, plan: Plan) -> None:
        super().__init__(recipe, plan)
        self.prototypes = Prototypes(self.projector.outputs, self.options.prototypes)
        self.queue = Queue(torch.zeros(2, self.options.queue, self.projector.outputs), recipe)
        self.reaches_queue = True
        for name in "step", "steps_per_epoch":
            self.register_buffer(name, torch.zeros((), dtype=torch.int64), persistent=False)

    def heads(self) -> list[nn.Module]:
        return [self.prototypes]

    def main_phase(self, task: Task) -> Phase:
        phase = super().main_phase(task)
        self.reaches_queue = self.options.queue_from_epoch < phase.optimization.epochs
        self.queue.rows.zero_()
        self.step.zero_()
        self.steps_per_epoch.fill_(phase.steps_per_epoch)
        return replace(phase, after_step=self.count_step)

    def count_step(self) -> None:
        self.step += 1

    def has_begun(self, epoch: int) -> Tensor:
        return self.step >= epoch * self.steps_per_epoch

    def objective(self, images: Tensor, z: Tensor, labels: Tensor) -> Losses:
        z, prototypes = by_view(z, len(z) // len(labels)), self.prototypes.weight()
        scores = scores_of(z, torch.where(self.has_begun(self.options.frozen_epochs), prototypes, prototypes.detach()))
        codes = self.codes(z[:2].detach(), scores[:2].detach(), prototypes.detach())
        log_p = (scores / self.options.temperature).log_softmax(2)
        of_others = log_p.sum(0) - log_p[:2]  # a large view's codes are predicted by all other views
        return {"swav": -(codes * of_others).sum(2).mean() / (len(z) - 1)}

    def codes(self, z: Tensor, scores: Tensor, prototypes: Tensor) -> Tensor:
        batch = z.shape[1]
        counts = scores.new_ones(batch)
        if self.reaches_queue:
            scores = torch.cat([scores, scores_of(self.queue.rows, prototypes)], 1)
            counts = torch.cat([counts, self.has_begun(self.options.queue_from_epoch).expand(self.options.queue)])
            self.queue.push(z.float())
        return sinkhorn(scores / self.options.epsilon, counts, batch)
