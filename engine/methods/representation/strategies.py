"""Strategies against forgetting. Each wraps an objective and adds lambda D from the second task on."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import UserError
from ...models.mlp import MLP, Layout
from ..base import Wrapper, first_stack, teacher_copy
from ..losses import mean_cosine, soft_cross_entropy
from ..phase import Losses, Phase
from ..task import Task
from .objective import Distillable, Objective
from .supervised import SL


class Strategy(Wrapper):
    """The teacher sees the student's views, and normalises them with batch statistics."""

    def __init__(self, method: Objective) -> None:
        super().__init__()
        self.teacher_backbone = teacher_copy(method.backbone)
        self.distillation_predictor = MLP(0, None)

    def distillation(self, method: Any, h: Tensor, z: Tensor, h_bar: Tensor) -> Tensor:
        raise NotImplementedError

    def keep(self, method: Any, finished_task: int) -> None:
        """Copy what the next task will distil from."""
        self.teacher_backbone.load_state_dict(method.backbone.state_dict())

    def acts_in(self, task: Task) -> bool:
        return task.index > 0

    def begin(self, method: Objective, task: Task) -> None:
        if self.acts_in(task):
            self.keep(method, task.index - 1)

    def extend(self, method: Objective, phase: Phase, task: Task) -> Phase:
        options = method.options
        return replace(
            phase,
            loss_weights={**phase.loss_weights, "distillation": getattr(options.lambdas, options.strategy)},
            parameters=[*phase.parameters, *(p for p in self.parameters() if p.requires_grad)],
            training=[*phase.training, self],
        )

    def terms(self, method: Objective, images: Any, targets: Tensor) -> tuple[Any, tuple, Losses]:
        h, z = method.encode(first_stack(images))
        h_bar = self.teacher_backbone(first_stack(images), views=2).features
        return images, (h, z), {"distillation": self.distillation(method, h, z, h_bar)}


class PFR(Strategy):
    """Gomez-Villa et al., 2022: the new features must predict the old."""

    def __init__(self, method: Objective) -> None:
        super().__init__(method)
        width = method.backbone.feature_width
        self.distillation_predictor = MLP(width, Layout(width // 2, width, hidden_bias=False))

    def distillation(self, method: Objective, h: Tensor, z: Tensor, h_bar: Tensor) -> Tensor:
        return -mean_cosine(self.distillation_predictor(h, views=2), h_bar)


class CaSSLe(Strategy):
    """Fini et al., 2022: the new projections must predict the old, as the objective's own loss judges it."""

    def __init__(self, method: Objective) -> None:
        if not isinstance(method, Distillable):
            raise UserError(
                f"method.strategy=cassle distils through a loss between two embeddings, and {method.options.name} "
                "defines none: choose lwf or pfr"
            )
        super().__init__(method)
        width = method.projector.outputs
        self.distillation_predictor = MLP(width, Layout(32 * method.recipe.model.width, width))
        self.teacher_projector = teacher_copy(method.projector)

    def keep(self, method: Distillable, finished_task: int) -> None:
        super().keep(method, finished_task)
        self.teacher_projector.load_state_dict(method.projector.state_dict())

    def distillation(self, method: Distillable, h: Tensor, z: Tensor, h_bar: Tensor) -> Tensor:
        return method.distill(self.distillation_predictor(z, views=2), self.teacher_projector(h_bar, views=2))


class LwF(Strategy):
    """Li and Hoiem, 2018: through every old projector and head, new and old features must give the same classes."""

    TEMPERATURE = 2
    owns: Tensor

    def __init__(self, method: Objective) -> None:
        if not isinstance(method, SL):
            raise UserError(
                f"method.strategy=lwf distils a classifier's outputs, and {method.options.name} trains no classifier: "
                "choose pfr or cassle"
            )
        super().__init__(method)
        # A slot for each task from the start, so that one compiled graph serves them all.
        slots = max(1, method.plan.tasks - 1)
        self.teacher_projectors = nn.ModuleList(teacher_copy(method.projector) for _ in range(slots))
        self.teacher_heads = nn.ModuleList(teacher_copy(method.head) for _ in range(slots))
        self.register_buffer("owns", torch.zeros(slots, 1, method.plan.classes, dtype=torch.bool), persistent=False)

    def keep(self, method: SL, finished_task: int) -> None:
        super().keep(method, finished_task)
        self.teacher_projectors[finished_task].load_state_dict(method.projector.state_dict())
        self.teacher_heads[finished_task].load_state_dict(method.head.state_dict())
        self.owns &= ~method.current  # a class that comes again belongs to its newest head
        self.owns[finished_task] = method.current

    def distillation(self, method: SL, h: Tensor, z: Tensor, h_bar: Tensor) -> Tensor:
        both = torch.cat([h, h_bar])
        slots = zip(self.teacher_projectors, self.teacher_heads, strict=True)
        logits = (torch.stack([head(projector(both, views=4)) for projector, head in slots]) * self.owns).sum(0)
        student, teacher = logits.chunk(2)
        return soft_cross_entropy(student, teacher.detach(), self.owns.any(0), self.TEMPERATURE)


STRATEGIES = {"lwf": LwF, "pfr": PFR, "cassle": CaSSLe}
