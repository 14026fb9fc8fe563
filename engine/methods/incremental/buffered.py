"""What the methods of Mammoth's protocol share: a small buffer of images, and a softmax over all of the outputs."""

import torch.nn.functional as F
from torch import Tensor

from ...errors import UserError
from ...recipe import Memory, Recipe
from ..task import Plan
from .baseline import Baseline, Pass


class Buffered(Baseline):
    """`memory` gives only the buffer's size. Classes that have not arrived are among the outputs from the start."""

    refuses_framework = "has further batches of replayed images in each step"

    def __init__(self, recipe: Recipe, plan: Plan) -> None:
        super().__init__(recipe.model_copy(update={"memory": Memory()}), plan)
        self.capacity = recipe.memory.total or (recipe.memory.per_class or 0) * plan.classes
        if not self.capacity:
            raise UserError(f"{recipe.method.name} replays a buffer of images: set memory.total")

    def classification(self, student: Pass, labels: Tensor) -> Tensor:
        return F.cross_entropy(student.outputs, labels)

    def outputs(self, images: Tensor, passes: int = 1) -> Tensor:
        """Each of the passes has its own BatchNorm statistics."""
        return self.head(self.backbone(images, views=passes).features)
