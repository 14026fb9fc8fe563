"""Dynamically expandable representation (Yan et al., 2021) and MEMO (Zhou et al., 2023), as PyCIL computes them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from ...errors import UserError
from ...models.heads import LinearHead, among, learning_only
from ...models.norm import per_view, spatial_mean
from ...models.resnet import ResNet
from ...recipe import Later, MethodOptions, Recipe, Search
from ..base import frozen_copy
from ..phase import Losses, Phase
from ..task import Plan, Task
from .baseline import Baseline
from .wa import align_weights


class DER(Baseline):
    """Each task freezes a copy of the backbone, and the head reads the features of all copies and of the backbone.

    An auxiliary head on the newest features tells the new classes from each other, and from the old ones as a whole.
    """

    class Options(MethodOptions):
        auxiliary: Annotated[NonNegativeFloat, Later, Search((0.5, 1, 2))] = 1.0
        """Weight of the auxiliary head's cross-entropy."""

    options: Options
    head: LinearHead
    begins_as = "replay"
    refuses_framework = "keeps old features by freezing them, and has no single backbone for the gates to hold still"

    def __init__(self, recipe: Recipe, plan: Plan) -> None:
        super().__init__(recipe, plan)
        self.earlier = nn.ModuleList()

    def copied_part(self) -> Any:
        return self.backbone

    def grow(self, task: int, classes: range) -> None:
        if task == 0:
            return
        self.earlier.append(frozen_copy(self.copied_part()))
        width, narrow = self.backbone.feature_width, self.head
        self.head = self.linear_head((task + 1) * width, self.plan.classes)
        self.head.take_rows(narrow, classes.start)
        self.auxiliary_head = self.linear_head(width, 1 + len(classes))
        vars(self.auxiliary_head)["only_for_training"] = True

    def evaluated_features(self, images: Tensor) -> Tensor:
        return torch.cat([backbone(images).features for backbone in (*self.earlier, self.backbone)], 1)

    def loss(self, images: Tensor, labels: Tensor) -> Losses:
        features = self.evaluated_features(images)
        terms = {"classification": F.cross_entropy(among(self.head(features), self.seen), labels)}
        if len(self.earlier):
            outputs = self.auxiliary_head(features[:, -self.backbone.feature_width :])
            terms["auxiliary"] = F.cross_entropy(outputs, (labels - self.old.sum() + 1).clamp_min(0))
        return terms

    def phases(self, task: Task) -> Iterator[Phase]:
        self.begin(task)
        phase = self.main_phase(task)
        if task.index > 0:
            parameters = [*phase.parameters, *self.auxiliary_head.parameters()]
            phase = replace(phase, parameters=parameters, loss_weights={"auxiliary": self.options.auxiliary})
        with learning_only(self.head, self.learning_rows(task)):
            yield phase
        align_weights(self.head, task.classes)
        self.exemplars.update(task)


class MEMO(DER):
    """Only the last stage is copied. The stages before it are shared, and also learn through the frozen copies."""

    backbone: ResNet
    begins_as = "replay"

    def __init__(self, recipe: Recipe, plan: Plan) -> None:
        super().__init__(recipe, plan)
        if type(self.backbone) is not ResNet:
            raise UserError(
                "MEMO copies the last stage of one of Onward's ResNets: choose one such as resnet32 with "
                "model.gates=none, or method.name=der"
            )

    def copied_part(self) -> nn.ModuleList:
        return self.backbone.stages[-1]

    def evaluated_features(self, images: Tensor) -> Tensor:
        newest = self.backbone(images)
        shared = newest.maps[-2].relu() if self.backbone.relu_after[-2] else newest.maps[-2]
        return torch.cat([*(self.through(stage, shared) for stage in self.earlier), newest.features], 1)

    def through(self, stage: Any, x: Tensor) -> Tensor:
        for position, block in enumerate(stage):
            x = block(x.relu() if position else x, per_view(len(x), 1))
        return spatial_mean(x.relu() if self.backbone.relu_after[-1] else x)
