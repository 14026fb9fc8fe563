"""The backbone that `model.backbone` names: one of Onward's ResNets, a timm model, or a user's own."""

from ..recipe import Model, Recipe
from .adapted import Adapted
from .resnet import ResNet

Backbone = ResNet | Adapted


class BackboneOptions(Model):
    """The `model` keys of a backbone other than the plain ResNets, which also know how to build it."""

    def make_backbone(self, recipe: Recipe) -> Backbone:
        raise NotImplementedError


def build_backbone(recipe: Recipe) -> Backbone:
    options = recipe.model
    return options.make_backbone(recipe) if isinstance(options, BackboneOptions) else ResNet(options)
