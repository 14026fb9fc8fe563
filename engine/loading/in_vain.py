"""Which of the keys that cannot act are the user's mistake, as opposed to inherited or made idle afterwards."""

from collections.abc import Mapping
from dataclasses import dataclass
from json import dumps
from typing import Any

from ..errors import UserError
from ..methods import Method
from ..recipe import STANDARD_VIEWS, Framework, ProbeOptimization, Recipe
from .classes import method_class
from .differences import flatten
from .idle_keys import idle_keys
from .layers import Layer, Tree, merge, stacked, value_at
from .limits import shortened
from .validation import validate

SWITCHED_OFF: tuple[Any, ...] = None, 0, [], "none"  # to switch off what cannot act is no mistake


@dataclass(frozen=True)
class Verdict:
    """On the keys that the user set."""

    acting: set[str]
    in_vain: dict[str, str]  # the message for each


def refuse(in_vain: Mapping[str, str]) -> None:
    if in_vain:
        raise UserError("\n".join(in_vain.values()))


def judge(recipe: Recipe, layers: list[Layer]) -> Verdict:
    values, idle = values_of(recipe), idle_keys(recipe, method_class(recipe.method.name))
    chosen = [(index, key) for index, layer in enumerate(layers) if layer.by_user for key in layer.keys]
    last_set = {key: index for index, layer in enumerate(layers) for key in layer.keys}
    in_vain = {
        key: f"{key}={shortened(dumps(values[key]))} can have no effect: {idle[key]}"
        for index, key in chosen
        if key in idle
        and values[key] not in SWITCHED_OFF
        and values[key] == values_after(layers[: index + 1], recipe).get(key)
        and values[key] != values_after(layers[:index], recipe).get(key)
        and was_idle(key, layers[: last_set[key] + 1], recipe)
    }
    return Verdict({key for _, key in chosen if key not in idle}, in_vain)


def values_of(recipe: Recipe) -> dict[str, Any]:
    return dict(flatten(recipe.model_dump(mode="json")))


def so_far(layers: list[Layer], whole: Recipe) -> Recipe | None:
    """The recipe that these first layers make, if they make one. `whole` lends the method and views that they lack."""
    tree = stacked(layers)
    method = {} if names_method(layers) else whole.method.model_dump(include={"name", "view"})
    views: Tree = {name: {} for name in whole.views if name in STANDARD_VIEWS or name == method.get("view")}
    try:
        return validate(merge({"method": method, "views": views}, tree))
    except UserError:
        return None


def names_method(layers: list[Layer]) -> bool:
    return value_at(stacked(layers), "method", "name") is not None


def values_after(layers: list[Layer], whole: Recipe) -> dict[str, Any]:
    """A method or a section that only a later layer brings has its defaults."""
    recipe = so_far(layers, whole)
    if recipe is None:
        return dict(flatten(stacked(layers)))
    sections = {"method": type(whole.method), "framework": Framework, "evaluation.linear_probe": ProbeOptimization}
    defaults = {name: section.model_construct().model_dump(mode="json") for name, section in sections.items()}
    return dict(flatten(defaults)) | values_of(recipe)


def was_idle(key: str, layers: list[Layer], whole: Recipe) -> bool:
    recipe = so_far(layers, whole)
    if recipe is None:
        return False
    return key in idle_keys(recipe, method_class(recipe.method.name) if names_method(layers) else Method)
