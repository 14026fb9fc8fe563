"""The backbone that `model.backbone` names: one of Onward's ResNets, a timm model, or a user's own."""

from ..recipe import Model, Recipe
from .protocol import Backbone, BackboneOutput
from .resnet import ResNet
from .weights import load_weights, network_of

__all__ = ["Backbone", "BackboneOptions", "BackboneOutput", "build_backbone"]


class BackboneOptions(Model):
    """The `model` keys of a backbone other than the plain ResNets, which also know how to build it."""

    def make_backbone(self, recipe: Recipe) -> Backbone:
        raise NotImplementedError


def build_backbone(recipe: Recipe) -> Backbone:
    """A new backbone, as the recipe's `model` section describes it."""
    options = recipe.model
    backbone = options.make_backbone(recipe) if isinstance(options, BackboneOptions) else ResNet(options)
    return started(backbone, options)


def started(backbone: Backbone, options: Model) -> Backbone:
    """With `model.weights` and `model.frozen` applied."""
    vars(backbone)["is_started"] = True
    if options.weights:
        load_weights(backbone, options.weights)
    if options.frozen:
        network_of(backbone).requires_grad_(False)
    return backbone
