"""From YAML files, `extends:` and `key=value` overrides to a validated `Recipe`."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from importlib.resources import files
from pathlib import Path
from typing import IO, Any

from pydantic import ValidationError, create_model
from ruamel.yaml import YAML, YAMLError

from ..errors import UserError, suggestion
from ..recipe import MethodOptions, Model, Recipe
from ..runtime.files import replacing, typed_path
from .classes import backbone_options, method_class
from .differences import INCIDENTAL_KEYS
from .mistakes import explain_all, explain_missing_method
from .user_code import anchored, code_digest, is_import_path, options_class

Tree = dict[str, Any]
Overrides = Sequence[str] | Mapping[str, Any]

SHIPPED = Path(str(files("onward.recipes")))
PATH_KEYS = {"out", "data.root"}  # taken as typed: `out=1.10` is a folder, not a number
CODE_KEYS = ("method", "name"), ("model", "backbone")


def shipped_recipes() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.yaml"))


def load_recipe(name: str | Path, overrides: Overrides = ()) -> Recipe:
    """Read a recipe file, or the shipped recipe of that name, and apply the overrides in order."""
    path = locate(str(name), Path())
    recipe = validate(reduce(merge, [*file_layers(path), *override_layers(overrides)], {}))
    if recipe.out is None:
        recipe = recipe.model_copy(update={"out": f"runs/{path.stem}-{digest(recipe)}"})
    return recipe


def digest(recipe: Recipe) -> str:
    """Of the experiment. Keys at their defaults do not count, so that a new key renames no run."""
    incidental = reduce(merge, (nest(key, True) for key in INCIDENTAL_KEYS))
    keys = recipe.model_dump(mode="json", exclude=incidental, exclude_defaults=True)
    keys = {key: value for key, value in keys.items() if value or key not in incidental}  # sections that this emptied
    return hashlib.sha256(json.dumps(keys, sort_keys=True).encode()).hexdigest()[:6]


def override(recipe: Recipe, overrides: Overrides) -> Recipe:
    keys = recipe.model_dump(mode="json", exclude={"code_digest"})
    return validate(reduce(merge, override_layers(overrides), keys))


def present_code(recipe: Recipe) -> str | None:
    """The digest of its own method and backbone as their files are now, whatever `code_digest` says."""
    return code_digest(recipe.method.name, recipe.model.backbone)


def write_recipe(path: Path, recipe: Recipe) -> None:
    with replacing(path) as file:
        dump_recipe(recipe, file)


def dump_recipe(recipe: Recipe, file: IO) -> None:
    yaml = YAML()
    yaml.default_flow_style = None
    yaml.dump(recipe.model_dump(mode="json"), file)


def locate(name: str, folder: Path, excluding: Path | None = None) -> Path:
    """A file relative to `folder`, else a shipped recipe."""
    typed = typed_path(name)
    for path in (folder / typed, folder / f"{typed}.yaml", SHIPPED / typed, SHIPPED / f"{typed}.yaml"):
        if path.is_file() and path.resolve() != excluding:
            return path.resolve()
    hint = suggestion(typed.stem, recipes_near(folder))
    raise UserError(f"'{name}' is neither a recipe file nor a shipped recipe. {hint}")


def recipes_near(folder: Path) -> list[str]:
    return [*(path.stem for path in folder.glob("*.yaml")), *shipped_recipes()]


def read_yaml(path: Path) -> Any:
    try:
        return YAML(typ="safe").load(path.read_bytes())
    except (OSError, ValueError, YAMLError) as error:  # a ValueError is a date that does not exist
        raise UserError(f"cannot read {path}: {error}") from None


def file_layers(path: Path, children: tuple[Path, ...] = ()) -> Iterator[Tree]:
    """The file's ancestors, then the file."""
    if path in children:
        raise UserError(f"recipes extend each other in a circle: {' -> '.join(p.name for p in (*children, path))}")
    tree = read_yaml(path)
    if not isinstance(tree, dict):
        raise UserError(f"the recipe {path} must hold `key: value` lines")
    if tree.keys() & {"recipes", "groups"}:
        raise UserError(f"{path} is a sweep: give it to `onward sweep`, which only checks it with --dry-run")
    parents = tree.pop("extends", [])
    for parent in parents if isinstance(parents, list) else [parents]:
        yield from file_layers(locate(str(parent), path.parent, excluding=path), (*children, path))
    yield from layers_of(tree.items(), path.parent)


def override_layers(overrides: Overrides) -> list[Tree]:
    return layers_of(overrides.items() if isinstance(overrides, Mapping) else map(parse_override, overrides), Path())


def layers_of(items: Iterable[tuple[Any, Any]], folder: Path) -> list[Tree]:
    """A new method or backbone is named first, so that it drops inherited keys, and none of those beside it."""
    nested = (nest(str(key), str(value) if isinstance(value, Path) else value) for key, value in items)
    layers = [with_anchored_code(layer, folder) for layer in nested]
    names = {
        section: {key: name}
        for layer in layers
        for section, key in CODE_KEYS
        if (name := value_at(layer, section, key))
    }
    return [names, *layers]


def with_anchored_code(layer: Tree, folder: Path) -> Tree:
    for section, key in CODE_KEYS:
        if is_import_path(name := value_at(layer, section, key)):
            layer = layer | {section: layer[section] | {key: anchored(name, folder)}}
    return layer


def value_at(tree: Tree, section: str, key: str) -> Any:
    return tree[section].get(key) if isinstance(tree.get(section), dict) else None


def parse_override(typed: str) -> tuple[str, Any]:
    key, equals, text = typed.partition("=")
    if not equals or not text:
        raise UserError(f"the override '{typed}' must read key=value, for example train.epochs=10")
    try:
        return key, text if key in PATH_KEYS and text[0] != "[" else YAML(typ="safe").load(text)
    except (ValueError, YAMLError):
        hint = "a list reads [1,2,3], with no spaces or in quotes"
        raise UserError(f"{key}: cannot read the value '{text}'; {hint}") from None


def nest(dotted_key: str, value: Any) -> Tree:
    return reduce(lambda inner, key: {key: inner}, reversed(dotted_key.split(".")), value)


def merge(base: Tree, layer: Tree, section: str = "") -> Tree:
    if section == "method" and layer.get("name", base.get("name")) != base.get("name"):
        base = {}
    if section == "model" and layer.get("backbone", base.get("backbone")) != base.get("backbone"):
        base = {key: value for key, value in base.items() if key in Model.model_fields}
    if section == "memory" and (layer.get("per_class") is not None or layer.get("total") is not None):
        base = base | {"per_class": None, "total": None}
    merged = dict(base)
    for key, value in layer.items():
        both_sections = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = merge(base[key], value, key) if both_sections else value
    return merged


def validate(tree: Tree) -> Recipe:
    name, backbone = (value_at(tree, *key) for key in CODE_KEYS)
    if name is None:
        raise UserError(explain_missing_method(tree))
    method = options_class(method_class(str(name)), MethodOptions)
    model = Model if backbone is None else backbone_options(str(backbone))
    if tree.get("code_digest") is None:
        tree = tree | {"code_digest": code_digest(name, backbone)}
    views = tree.get("views")
    if isinstance(views, dict) and all(isinstance(views.get(view), dict) for view in ("first", "second")):
        tree = merge(tree, {"views": {"second": views["first"] | views["second"]}})
    schema = create_model("Recipe", __base__=Recipe, method=(method, ...), model=(model, Model()))
    try:
        return schema.model_validate(tree)
    except ValidationError as error:
        raise UserError(explain_all(error, tree, schema)) from None
