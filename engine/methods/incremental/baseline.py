"""What class-incremental methods share: L = beta_cls L_cls + beta_kdl L_kdl + L_other (Murata et al., Eq. 1)."""

from collections.abc import Iterator
from typing import ClassVar, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...errors import UserError
from ...models.backbones import build_backbone
from ...models.heads import LinearHead, among, cosines, learning_only
from ...models.protocol import BackboneOutput
from ...recipe import Recipe
from ..base import Method, Scorer, teacher_copy
from ..phase import Losses, Phase
from ..task import Plan, Task
from .memory import Exemplars


class Pass(NamedTuple):
    """A model's response to n images."""

    encoding: BackboneOutput
    outputs: Tensor
    """The head's, (n, plan.classes)."""


class Baseline(Method):
    """As it stands this is replay: cross-entropy on the task and the exemplars. Subclasses replace the parts.

    `seen` and `old` are boolean masks over `plan.classes`: the classes so far, and those before the present task.
    """

    classifies = True
    distills = False
    """Whether the model after the task before is kept as a teacher, for `retention`."""
    refuses_framework: ClassVar[str | None] = None
    """Why Murata et al.'s framework cannot wrap it, as what follows "it"."""
    takes_mixed_labels: ClassVar[bool] = False
    """Whether its losses use labels only in `F.cross_entropy`, as mixup and CutMix need. It is not inherited."""
    seen: Tensor
    old: Tensor
    class_means: Tensor

    def __init__(self, recipe: Recipe, plan: Plan) -> None:
        super().__init__(recipe, plan)
        classes = plan.classes
        self.backbone = build_backbone(recipe)
        self.head = self.make_head(self.backbone.feature_width, classes)
        if self.distills:
            self.add_teacher()
        self.has_teacher = False
        self.exemplars = Exemplars(recipe)
        self.register_buffer("class_means", torch.zeros(classes, self.backbone.feature_width), persistent=False)
        self.register_buffer("seen", torch.zeros(classes, dtype=torch.bool), persistent=False)
        self.register_buffer("old", torch.zeros(classes, dtype=torch.bool), persistent=False)

    def add_teacher(self) -> None:
        self.distills = True
        self.teacher_backbone, self.teacher_head = teacher_copy(self.backbone), teacher_copy(self.head)

    def make_head(self, width: int, classes: int) -> nn.Module:
        """The module from features (n, width) to outputs (n, classes)."""
        return self.linear_head(width, classes)

    def linear_head(self, width: int, classes: int) -> LinearHead:
        return LinearHead(width, classes, as_pycil=self.recipe.model.head_init == "pycil")

    def require_exemplars(self, why: str) -> None:
        if not self.exemplars.enabled:
            raise UserError(f"{why}: set memory.per_class or memory.total above 0")

    def classification(self, student: Pass, labels: Tensor) -> Tensor:
        """L_cls, a scalar. `labels` is (n,)."""
        return F.cross_entropy(among(student.outputs, self.seen), labels)

    def retention(self, student: Pass, teacher: Pass, labels: Tensor) -> Losses:
        """The named scalars of L_kdl and L_other, which start at the second task."""
        return {}

    def retention_weights(self, beta_kdl: float) -> dict[str, float]:
        """The weights of `retention`'s terms, by the same names."""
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
        """Bring the masks and the teacher up to the task."""
        self.old[: task.old_classes] = True
        self.seen[: task.classes.stop] = True
        self.has_teacher = self.distills and task.index > 0
        if self.has_teacher:
            self.teacher_backbone.load_state_dict(self.backbone.state_dict())
            self.teacher_head.load_state_dict(self.head.state_dict())

    def main_phase(self, task: Task) -> Phase:
        """Backbone and head, trained by `loss` on the task's images and the exemplars."""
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
            soft_labels=self.plan.classes * vars(type(self)).get("takes_mixed_labels", False),
        )

    def loss(self, images: Tensor, labels: Tensor) -> Losses:
        return self.terms(*self.unless_shared(self.passes, images), labels)

    def passes(self, images: Tensor, encoding: BackboneOutput | None = None) -> tuple[Pass, Pass | None]:
        """The student's pass and, once there is one, the teacher's on the same images. `encoding` is the student's."""
        if encoding is None:
            encoding = self.backbone(images)
        student = Pass(encoding, self.head(encoding.features))
        if not self.has_teacher:
            return student, None
        encoding = self.teacher_backbone(images)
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

    def scores_unseen_classes(self) -> bool:
        """The head does. A subclass that predicts in another way has to say so itself."""
        hooks = "grow", "evaluated_features", "classifiers", "scorers"
        return all(getattr(type(self), hook) is getattr(Baseline, hook) for hook in hooks)

    def scorers(self, task: Task) -> dict[str, Scorer]:
        if self.exemplars.of_class:
            means = self.exemplars.class_means(task)
            if self.class_means.shape != (shape := (self.plan.classes, means.shape[1])):  # the network has grown
                self.class_means = means.new_zeros(shape)
            self.class_means[list(self.exemplars.of_class)] = means
        return self.classifiers()
