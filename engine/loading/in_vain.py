"""Which of the keys that cannot act are the user's mistake, as opposed to inherited or made idle afterwards."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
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

CUTTING_KEYS = "scenario.", "data.root", "data.classes"  # they decide what the tasks are


@dataclass(frozen=True)
class Verdict:
    """On the keys that the user set."""

    acting: set[str]
    in_vain: dict[str, str]  # the message for each
    if_one_task: dict[str, str]  # those that are in vain too, should the data make only one task

    def on(self, tasks: int) -> "Verdict":
        """Once the data has shown how many tasks there are."""
        found = self.if_one_task if tasks == 1 else {}
        return Verdict(self.acting - found.keys(), self.in_vain | found, {})


def no_effect(key: str, value: Any, why: str) -> str:
    return f"{key}={shortened(dumps(value))} can have no effect: {why}"


def refuse(in_vain: Mapping[str, str]) -> None:
    if in_vain:
        raise UserError("\n".join(in_vain.values()))


def judge(recipe: Recipe, layers: list[Layer]) -> Verdict:
    method = method_class(recipe.method.name)
    values, idle = values_of(recipe), idle_keys(recipe, method)
    chosen = [(index, key) for index, layer in enumerate(layers) for key in layer.chosen]
    last_set = {key: index for index, layer in enumerate(layers) for key in layer.keys}
    after = cache(lambda count: values_after(layers[:count], recipe))
    changed = [
        key
        for index, key in chosen
        if not is_switched_off(key, values.get(key))
        and values[key] == after(index + 1).get(key)
        and not values[key] == after(index).get(key) == after(0).get(key)  # a default that is merely written out
    ]
    in_vain = {
        key: no_effect(key, values[key], idle[key])
        for key in changed
        if key in idle and was_idle(key, layers[: last_set[key] + 1], recipe)
    }
    last_cut = max((index for key, index in last_set.items() if key.startswith(CUTTING_KEYS)), default=0)
    one_task = recipe.model_copy(update={"scenario": recipe.scenario.model_copy(update={"tasks": 1})})
    if_one_task = {
        key: no_effect(key, values[key], why)
        for key, why in (idle_keys(one_task, method) if changed else {}).items()
        if key in changed and key not in idle and last_set[key] >= last_cut and not key.startswith("scenario.")
    }
    return Verdict({key for _, key in chosen if key not in idle}, in_vain, if_one_task)


def is_switched_off(key: str, value: Any) -> bool:
    """To switch off what cannot act is no mistake. As an order, 0 is a seed."""
    return value in (None, [], "none") or (value == 0 and key != "scenario.order")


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
    method = type(whole.method).model_construct(name=whole.method.name)
    sections = {"method": method, "framework": Framework(), "evaluation.linear_probe": ProbeOptimization()}
    defaults = {name: section.model_dump(mode="json") for name, section in sections.items()}
    return dict(flatten(defaults)) | values_of(recipe)


def was_idle(key: str, layers: list[Layer], whole: Recipe) -> bool:
    recipe = so_far(layers, whole)
    if recipe is None:
        return False
    return key in idle_keys(recipe, method_class(recipe.method.name) if names_method(layers) else Method)
