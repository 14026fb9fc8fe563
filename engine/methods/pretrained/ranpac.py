"""RanPAC (McDonnell et al., NeurIPS 2023): ridge regression on h = relu(f W), for a fixed random W.

G = H'H and Q = H'Y are sums over images, so the order of the classes changes only the choice of lambda.
"""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeInt
from torch import Tensor, nn

from ...recipe import Recipe
from ..base import Scorer
from ..phase import Phase
from ..task import Plan, Task
from .adapting import Adapting
from .base import PretrainedOptions, fixed

RIDGES = [10.0**power for power in range(-8, 9)]
FITTED_SHARE = 0.8
# With fewer images than projections G is singular, and a lambda below this share of its trace would drown in rounding.
LEAST_RIDGE = 1e-12
ROWS_AT_ONCE = 2048


class RanPAC(Adapting):
    class Options(PretrainedOptions):
        adapter_width: NonNegativeInt = 64
        """The bottleneck of the adapters that the first task trains. At 0 nothing trains, and any backbone will do."""
        projections: Annotated[int, Field(ge=1, le=50_000)] = 10_000
        """The width of the random features. Their Gram matrix takes 8 bytes times its square."""

    options: Options
    revisits_classes = True
    gram: Tensor  # G
    class_sums: Tensor  # Q
    readout: Tensor  # (G + lambda I)^-1 Q, with a row for each class

    def __init__(self, recipe: Recipe, plan: Plan) -> None:
        super().__init__(recipe, plan)
        if self.options.adapter_width:
            self.require_vit(otherwise="set method.adapter_width=0")
            self.add_adapters(self.options.adapter_width)
        count = self.options.projections
        self.projection = fixed(torch.randn(self.width, count))
        self.register_buffer("gram", torch.zeros(count, count, dtype=torch.float64), persistent=False)
        self.register_buffer("class_sums", torch.zeros(count, plan.classes, dtype=torch.float64), persistent=False)
        self.register_buffer("readout", torch.zeros(plan.classes, count))

    @classmethod
    def trains(cls, options: Any, task: int) -> bool:
        return task == 0 and options.adapter_width > 0

    def passes(self) -> Sequence[nn.ModuleList | None]:
        return [self.adapters if self.options.adapter_width else None]

    def phases(self, task: Task) -> Iterator[Phase]:
        if self.trains(self.options, task.index):
            yield from self.adapt(task)
        features = task.features(task.samples, self.recipe.test_view)
        labels = torch.from_numpy(task.labels[task.samples] - task.classes.start).long()
        targets = F.one_hot(labels, len(task.classes)).to(self.gram)
        ridge = RIDGES[int(self.held_out_errors(features, targets, torch.randperm(len(labels))).argmin())]
        self.add_sums(self.gram, self.class_sums[:, task.classes.start : task.classes.stop], features, targets)
        regularised = self.gram.clone()
        regularised.diagonal().add_(at_least_rounding(ridge, self.gram))
        self.readout.copy_(torch.cholesky_solve(self.class_sums, torch.linalg.cholesky(regularised)).T)

    def projected(self, features: Tensor) -> Tensor:
        return F.relu(features @ self.projection)

    def add_sums(self, gram: Tensor, class_sums: Tensor, features: Tensor, targets: Tensor) -> None:
        for some_features, some_targets in zip(features.split(ROWS_AT_ONCE), targets.split(ROWS_AT_ONCE), strict=True):
            h = self.projected(some_features).double()
            gram.addmm_(h.T, h)
            class_sums += h.T @ some_targets

    def held_out_errors(self, features: Tensor, targets: Tensor, order: Tensor) -> Tensor:
        """For each of `RIDGES`, the squared error on the last rows in `order` of a fit to the first.

        One eigendecomposition serves all: that of HH' or of H'H, whichever is smaller.
        """
        fitted, held_out = order.tensor_split([max(1, int(FITTED_SHARE * len(order)))])
        tested = self.projected(features[held_out]).double()
        if len(fitted) <= len(self.gram):
            h = self.projected(features[fitted]).double()
            gram, wanted, tested = h @ h.T, targets[fitted], tested @ h.T
        else:
            gram, wanted = torch.zeros_like(self.gram), self.gram.new_zeros(len(self.gram), targets.shape[1])
            self.add_sums(gram, wanted, features[fitted], targets[fitted])
        values, vectors = torch.linalg.eigh(gram)
        tested, wanted = tested @ vectors, vectors.T @ wanted
        fits = (tested @ (wanted / (values[:, None] + at_least_rounding(ridge, gram))) for ridge in RIDGES)
        return torch.stack([(fit - targets[held_out]).square().sum() for fit in fits])

    def regression(self, features: Tensor) -> Tensor:
        return F.linear(self.projected(features), self.readout)

    def classifiers(self) -> dict[str, Scorer]:
        return {"classifier": self.regression}


def at_least_rounding(ridge: float, gram: Tensor) -> Tensor:
    return (LEAST_RIDGE * gram.trace()).clamp_min(ridge)
