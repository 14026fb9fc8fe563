"""Backbones from timm, and users' own."""

from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn

from ..errors import UserError, described, suggestion
from ..recipe import Model, Recipe
from .adapted import Adapted
from .backbones import BackboneOptions

TIMM = "timm:"


class ForeignOptions(BackboneOptions):
    def make_network(self) -> nn.Module:
        raise NotImplementedError

    def make_backbone(self, recipe: Recipe) -> Adapted:
        try:
            network = self.make_network()
        except UserError:
            raise
        except Exception as error:
            raise UserError(f"model.backbone: cannot build {self.backbone} from `model`: {described(error)}") from None
        return Adapted(network, feature_width(network, recipe))


def options_of_network(network: type[nn.Module], own_keys: type[Model]) -> type[Model]:
    class Options(ForeignOptions, own_keys):  # type: ignore[valid-type, misc]
        def make_network(self) -> nn.Module:
            return network(self)

    return Options


class TimmOptions(ForeignOptions):
    pretrained: bool = False
    """Start from timm's pretrained weights, which it downloads. Set `data.mean` and `data.std` to theirs."""
    arguments: dict[str, Any] = Field(default_factory=dict)
    """Further arguments of `timm.create_model`, such as `img_size`."""

    def make_network(self) -> nn.Module:
        return timm_model(self)


def timm_model(options: TimmOptions) -> nn.Module:
    try:
        import timm
    except ImportError:
        raise UserError("model.backbone=timm:NAME needs timm: install Onward with its [timm] extra") from None
    name = options.backbone.removeprefix(TIMM)
    if ":" not in name and not timm.is_model(name):  # `hf-hub:` and `local-dir:` are timm's own prefixes
        raise UserError(f"model.backbone: timm has no model '{name}'. {suggestion(name, timm.list_models())}")
    return timm.create_model(name, pretrained=options.pretrained, num_classes=0, **options.arguments)


@torch.no_grad()
def feature_width(network: nn.Module, recipe: Recipe) -> int:
    """Found by a trial, which also sizes lazy layers and shows whether the network takes the recipe's images."""
    name, size = recipe.model.backbone, recipe.data.image_size
    try:
        features = network.eval()(torch.zeros(2, 3, size, size).to(memory_format=torch.channels_last))
    except Exception as error:
        hint = f" A transformer may need model.arguments.img_size={size}." if name.startswith(TIMM) else ""
        raise UserError(
            f"model.backbone: {name} fails on channels-last images of data.image_size={size} "
            f"({described(error)}).{hint}"
        ) from None
    if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != 2:
        found = f"shape {tuple(features.shape)}" if isinstance(features, Tensor) else f"a {type(features).__name__}"
        raise UserError(f"model.backbone: {name} must return one row of features per image; for 2 it returned {found}")
    network.train()
    return features.shape[1]
