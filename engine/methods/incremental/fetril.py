"""FeTrIL (Petit et al., 2023), with the linear head that PyCIL trains by cross-entropy, or the paper's SVM."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.augment import View
from ...models.heads import LinearHead, among, cosines, learning_only
from ...recipe import Later, MethodOptions, Recipe
from ..base import Scorer
from ..phase import Losses, Phase
from ..task import Plan, Task
from .references import FineTuning

SMALLEST_SIDE = 8


class FeTrIL(FineTuning):
    """The backbone is frozen after the first task. An old class borrows the features of the most similar new one,
    translated to its own mean."""

    class Options(MethodOptions):
        classifier: Annotated[Literal["head", "svm"], Later] = "head"
        """With `svm`, each later task fits a one-against-rest linear SVM on unit features in place of the head."""

    options: Options
    head: LinearHead
    means: Tensor
    translations: Tensor  # of each class
    task_features: Tensor
    begins_as = "replay"
    revisits_classes = False
    refuses_framework = "trains its backbone only in the first task"

    def __init__(self, recipe: Recipe, plan: Plan) -> None:
        super().__init__(recipe, plan)
        width = self.backbone.feature_width
        for name, rows in {"means": plan.classes, "translations": plan.classes, "task_features": 0}.items():
            self.register_buffer(name, torch.zeros(rows, width), persistent=False)
        self.has_svm = False

    def phases(self, task: Task) -> Iterator[Phase]:
        if task.index == 0:
            yield from super().phases(task)
        self.task_features = task.features(task.samples, self.recipe.test_view)
        rows_of = {label: np.flatnonzero(task.labels[task.samples] == label) for label in task.classes}
        for label, rows in rows_of.items():
            self.means[label] = self.task_features[rows].mean(0)
        if task.index > 0:
            self.begin(task)
            lenders = self.lenders(task.classes)
            self.translations[: len(lenders)] = self.means[: len(lenders)] - self.means[lenders]
            pairs = np.array([(label, row) for label, lender in enumerate(lenders) for row in rows_of[lender]])
            if self.options.classifier == "svm":
                self.fit_svm(pairs)
            else:
                with learning_only(self.head, self.learning_rows(task)):
                    yield self.head_phase(task, pairs)
        self.task_features = self.task_features[:0].clone()

    def lenders(self, new: range) -> list[int]:
        """For each class so far, the new class whose features stand for it."""
        nearest = cosines(self.means[: new.start], self.means[new.start : new.stop]).argmax(1)
        return [*(new.start + nearest).tolist(), *new]

    @torch.no_grad()
    def fit_svm(self, pairs: np.ndarray) -> None:
        from sklearn.svm import LinearSVC  # slow to import

        labels, rows = pairs.T
        features = F.normalize(self.task_features[rows] + self.translations[labels], dim=1)
        svm = LinearSVC(random_state=0).fit(features.cpu().numpy(), labels)
        signs = np.array([[-1], [1]]) if len(svm.classes_) == 2 else 1  # two classes share one function
        self.head.weight.values[svm.classes_] = torch.from_numpy(signs * svm.coef_).to(features)
        self.head.bias.values[svm.classes_] = torch.from_numpy(signs * svm.intercept_[:, None])[:, 0].to(features)
        self.has_svm = True

    def classifiers(self) -> dict[str, Scorer]:
        return {"classifier": (lambda features: self.head(F.normalize(features, dim=1))) if self.has_svm else self.head}

    def scores_unseen_classes(self) -> bool:
        return self.options.classifier == "head"

    def head_phase(self, task: Task, pairs: np.ndarray) -> Phase:
        """An epoch passes over pairs of a label and a row of `task_features`. The images go unused, so are tiny."""
        phase = self.main_phase(task)
        targets = pairs[task.shuffled(np.arange(len(pairs)), phase.optimization)]
        return replace(
            phase,
            name="head",
            order=task.samples[targets[..., 1]],
            targets=targets,
            views=[View()],
            sizes=[SMALLEST_SIDE],
            loss=self.head_loss,
            parameters=[*self.head.parameters()],
            training=[],
        )

    def head_loss(self, images: Tensor, targets: Tensor) -> Losses:
        labels, rows = targets.unbind(1)
        outputs = self.head(self.task_features[rows] + self.translations[labels])
        return {"classification": F.cross_entropy(among(outputs, self.seen), labels)}
