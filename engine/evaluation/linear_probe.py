"""A linear classifier on a frozen backbone: one more phase of the training loop."""

from collections.abc import Iterator

import torch.nn.functional as F
from torch import Tensor

from ..kernels.augment import View
from ..methods.base import Losses, Method, Phase, Plan, Task
from ..models.backbones import Backbone
from ..models.heads import LinearHead
from ..recipe import Optimization, Recipe


class LinearProbe(Method):
    def __init__(self, recipe: Recipe, backbone: Backbone, classes: range, optimization: Optimization) -> None:
        super().__init__(recipe, Plan(classes.stop, tasks=1))
        self.backbone, self.first_class, self.optimization = backbone, classes.start, optimization
        self.head = LinearHead(backbone.feature_width, len(classes))

    def phases(self, task: Task) -> Iterator[Phase]:
        yield Phase(
            name="linear probe",
            samples=task.samples,
            views=[self.recipe.views.get("probe", View(crop="pad", flip=0.5))],
            loss=self.loss,
            parameters=list(self.head.parameters()),
            training=[],
            optimization=self.optimization,
        )

    def loss(self, images: Tensor, labels: Tensor) -> Losses:
        return {"classification": F.cross_entropy(self.head(self.backbone(images).features), labels - self.first_class)}
