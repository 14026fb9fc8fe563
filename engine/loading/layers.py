"""A recipe is made in layers: the files that it extends, its own keys, and then the overrides."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, reduce
from itertools import islice
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from ..errors import UserError
from ..recipe import Model
from .differences import flatten
from .limits import MAX_FILES, require_modest, require_within, shortened
from .live_classes import name_of
from .user_code import anchored, is_import_path
from .yaml_files import SHIPPED, Unreadable, is_shipped, locate, parse_yaml, read_yaml

Tree = dict[str, Any]
Overrides = Sequence[str] | Mapping[str, Any]

# Paths are taken as typed: `out=1.10` is a folder, not a number.
OPTIONAL_PATH_KEYS = {"continue_from", "model.weights"}
PATH_KEYS = {"out", "data.root", *OPTIONAL_PATH_KEYS}
CODE_KEYS = ("method", "name"), ("model", "backbone")
# Onward has written these into every resolved recipe, and no person would.
RESOLVED_KEYS = {"out", "seed", "trackers", "code_digest", "memory", "model", "views", "framework", "evaluation"}


@dataclass(frozen=True)
class Layer:
    """The keys of one file, or of one command."""

    entries: list[Tree]  # in the order that they apply
    onwards: Collection[str] = ()  # the keys that Onward shipped or wrote. The user chose the others

    def over(self, base: Tree) -> Tree:
        return reduce(merge, self.entries, base)

    @cached_property
    def keys(self) -> dict[str, Any]:
        """With dots."""
        return dict(flatten(self.over({})))

    @property
    def chosen(self) -> list[str]:
        return [key for key in self.keys if key not in self.onwards]


def stacked(layers: Iterable[Layer]) -> Tree:
    return reduce(lambda tree, layer: layer.over(tree), layers, {})


def recipe_layers(recipe: Path | Mapping[str, Any]) -> list[Layer]:
    if isinstance(recipe, Path):
        layers = file_layers(recipe, ())
    else:
        require_modest(recipe, "the recipe")
        layers = tree_layers(dict(recipe), None, ())
    if len(found := [*islice(layers, MAX_FILES + 2)]) > MAX_FILES + 1:
        raise too_many_files()
    return found


def too_many_files() -> UserError:
    return UserError(f"the recipe extends more than the limit of {MAX_FILES} files, repeats included: name fewer")


def file_layers(path: Path, children: tuple[Path, ...]) -> Iterator[Layer]:
    if path in children:
        raise UserError(f"recipes extend each other in a circle: {' -> '.join(p.name for p in (*children, path))}")
    if len(children) > MAX_FILES:
        raise too_many_files()
    tree = read_yaml(path)
    if not isinstance(tree, dict):
        raise UserError(f"the recipe {path} must hold `key: value` lines")
    return tree_layers(tree, path, (*children, path))


def tree_layers(tree: Tree, path: Path | None, children: tuple[Path, ...]) -> Iterator[Layer]:
    """What the tree extends, then the tree. `path` is its file, if it has one."""
    if tree.keys() & {"recipes", "groups"}:
        raise UserError(f"{path or 'this'} is a sweep: give it to `onward sweep`, which only checks it with --dry-run")
    is_resolved = tree.keys() >= RESOLVED_KEYS and "extends" not in tree
    folder, parents = path.parent if path else Path(), pop_parents(tree)
    for parent in parents:
        yield from file_layers(locate(parent, folder, excluding=path), children)
    layer = Layer(entries_of(tree.items(), folder))
    is_onwards = is_resolved or (path and is_shipped(path))
    yield Layer(layer.entries, layer.keys if is_onwards else copied_keys(parents, layer.keys))


def pop_parents(tree: Tree) -> list[str]:
    parents = tree.pop("extends", None) or []
    return [*map(str, parents if isinstance(parents, list | tuple) else [parents])]


def copied_keys(parents: list[str], keys: dict[str, Any]) -> set[str]:
    """If this is a copy of a shipped file, with all its parents and keys, those keys that were left as they were."""
    return {
        key
        for its_parents, its_keys in shipped_files()
        if its_parents == parents and its_keys.keys() <= keys.keys()
        for key, value in its_keys.items()
        if keys[key] == value
    }


@cache
def shipped_files() -> list[tuple[list[str], dict[str, Any]]]:
    trees = [read_yaml(path) for path in (*SHIPPED.glob("*.yaml"), *SHIPPED.glob("parts/*.yaml"))]
    return [(pop_parents(tree), dict(flatten(tree))) for tree in trees]


def override_layer(overrides: Overrides) -> Layer:
    if isinstance(overrides, Mapping):
        require_modest(overrides, "the overrides")
        return Layer(entries_of(overrides.items(), Path()))
    typed = [overrides] if isinstance(overrides, str) else overrides
    return Layer(entries_of(map(parse_override, typed), Path()))


def parse_override(typed: str) -> tuple[str, Any]:
    key, equals, text = typed.partition("=")
    if not equals or not text:
        raise UserError(f"the override '{shortened(typed)}' must read key=value, for example train.epochs=10")
    source = f"the override of {shortened(key)}"
    require_modest(typed, source)
    if key in PATH_KEYS and text[0] != "[" and not (key in OPTIONAL_PATH_KEYS and text == "null"):
        return key, text
    try:
        return key, parse_yaml(text, source)
    except Unreadable:
        hint = "a list reads [1,2,3], with no spaces or in quotes"
        raise UserError(f"{shortened(key)}: cannot read the value '{shortened(text)}'; {hint}") from None


def entries_of(items: Iterable[tuple[Any, Any]], folder: Path) -> list[Tree]:
    """A new method or backbone is named first, so that it drops inherited keys, and none of those beside it."""
    entries = [with_named_code(nest(str(key), plain(value)), folder) for key, value in items]
    names = {
        section: {key: name}
        for entry in entries
        for section, key in CODE_KEYS
        if (name := value_at(entry, section, key))
    }
    return [names, *entries]


def plain(value: Any) -> Any:
    """A value from Python as YAML would give it."""
    if isinstance(value, Mapping):
        return {str(key): plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [plain(inner) for inner in value]
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return str(value) if isinstance(value, PurePath) else value


def with_named_code(entry: Tree, folder: Path) -> Tree:
    """With the user's method or backbone under a name that means the same from any working directory."""
    for section, key in CODE_KEYS:
        given = value_at(entry, section, key)
        if isinstance(given, type) or is_import_path(given):
            name = name_of(given) if isinstance(given, type) else anchored(f"{section}.{key}", given, folder)
            entry = entry | {section: entry[section] | {key: name}}
    return entry


def value_at(tree: Tree, section: str, key: str) -> Any:
    return tree[section].get(key) if isinstance(tree.get(section), dict) else None


def nest(dotted_key: str, value: Any) -> Tree:
    keys = dotted_key.split(".")
    require_within(f"the key {shortened(dotted_key)}", values=1, depth=len(keys))
    return reduce(lambda inner, key: {key: inner}, reversed(keys), value)


def merge(base: Tree, entry: Tree, section: str = "") -> Tree:
    if section == "method" and entry.get("name", base.get("name")) != base.get("name"):
        base = {}
    if section == "model" and entry.get("backbone", base.get("backbone")) != base.get("backbone"):
        base = {key: value for key, value in base.items() if key in Model.model_fields}
    if section == "memory" and (entry.get("per_class") is not None or entry.get("total") is not None):
        base = base | {"per_class": None, "total": None}
    merged = dict(base)
    for key, value in entry.items():
        both_sections = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = merge(base[key], value, key) if both_sections else value
    return merged
