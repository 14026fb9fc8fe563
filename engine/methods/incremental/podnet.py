"""PODNet (Douillard et al., 2020), as its released code computes it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Literal

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from threadpoolctl import threadpool_limits
from torch import Tensor, nn

from ...kernels import pod_spatial
from ...models.heads import MASKED, ProxyHead, among, learning_only
from ...recipe import HALVES, Later, MethodOptions, Search
from ..losses import mean_cosine
from ..phase import Losses, Phase
from ..task import Task
from .baseline import Pass
from .imprinting import Imprinting


def nca(o: Tensor, labels: Tensor) -> Tensor:
    """-o_y + log(e^max(o) + sum of e^o_c over c != y). The released code's margin cancels out."""
    o_y = o.gather(1, labels[:, None])
    return (o.scatter(1, labels[:, None], o.amax(1, keepdim=True)).logsumexp(1, keepdim=True) - o_y).mean()


def hinged_nca(o: Tensor, labels: Tensor, margin: Tensor) -> Tensor:
    """The loss as the paper prints it."""
    o_y = o.gather(1, labels[:, None])
    return (o.scatter(1, labels[:, None], MASKED).logsumexp(1, keepdim=True) - o_y + margin).relu().mean()


class PODNet(Imprinting):
    class Options(MethodOptions):
        flat: Annotated[NonNegativeFloat, Later, Search(HALVES)] = 2.5
        """Weight of the distillation of features."""
        spatial: Annotated[NonNegativeFloat, Later, Search(HALVES)] = 2.0
        """Weight of the distillation of pooled feature maps."""
        proxies: PositiveInt = 10
        """Weight vectors per class."""
        loss: Literal["released", "printed"] = "released"
        """The classification loss of the released code, or the paper's, with its margin and hinge."""
        margin: NonNegativeFloat = 0.6
        """Of the printed loss."""
        gradient_limit: PositiveFloat | None = 5.0
        """Clamps each element of the gradient."""
        balance_epochs: Annotated[NonNegativeInt, Later] = 20
        """Epochs of fine-tuning the proxies on the exemplars, after each later task."""
        balance_lr: Annotated[PositiveFloat, Later] = 0.05
        """The constant rate of that fine-tuning."""

    options: Options
    needs_maps = True

    def make_head(self, width: int, classes: int) -> nn.Module:
        return ProxyHead(width, classes, self.options.proxies)

    def prototype(self, unit_features: Tensor) -> Tensor:
        from sklearn.cluster import KMeans  # slow to import

        distinct = len(unit_features.unique(dim=0))
        kmeans = KMeans(min(self.options.proxies, distinct), n_init=1, random_state=self.recipe.seed)
        with threadpool_limits(1):  # threads would add up in any order, and ranks must agree
            centres = torch.from_numpy(kmeans.fit(unit_features.numpy()).cluster_centers_)
        return centres[torch.arange(self.options.proxies) % len(centres)]

    def classification(self, student: Pass, labels: Tensor) -> Tensor:
        if self.options.loss == "released":
            return nca(among(self.head.scale * student.outputs, self.seen), labels)
        eta = self.head.scale.abs()  # a negative scale would satisfy the hinge with the ranking upside down
        return hinged_nca(among(eta * student.outputs, self.seen), labels, eta * self.options.margin)

    def retention(self, student: Pass, teacher: Pass, labels: Tensor) -> Losses:
        new, old = student.encoding, teacher.encoding
        per_stage = [pod_spatial(a, b) for a, b in zip(new.maps, old.maps, strict=True)]
        return {"flat": 1 - mean_cosine(new.features, old.features), "spatial": torch.stack(per_stage).mean()}

    def retention_weights(self, beta_kdl: float) -> dict[str, float]:
        return {"flat": beta_kdl * self.options.flat, "spatial": beta_kdl * self.options.spatial}

    def phases(self, task: Task) -> Iterator[Phase]:
        yield from super().phases(task)
        if task.index > 0 and self.exemplars.enabled and self.options.balance_epochs:
            with learning_only(self.head, range(task.classes.stop)):
                yield self.balance_phase(task)
            self.exemplars.update(task)  # BatchNorm's statistics have moved

    def main_phase(self, task: Task) -> Phase:
        return replace(super().main_phase(task), gradient_limit=self.options.gradient_limit)

    def balance_phase(self, task: Task) -> Phase:
        constant = {"lr": self.options.balance_lr, "schedule": "step", "milestones": (), "warmup_epochs": 0}
        return replace(
            self.main_phase(task),
            name="balance",
            samples=self.exemplars.samples,
            loss=self.balance_loss,
            parameters=[self.head.weight.values],
            optimization=self.recipe.train.model_copy(update={"epochs": self.options.balance_epochs, **constant}),
        )

    def balance_loss(self, images: Tensor, labels: Tensor) -> Losses:
        # Distillation has no gradient towards the proxies, so the teacher is not run.
        encoding = self.backbone(images)
        return {"classification": self.classification(Pass(encoding, self.head(encoding.features)), labels)}
