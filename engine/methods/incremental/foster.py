"""FOSTER (Wang et al., 2022), with PyCIL's settings. The model that is tested is the student, as in the paper."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from ...models.heads import LinearHead, among, learning_only
from ...models.protocol import Backbone
from ...recipe import Decay, Later, MethodOptions, Recipe, Search
from ..losses import soft_cross_entropy
from ..phase import Losses, Phase
from ..task import Plan, Task
from .baseline import Baseline


class Booster(nn.Module):
    """A second backbone, a head on the features of both, and an auxiliary head on its own."""

    only_for_training = True

    def __init__(self, backbone: Backbone, head: LinearHead, auxiliary_head: LinearHead) -> None:
        super().__init__()
        self.backbone, self.head, self.auxiliary_head = backbone, head, auxiliary_head


class FOSTER(Baseline):
    """Each later task boosts the frozen model with a second backbone, and then distils both into one."""

    class Options(MethodOptions):
        boosting_beta: Annotated[Decay, Later, Search((0.94, 0.96, 0.98))] = 0.96
        """beta_1, of the class weights that divide the logits while boosting. At 0 all classes weigh the same."""
        boosting_beta_fall: Annotated[Decay, Later] = 0.0
        """By how much beta_1 falls from one boosted task to the next, down to 0."""
        compression_beta: Annotated[Decay, Later] = 0.97
        """beta_2, of the class weights that multiply the boosted model's probabilities."""
        distillation: Annotated[NonNegativeFloat, Later] = 1.0
        """Weight of the distillation from the frozen model while boosting."""
        temperature: Annotated[PositiveFloat, Later] = 2.0
        """Of that distillation, and of the compression."""
        compression_length: Annotated[float, Field(gt=0, le=1000), Later] = 0.765
        """The compression lasts this many times `train.epochs`, so 130 for 170. It has no weight decay."""

    options: Options
    head: LinearHead
    class_weights: Tensor
    distills = True
    begins_as = "replay"
    takes_mixed_labels = True
    refuses_framework = "trains its own backbone only by distillation, which leaves no classification loss to share"

    def __init__(self, recipe: Recipe, plan: Plan) -> None:
        super().__init__(recipe, plan)
        self.require_exemplars("FOSTER weighs the old classes by their exemplars")
        self.booster = self.new_booster()
        self.register_buffer("class_weights", torch.ones(plan.classes), persistent=False)
        self.herds_boosted = False

    def new_booster(self) -> Booster:
        width, classes = self.backbone.feature_width, self.plan.classes
        heads = self.linear_head(2 * width, classes), self.linear_head(width, classes)
        return Booster(copy.deepcopy(self.backbone), *heads)

    def phases(self, task: Task) -> Iterator[Phase]:
        if task.index == 0:
            yield from super().phases(task)
            return
        self.begin(task)
        phase, options, booster = self.main_phase(task), self.options, self.booster
        counts = np.bincount(task.labels[phase.samples])

        booster.load_state_dict(self.new_booster().state_dict())
        booster.head.take_rows(self.head, task.classes.start)
        self.weigh_classes(counts, max(0, options.boosting_beta - (task.index - 1) * options.boosting_beta_fall))
        with learning_only(booster, self.learning_rows(task)):
            yield replace(
                phase,
                name="boosting",
                loss=self.boosting_loss,
                parameters=[*booster.parameters()],
                training=[] if self.recipe.model.frozen else [booster],
                loss_weights={"logits": options.distillation},
            )

        self.weigh_classes(counts, options.compression_beta)
        epochs = max(1, round(options.compression_length * phase.optimization.epochs))
        optimization = phase.optimization.model_copy(update={"epochs": epochs, "weight_decay": 0.0})
        with learning_only(self.head, self.learning_rows(task)):
            yield replace(phase, name="compression", loss=self.compression_loss, optimization=optimization)

        self.herds_boosted = True
        self.exemplars.update(task)
        self.herds_boosted = False

    def weigh_classes(self, counts: np.ndarray, beta: float) -> None:
        """The inverse of each class's effective number of images, scaled to a mean of 1."""
        weights = (1 - beta) / (1 - beta**counts)
        self.class_weights[: len(counts)] = torch.from_numpy(weights / weights.mean())

    def boosted_features(self, images: Tensor) -> Tensor:
        return torch.cat([self.teacher_backbone(images).features, self.booster.backbone(images).features], 1)

    def boosting_loss(self, images: Tensor, labels: Tensor) -> Losses:
        features = self.boosted_features(images)
        (frozen, new), o = features.chunk(2, 1), self.booster.head(features)
        return {
            "classification": F.cross_entropy(among(o / self.class_weights, self.seen), labels),
            "auxiliary": F.cross_entropy(among(self.booster.auxiliary_head(new), self.seen), labels),
            "logits": soft_cross_entropy(o, self.teacher_head(frozen.detach()), self.old, self.options.temperature),
        }

    def compression_loss(self, images: Tensor, labels: Tensor) -> Losses:
        student, temperature = self.head(self.backbone(images).features), self.options.temperature
        # To add T log w to the logits is to multiply their softmax by w, and to renormalise it.
        boosted = self.booster.head(self.boosted_features(images)) + temperature * self.class_weights.log()
        return {"compression": soft_cross_entropy(student, boosted, self.seen, temperature)}

    def evaluated_features(self, images: Tensor) -> Tensor:
        return self.boosted_features(images) if self.herds_boosted else super().evaluated_features(images)

    def scores_unseen_classes(self) -> bool:
        return True
