"""Objectives that decorrelate dimensions: Barlow Twins (Zbontar et al., 2021) and VICReg (Bardes et al., 2022)."""

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from ...kernels import barlow
from ...models.precision import in_fp32
from ..phase import Losses
from .objective import Distillable, ObjectiveOptions, whole_views


class BarlowTwins(Distillable):
    class Options(ObjectiveOptions):
        scale: PositiveFloat = 0.1
        """Multiplies the whole loss."""
        off_diagonal: NonNegativeFloat = 0.005
        """Weight of the correlations between different dimensions."""

    options: Options
    default_projector = "barlow"

    def twins(self, a: Tensor, b: Tensor) -> Tensor:
        return self.options.scale * barlow(a, b, off_diagonal=self.options.off_diagonal)

    def objective(self, images: Tensor, z: Tensor, labels: Tensor) -> Losses:
        return {"barlow": self.twins(*whole_views(z))}

    def distill(self, p: Tensor, z_bar: Tensor) -> Tensor:
        return torch.stack([self.twins(a, b) for a, b in zip(whole_views(p), whole_views(z_bar), strict=True)]).mean()


class VICReg(Distillable):
    class Options(ObjectiveOptions):
        invariance: NonNegativeFloat = 25.0
        """Weight of the distance between views."""
        variance: NonNegativeFloat = 25.0
        """Weight that keeps each dimension's deviation up at 1."""
        covariance: NonNegativeFloat = 1.0
        """Weight of the covariances between different dimensions."""

    options: Options
    default_projector = "barlow"

    def objective(self, images: Tensor, z: Tensor, labels: Tensor) -> Losses:
        views = torch.stack(whole_views(z)).float()
        _, rows, width = views.shape
        centred, variance = views - views.mean(1, keepdim=True), views.var(1)
        with in_fp32(z):  # X X' has the norm of X'X, and is far smaller
            squared_covariances = (centred @ centred.mT / (rows - 1)).square().sum()
        return {
            "invariance": self.options.invariance * F.mse_loss(views[0], views[1]),
            "variance": self.options.variance * (1 - (variance + 1e-4).sqrt()).relu().mean(1).sum(),
            "covariance": self.options.covariance * (squared_covariances - variance.square().sum()) / width,
        }

    def distill(self, p: Tensor, z_bar: Tensor) -> Tensor:
        return F.mse_loss(p.float(), z_bar.float())
