"""Co2L (Cha et al., 2021)."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any

import torch.nn.functional as F
from pydantic import PositiveFloat
from torch import Tensor, nn

from ...kernels import relation_distill, supcon
from ...models.heads import LinearHead, among, learning_only
from ...models.mlp import MLP, Layout
from ...ranks import over_all_pairs
from ...recipe import Later, MethodOptions, Optimization, Recipe, Search
from ..base import Scorer
from ..phase import Losses, Phase
from ..task import Plan, Task
from .baseline import Baseline, Pass

BASE_TEMPERATURE = 0.07


class Co2L(Baseline):
    """`head` is the contrastive projector. A linear classifier is trained afresh after each task."""

    class Options(MethodOptions):
        temperature: Annotated[PositiveFloat, Search((0.1, 0.5, 1.0))] = 0.5
        """tau, of the contrastive loss."""
        student_temperature: Annotated[PositiveFloat, Later, Search((0.1, 0.2))] = 0.2
        """kappa, of the relation distillation."""
        teacher_temperature: Annotated[PositiveFloat, Later, Search((0.01, 0.05, 0.1))] = 0.01
        """kappa*."""
        classifier: Optimization = Optimization()
        """How the linear classifier is trained."""

    options: Options
    distills = True
    tuned_on_whole_sequence = True  # as its own paper does

    def __init__(self, recipe: Recipe, plan: Plan) -> None:
        super().__init__(recipe, plan)
        self.classifier = LinearHead(self.backbone.feature_width, plan.classes)

    def make_head(self, width: int, classes: int) -> nn.Module:
        return MLP(width, Layout(width, 128, norm=False))

    def classification(self, student: Pass, labels: Tensor) -> Tensor:
        z, labels, tau = student.outputs, labels.repeat(2), self.options.temperature
        return tau / BASE_TEMPERATURE * over_all_pairs(self.asymmetric_supcon, z, labels, temperature=tau)

    def asymmetric_supcon(self, z: Tensor, labels: Tensor, **options: Any) -> Tensor:
        return supcon(z, labels, anchors=~self.old[labels], **options)

    def retention(self, student: Pass, teacher: Pass, labels: Tensor) -> Losses:
        relations = over_all_pairs(
            relation_distill,
            student.outputs,
            teacher.outputs,
            student_temperature=self.options.student_temperature,
            teacher_temperature=self.options.teacher_temperature,
        )
        return {"relations": relations}

    def phases(self, task: Task) -> Iterator[Phase]:
        self.begin(task)
        yield self.main_phase(task)
        self.classifier.load_state_dict(LinearHead(self.backbone.feature_width, self.plan.classes).state_dict())
        with learning_only(self.classifier, range(task.classes.stop)):
            yield self.classifier_phase(task)
        self.exemplars.update(task)

    def main_phase(self, task: Task) -> Phase:
        # Both views are one batch to BatchNorm, and the teacher too uses its statistics.
        phase = super().main_phase(task)
        return replace(phase, views=[*phase.views] * 2, training=[*phase.training, self.teacher_backbone])

    def classifier_phase(self, task: Task) -> Phase:
        return replace(
            super().main_phase(task),
            name="classifier",
            loss=self.classifier_loss,
            parameters=list(self.classifier.parameters()),
            training=[],
            optimization=self.options.classifier,
            class_balanced=True,
        )

    def classifier_loss(self, images: Tensor, labels: Tensor) -> Losses:
        logits = self.classifier(self.backbone(images).features)
        return {"classification": F.cross_entropy(among(logits, self.seen), labels)}

    def classifiers(self) -> dict[str, Scorer]:
        return super().classifiers() | {"classifier": self.classifier}
