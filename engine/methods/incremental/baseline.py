"""What class-incremental methods share: L = beta_cls L_cls + beta_kdl L_kdl + L_other (Murata et al., Eq. 1)."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...models.backbones import build_backbone
from ...models.heads import LinearHead, among, cosines, learning_only
from ...models.resnet import Encoding
from ...recipe import Recipe
from ..base import Losses, Method, Phase, Plan, Scorer, Task, frozen_copy
from .memory import Exemplars


class Pass(NamedTuple):
    """A model's response to a batch."""

    encoding: Encoding
    outputs: Tensor


class Baseline(Method):
    """As it stands this is replay: cross-entropy on the task and the exemplars. Subclasses replace the parts."""

    classifies = True
    distills = False
    seen: Tensor
    old: Tensor
    class_means: Tensor

    def __init__(self, recipe: Recipe, plan: Plan) -> None:
        super().__init__(recipe, plan)
        classes = plan.classes
        self.backbone = build_backbone(recipe)
        self.head = self.make_head(self.backbone.feature_width, classes)
        self.distills = self.distills or recipe.framework is not None  # whose attention loss needs a teacher
        if self.distills:
            self.teacher_backbone, self.teacher_head = frozen_copy(self.backbone), frozen_copy(self.head)
        self.has_teacher = False
        self.exemplars = Exemplars(recipe, classes)
        self.register_buffer("class_means", torch.zeros(classes, self.backbone.feature_width), persistent=False)
        self.register_buffer("seen", torch.zeros(classes, dtype=torch.bool), persistent=False)
        self.register_buffer("old", torch.zeros(classes, dtype=torch.bool), persistent=False)

    def make_head(self, width: int, classes: int) -> nn.Module:
        return LinearHead(width, classes)

    def classification(self, student: Pass, labels: Tensor) -> Tensor:
        return F.cross_entropy(among(student.outputs, self.seen), labels)

    def retention(self, student: Pass, teacher: Pass, labels: Tensor) -> Losses:
        """The terms of L_kdl and L_other, which start at the second task."""
        return {}

    def retention_weights(self, beta_kdl: float) -> dict[str, float]:
        return {}

    def betas(self, task: Task) -> tuple[float, float]:
        """beta_cls and beta_kdl."""
        return 1, 1

    def learning_rows(self, task: Task) -> range:
        """The rows of the head that the task may change."""
        return range(task.classes.stop)

    def phases(self, task: Task) -> Iterator[Phase]:
        self.begin(task)
        with learning_only(self.head, self.learning_rows(task)):
            yield self.main_phase(task)
        self.exemplars.update(task)

    def begin(self, task: Task) -> None:
        self.old[: task.classes.start] = True
        self.seen[: task.classes.stop] = True
        self.has_teacher = self.distills and task.index > 0
        if self.has_teacher:
            self.teacher_backbone.load_state_dict(self.backbone.state_dict())
            self.teacher_head.load_state_dict(self.head.state_dict())

    def main_phase(self, task: Task) -> Phase:
        beta_cls, beta_kdl = self.betas(task)
        return Phase(
            name="train",
            samples=np.concatenate([task.samples, self.remembered()]),
            views=[self.recipe.views[self.recipe.method.view]],
            loss=self.loss,
            parameters=[*self.backbone.parameters(), *self.head.parameters()],
            training=[self.backbone, self.head],
            optimization=self.recipe.train.of_task(task.index),
            loss_weights={"classification": beta_cls, **self.retention_weights(beta_kdl)},
        )

    def loss(self, images: Tensor, labels: Tensor) -> Losses:
        return self.terms(*self.passes(images), labels)

    def passes(self, images: Tensor, ssl_rows: int = 0) -> tuple[Pass, Pass | None]:
        """The student's pass and, once there is one, the teacher's on the same supervised rows."""
        encoding = self.backbone(images, ssl_rows=ssl_rows)
        student = Pass(encoding, self.head(encoding.features))
        if not self.has_teacher:
            return student, None
        encoding = self.teacher_backbone(images[: len(images) - ssl_rows])
        return student, Pass(encoding, self.teacher_head(encoding.features))

    def terms(self, student: Pass, teacher: Pass | None, labels: Tensor) -> Losses:
        terms = {"classification": self.classification(student, labels)}
        return terms if teacher is None else {**terms, **self.retention(student, teacher, labels)}

    def remembered(self) -> np.ndarray:
        return self.exemplars.samples

    def remember(self, samples: np.ndarray, labels: np.ndarray) -> None:
        self.exemplars.restore(samples, labels)

    def nearest_mean(self, features: Tensor) -> Tensor:
        return cosines(features, self.class_means)

    def classifiers(self) -> dict[str, Scorer]:
        return {"classifier": self.head, **({"nme": self.nearest_mean} if self.exemplars.enabled else {})}

    def scorers(self, task: Task) -> dict[str, Scorer]:
        if self.exemplars.of_class:
            self.class_means[list(self.exemplars.of_class)] = self.exemplars.class_means(task)
        return self.classifiers()

    def weights(self) -> dict[str, Tensor]:
        by_means = next(iter(self.classifiers())) == "nme"
        return super().weights() | ({"class_means": self.class_means} if by_means else {})
