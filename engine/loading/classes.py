"""The classes that `method.name` and `model.backbone` name, and their recipe keys."""

from torch import nn

from ..errors import UserError, suggestion
from ..methods import METHODS, Method
from ..models.foreign import TIMM, TimmOptions, options_of_network
from ..models.resnet import BLOCKS
from ..recipe import Model
from .user_code import imported_class, is_import_path, options_class


def method_class(name: str) -> type[Method]:
    if name in METHODS:
        return METHODS[name]
    if not is_import_path(name):
        raise UserError(
            f"method.name must be one of {', '.join(METHODS)}, or your own as file.py:Class. "
            f"{suggestion(name, METHODS)}"
        )
    kind = imported_class("method.name", name, Method)
    if kind.phases is Method.phases:
        raise UserError(f"{name} must define phases(self, task), which yields each Phase to train")
    if kind.classifies and kind.classifiers is Method.classifiers:
        raise UserError(f"{name} sets `classifies`, so it must define classifiers(self)")
    return kind


def backbone_options(name: str) -> type[Model]:
    """The keys of `model` for this backbone."""
    if name.startswith(TIMM):
        return TimmOptions
    if is_import_path(name):
        network = imported_class("model.backbone", name, nn.Module)
        return options_of_network(network, options_class(network, Model))
    if name not in BLOCKS:
        raise UserError(
            f"model.backbone must be one of {', '.join(BLOCKS)}, timm:NAME, or your own as file.py:Class. "
            f"{suggestion(name, BLOCKS)}"
        )
    return Model
