"""A linear classifier on a frozen backbone: one more phase of the training loop."""

from collections.abc import Iterator

import torch.nn.functional as F
from torch import Tensor

from ..kernels.augment import View
from ..methods.base import Method
from ..methods.phase import Losses, Phase
from ..methods.task import Plan, Task
from ..models.heads import LinearHead
from ..recipe import Optimization


class LinearProbe(Method):
    def __init__(self, probed: Method, width: int, classes: range, optimization: Optimization) -> None:
        super().__init__(probed.recipe, Plan(classes.stop, tasks=1))
        self.probed, self.backbone = probed, probed.backbone
        self.first_class, self.optimization = classes.start, optimization
        self.head = LinearHead(width, len(classes))

    def phases(self, task: Task) -> Iterator[Phase]:
        yield Phase(
            name="linear probe",
            samples=task.samples,
            views=[self.recipe.views.get("probe", View(crop="pad", flip=0.5)).unmixed()],
            loss=self.loss,
            parameters=list(self.head.parameters()),
            training=[],
            optimization=self.optimization,
        )

    def loss(self, images: Tensor, labels: Tensor) -> Losses:
        outputs = self.head(self.probed.evaluated_features(images))
        return {"classification": F.cross_entropy(outputs, labels - self.first_class)}
