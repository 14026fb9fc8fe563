"""Strategies against forgetting. Each wraps an objective and adds lambda D from the second task on."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn

from ...errors import UserError
from ...models.mlp import MLP, Layout
from ..base import Losses, Method, Phase, Task, frozen_copy
from ..losses import mean_cosine, soft_cross_entropy
from .objective import Distillable, Objective
from .supervised import SL


class Strategy(Method):
    """The teacher sees the student's views, and normalises them with batch statistics."""

    def __init__(self, learner: Objective) -> None:
        super().__init__(learner.recipe, learner.plan)
        self.learner, self.backbone = learner, learner.backbone
        self.teacher_backbone = frozen_copy(learner.backbone)
        self.predictor = MLP(0, None)

    def distillation(self, h: Tensor, z: Tensor, h_bar: Tensor) -> Tensor:
        raise NotImplementedError

    def keep(self, task: Task) -> None:
        """Copy what the next task will distil from."""
        self.teacher_backbone.load_state_dict(self.backbone.state_dict())

    def phases(self, task: Task) -> Iterator[Phase]:
        options = self.learner.options
        teachers = [module for name, module in self.named_children() if name.startswith("teacher_")]
        for phase in self.learner.phases(task):
            if task.index > 0:
                phase = replace(
                    phase,
                    loss=self.loss,
                    loss_weights={"distillation": getattr(options.lambdas, options.strategy)},
                    parameters=[*phase.parameters, *self.predictor.parameters()],
                    training=[*phase.training, self.predictor, *teachers],
                )
            yield phase
        self.keep(task)

    def loss(self, images: Tensor, labels: Tensor) -> Losses:
        h, z = self.learner.encode(images)
        h_bar = self.teacher_backbone(images, views=2).features
        return {**self.learner.objective(images, z, labels), "distillation": self.distillation(h, z, h_bar)}

    def weights(self) -> dict[str, Tensor]:
        return self.learner.weights() | self.predictor.state_dict(prefix="distillation_predictor.")


class PFR(Strategy):
    """Gomez-Villa et al., 2022: the new features must predict the old."""

    def __init__(self, learner: Objective) -> None:
        super().__init__(learner)
        width = self.backbone.feature_width
        self.predictor = MLP(width, Layout(width // 2, width, hidden_bias=False))

    def distillation(self, h: Tensor, z: Tensor, h_bar: Tensor) -> Tensor:
        return -mean_cosine(self.predictor(h, views=2), h_bar)


class CaSSLe(Strategy):
    """Fini et al., 2022: the new projections must predict the old, as the objective's own loss judges it."""

    learner: Distillable

    def __init__(self, learner: Objective) -> None:
        if not isinstance(learner, Distillable):
            raise UserError(
                f"method.strategy=cassle distils through a loss between two embeddings, and {learner.options.name} "
                "trains with cross-entropy: choose lwf or pfr"
            )
        super().__init__(learner)
        width = learner.projector.outputs
        self.predictor = MLP(width, Layout(32 * self.recipe.model.width, width))
        self.teacher_projector = frozen_copy(learner.projector)

    def keep(self, task: Task) -> None:
        super().keep(task)
        self.teacher_projector.load_state_dict(self.learner.projector.state_dict())

    def distillation(self, h: Tensor, z: Tensor, h_bar: Tensor) -> Tensor:
        return self.learner.distill(self.predictor(z, views=2), self.teacher_projector(h_bar, views=2))


class LwF(Strategy):
    """Li and Hoiem, 2018: through every old projector and head, new and old features must give the same classes."""

    TEMPERATURE = 2
    learner: SL
    owns: Tensor

    def __init__(self, learner: Objective) -> None:
        if not isinstance(learner, SL):
            raise UserError(
                f"method.strategy=lwf distils a classifier's outputs, and {learner.options.name} trains no classifier: "
                "choose pfr or cassle"
            )
        super().__init__(learner)
        # A slot for each task from the start, so that one compiled graph serves them all.
        slots = max(1, self.plan.tasks - 1)
        self.teacher_projectors = nn.ModuleList(frozen_copy(learner.projector) for _ in range(slots))
        self.teacher_heads = nn.ModuleList(frozen_copy(learner.head) for _ in range(slots))
        self.register_buffer("owns", torch.zeros(slots, 1, self.plan.classes, dtype=torch.bool), persistent=False)

    def keep(self, task: Task) -> None:
        super().keep(task)
        if task.index < len(self.owns):
            self.teacher_projectors[task.index].load_state_dict(self.learner.projector.state_dict())
            self.teacher_heads[task.index].load_state_dict(self.learner.head.state_dict())
            self.owns &= ~self.learner.current  # a class that comes again belongs to its newest head
            self.owns[task.index] = self.learner.current

    def distillation(self, h: Tensor, z: Tensor, h_bar: Tensor) -> Tensor:
        both = torch.cat([h, h_bar])
        slots = zip(self.teacher_projectors, self.teacher_heads, strict=True)
        logits = (torch.stack([head(projector(both, views=4)) for projector, head in slots]) * self.owns).sum(0)
        student, teacher = logits.chunk(2)
        return soft_cross_entropy(student, teacher.detach(), self.owns.any(0), self.TEMPERATURE)


STRATEGIES = {"lwf": LwF, "pfr": PFR, "cassle": CaSSLe}
