"""FeCAM (Goswami et al., NeurIPS 2023): the nearest class by Mahalanobis distance, as its authors run it on a ViT."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat
from torch import Tensor, nn

from ...recipe import Recipe
from ..base import Scorer
from ..phase import Phase
from ..task import Plan, Task
from .base import Pretrained, PretrainedOptions, covariance_of, fixed, mean_of

LEAST_VARIANCE = 1e-30  # a class with one image has none, and so gets the Euclidean distance


class Gaussian(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.mean, self.whitening = fixed(torch.zeros(width)), fixed(torch.zeros(width, width))

    def fit(self, features: Tensor, shrinkage: float) -> None:
        covariance = covariance_of(features)
        identity = torch.eye(len(covariance)).to(covariance)
        covariance += shrinkage * covariance.diagonal().mean().clamp_min(LEAST_VARIANCE) * identity
        deviations = covariance.diagonal().sqrt()
        factor = torch.linalg.cholesky(covariance / deviations.outer(deviations))
        self.mean.copy_(mean_of(features))
        self.whitening.copy_(torch.linalg.solve_triangular(factor, identity, upper=False))

    def forward(self, features: Tensor) -> Tensor:
        """The squared distances, (n,)."""
        return F.linear(features - self.mean, self.whitening).square().sum(1)


class FeCAM(Pretrained):
    class Options(PretrainedOptions):
        shrinkage: PositiveFloat = 1.0
        """How many times a class's mean variance is added to its covariance's diagonal."""

    options: Options

    def __init__(self, recipe: Recipe, plan: Plan) -> None:
        super().__init__(recipe, plan)
        self.gaussians: Any = nn.ModuleList()

    @classmethod
    def trains(cls, options: Any, task: int) -> bool:
        return False

    def grow(self, task: int, classes: range) -> None:
        self.gaussians.extend(Gaussian(self.width) for _ in classes)

    def phases(self, task: Task) -> Iterator[Phase]:
        for label, features in zip(task.classes, self.features_by_class(task), strict=True):
            self.gaussians[label].fit(F.normalize(features), self.options.shrinkage)
        yield from ()

    def nearest_gaussian(self, features: Tensor) -> Tensor:
        unit = F.normalize(features)
        return -torch.stack([distance(unit) for distance in self.gaussians], 1)

    def classifiers(self) -> dict[str, Scorer]:
        return {"classifier": self.nearest_gaussian}
