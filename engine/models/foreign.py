"""Backbones from timm, and users' own."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from ..errors import UserError, described, suggestion
from ..recipe import Model, Recipe
from .adapted import Adapted
from .backbones import BackboneOptions

TIMM = "timm:"
DOWNLOADERS = "huggingface_hub", "httpx", "requests", "urllib"


class ForeignOptions(BackboneOptions):
    def make_network(self) -> nn.Module:
        raise NotImplementedError

    def make_backbone(self, recipe: Recipe) -> Adapted:
        try:
            network = self.make_network()
        except UserError:
            raise
        except Exception as error:
            raise self.cannot_build(error) from None
        return Adapted(network, feature_width(network, recipe))

    def cannot_build(self, error: Exception) -> UserError:
        return UserError(f"model.backbone: cannot build {self.backbone} from `model`: {described(error)}")


def options_of_network(network: type[nn.Module], own_keys: type[Model]) -> type[Model]:
    class Options(ForeignOptions, own_keys):  # type: ignore[valid-type, misc]
        def make_network(self) -> nn.Module:
            return network(self)

    return Options


class TimmOptions(ForeignOptions):
    pretrained: bool = False
    """Start from timm's pretrained weights, which it downloads. They bring their own `data.mean` and `data.std`."""
    arguments: dict[str, Any] = Field(default_factory=dict)
    """Further arguments of `timm.create_model`, such as `img_size`."""

    @property
    def loads_weights(self) -> bool:
        return self.pretrained or bool(self.arguments.get("checkpoint_path"))

    def make_network(self) -> nn.Module:
        if not self.loads_weights:
            return timm_model(self.backbone, **self.arguments)
        try:
            with unmatched_tensors() as (missing, surplus):
                network = timm_model(self.backbone, pretrained=self.pretrained, **self.arguments)
        except UserError:
            raise
        except Exception as error:
            is_download = type(error).__module__.partition(".")[0] in DOWNLOADERS or isinstance(error, ConnectionError)
            raise (self.unreachable if is_download else self.misfit)(described(error)[:500]) from None
        if missing := [name for name in missing if not name.endswith("num_batches_tracked")]:
            raise self.misfit(f"they lack {len(missing)} of its tensors, such as {missing[0]}")
        is_cut_short = self.arguments.keys() & {"depth", "depths", "layers"}
        if not is_cut_short and (blocks := [name for name in surplus if is_in_further_block(name, network)]):
            raise self.misfit(f"they are of a deeper network, which has {blocks[0]}")
        return network

    def unreachable(self, why: str) -> UserError:
        return UserError(
            f"model.backbone: cannot download the pretrained weights of {self.backbone} ({why}). Run this once with a "
            "network, and they stay in the folder HF_HOME (~/.cache/huggingface), which you may copy to another "
            "machine. Or fetch their file yourself, and set model.arguments.pretrained_cfg_overlay.file=FILE."
        )

    def misfit(self, why: str) -> UserError:
        return UserError(
            f"model.backbone: cannot start {self.backbone} from its pretrained weights ({why}). Give weights that were "
            "saved from this network, under timm's names, and model.arguments that fit them."
        )

    def normalisation(self) -> dict[str, list[float]]:
        """The `mean` and `std` that its pretrained weights expect."""
        arguments = {key: value for key, value in self.arguments.items() if key != "checkpoint_path"}
        try:
            config = timm_config(self.backbone, json.dumps(arguments))
        except UserError:
            raise
        except Exception as error:
            raise self.cannot_build(error) from None
        return {key: list(config[key]) for key in ("mean", "std") if key in config}


def timm_model(backbone: str, **arguments: Any) -> nn.Module:
    try:
        import timm
    except ImportError:
        raise UserError("model.backbone=timm:NAME needs timm: install Onward with its [timm] extra") from None
    name = backbone.removeprefix(TIMM)
    if ":" not in name and not timm.is_model(name):  # `hf-hub:` and `local-dir:` are timm's own prefixes
        raise UserError(f"model.backbone: timm has no model '{name}'. {suggestion(name, timm.list_models())}")
    return timm.create_model(name, num_classes=0, **arguments)


@cache  # a sweep asks for each of its runs
def timm_config(backbone: str, arguments_as_json: str) -> Any:
    """Only a built network has it for every kind of name: tagged, deprecated, on the Hub or in a folder."""
    with torch.random.fork_rng(devices=[]):
        return timm_model(backbone, **json.loads(arguments_as_json)).pretrained_cfg


@contextmanager
def unmatched_tensors() -> Iterator[tuple[list[str], list[str]]]:
    """The missing and the surplus names when a network that is built within loads weights. timm only logs them."""
    missing: list[str] = []
    surplus: list[str] = []

    def take_note(_: nn.Module, unmatched: Any) -> None:
        for noted, names in (missing, unmatched.missing_keys), (surplus, unmatched.unexpected_keys):
            noted += names
            names.clear()  # or a strict load would fail on a classifier's tensors

    with ExitStack() as hooks:

        def watch(parent: nn.Module, *_: Any) -> None:
            hooks.enter_context(parent.register_load_state_dict_post_hook(take_note))

        hooks.enter_context(register_module_module_registration_hook(watch))
        yield missing, surplus


def is_in_further_block(tensor: str, network: nn.Module) -> bool:
    """Whether it belongs to a block past the end of one of the network's stages."""
    owner, parts = network, tensor.split(".")
    while parts and parts[0] in (children := dict(owner.named_children())):
        owner = children[parts.pop(0)]
    is_head = tensor.startswith(("head", "classifier", "fc"))
    return isinstance(owner, nn.Sequential | nn.ModuleList) and bool(parts) and parts[0].isdigit() and not is_head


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
