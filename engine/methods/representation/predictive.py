"""Objectives in which one view predicts the other: SimSiam (Chen and He, 2021) and BYOL (Grill et al., 2020)."""

from dataclasses import replace

from torch import Tensor, nn

from ...models.mlp import MLP, PROJECTORS, simsiam_predictor
from ...recipe import Recipe
from ..losses import cosine_to_other_view, mean_cosine
from ..phase import Losses
from ..task import Plan
from .momentum import MomentumOptions, WithTarget
from .objective import Distillable


class SimSiam(Distillable):
    default_projector = "simsiam"

    def __init__(self, recipe: Recipe, plan: Plan) -> None:
        super().__init__(recipe, plan)
        self.predictor = simsiam_predictor(self.projector.outputs)

    def heads(self) -> list[nn.Module]:
        return [self.predictor]

    def objective(self, images: Tensor, z: Tensor, labels: Tensor) -> Losses:
        return {"simsiam": -cosine_to_other_view(self.predictor(z, views=2), z)}

    def distill(self, p: Tensor, z_bar: Tensor) -> Tensor:
        return -mean_cosine(p, z_bar)


class BYOL(WithTarget):
    Options = MomentumOptions
    default_projector = "byol"

    def __init__(self, recipe: Recipe, plan: Plan) -> None:
        super().__init__(recipe, plan)
        width = self.projector.outputs
        self.predictor = MLP(width, replace(PROJECTORS["byol"].scaled(recipe.model.width), output=width))

    def heads(self) -> list[nn.Module]:
        return [self.predictor]

    def objective(self, images: Tensor, z: Tensor, labels: Tensor) -> Losses:
        return {"byol": 2 * (2 - 2 * cosine_to_other_view(self.predictor(z, views=2), self.targets(images)))}

    def distill(self, p: Tensor, z_bar: Tensor) -> Tensor:
        return 2 - 2 * mean_cosine(p, z_bar)
