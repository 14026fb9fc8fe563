"""Cross-entropy over the current task's classes: SL, SL+MLP (Wang et al., 2022) and t-ReX (Sariyildiz et al., 2023)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...models.heads import FixedCosineHead, LinearHead, among
from ...recipe import Recipe
from ..phase import Losses
from ..task import Plan, Task
from .multicrop import MultiCrop, MultiCropOptions
from .objective import Objective


class SL(Objective):
    default_projector = "none"
    resets_projector = True
    current: Tensor

    def __init__(self, recipe: Recipe, plan: Plan) -> None:
        super().__init__(recipe, plan)
        self.head = self.make_head()
        self.register_buffer("current", torch.zeros(plan.classes, dtype=torch.bool), persistent=False)

    def make_head(self) -> nn.Module:
        return LinearHead(self.projector.outputs, self.plan.classes)

    def heads(self) -> list[nn.Module]:
        return [self.head]

    def begin(self, task: Task) -> None:
        super().begin(task)
        self.head.load_state_dict(self.make_head().state_dict())
        self.current.zero_()[task.classes.start : task.classes.stop] = True

    def objective(self, images: Tensor, z: Tensor, labels: Tensor) -> Losses:
        return {
            "classification": F.cross_entropy(among(self.head(z), self.current), labels.repeat(len(z) // len(labels)))
        }


class SLMLP(SL):
    default_projector = "mlp_p"


class TReX(MultiCrop, SL):
    Options = MultiCropOptions
    default_projector = "trex"

    def make_head(self) -> nn.Module:
        return FixedCosineHead(self.projector.outputs, self.plan.classes, temperature=0.1)
