"""From YAML files, `extends:` and `key=value` overrides to a validated `Recipe`, and back."""

import hashlib
import json
from collections.abc import Mapping
from functools import reduce
from pathlib import Path
from typing import IO, Any

from ruamel.yaml import YAML

from ..errors import UserError
from ..recipe import Recipe
from ..runtime.files import replacing
from .code_digests import code_digest, format_1_code_digest
from .differences import INCIDENTAL_KEYS
from .in_vain import Verdict, judge, refuse
from .layers import Overrides, merge, nest, override_layer, parse_override, recipe_layers, stacked
from .limits import require_sensible_values
from .normalisation import own_normalisation
from .validation import validate
from .yaml_files import SHIPPED, locate, shipped_recipes

__all__ = [
    "SHIPPED",
    "Overrides",
    "RecipeSource",
    "dump_recipe",
    "experiment_digest",
    "load_and_judge",
    "load_recipe",
    "override",
    "parse_override",
    "present_code",
    "shipped_recipes",
    "validate",
    "write_recipe",
]

RecipeSource = str | Path | Mapping[str, Any]


def load_recipe(recipe: RecipeSource, overrides: Overrides = ()) -> Recipe:
    """Read a recipe, and apply the overrides in order. A key that the user set in vain is refused.

    `recipe` is a file, a shipped recipe's name, or a dict with the keys that a file would have.
    """
    resolved, verdict = load_and_judge(recipe, overrides)
    refuse(verdict.in_vain)
    return resolved


def load_and_judge(recipe: RecipeSource, overrides: Overrides = ()) -> tuple[Recipe, Verdict]:
    """As `load_recipe`, but the caller decides about keys that cannot act."""
    source = recipe if isinstance(recipe, Mapping) else locate(str(recipe), Path())
    layers = [*recipe_layers(source), override_layer(overrides)]
    tree = stacked(layers)
    resolved = validate(tree)
    require_sensible_values(saved_keys(resolved))
    if statistics := own_normalisation(resolved, layers):
        resolved = validate(merge(tree, {"data": statistics}))
    if resolved.out is None:
        name = source.stem if isinstance(source, Path) else "recipe"
        resolved = resolved.model_copy(update={"out": f"runs/{name}-{experiment_digest(resolved)}"})
    return resolved, judge(resolved, layers)


def saved_keys(recipe: Recipe) -> dict[str, Any]:
    try:
        return recipe.model_dump(mode="json")
    except ValueError as error:
        raise UserError(f"the recipe cannot be saved ({error}): give only numbers, text, lists and dicts") from None


def experiment_digest(recipe: Recipe) -> str:
    """Keys at their defaults do not count, so that a new key renames no run."""
    incidental = reduce(merge, (nest(key, True) for key in INCIDENTAL_KEYS))
    keys = recipe.model_dump(mode="json", exclude=incidental, exclude_defaults=True)
    keys = {key: value for key, value in keys.items() if value or key not in incidental}  # sections that this emptied
    return hashlib.sha256(json.dumps(keys, sort_keys=True).encode()).hexdigest()[:6]


def override(recipe: Recipe, overrides: Overrides) -> Recipe:
    """Onward's own changes to a recipe. They may be in vain, and they leave the normalisation as it is."""
    return validate(override_layer(overrides).over(recipe.model_dump(mode="json", exclude={"code_digest"})))


def present_code(recipe: Recipe) -> str | None:
    """The digest of its own method and backbone as they are now, of the same kind as `code_digest`."""
    names = recipe.method.name, recipe.model.backbone
    return recipe.code_digest if recipe.code_digest == format_1_code_digest(*names) else code_digest(*names)


def write_recipe(path: Path, recipe: Recipe) -> None:
    with replacing(path) as file:
        dump_recipe(recipe, file)


def dump_recipe(recipe: Recipe, file: IO) -> None:
    yaml = YAML()
    yaml.default_flow_style = None
    yaml.dump(recipe.model_dump(mode="json"), file)
