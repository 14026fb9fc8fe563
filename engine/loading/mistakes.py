"""Why a recipe is not valid, in the keys that the user wrote."""

from collections.abc import Iterator
from dataclasses import fields
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from ..errors import suggestion
from ..kernels.augment import View
from ..recipe import Recipe
from .limits import shortened

MAX_PROBLEMS = 10


def explain_missing_method(tree: dict[str, Any]) -> str:
    if strays := [key for key in tree if key not in Recipe.model_fields]:
        return no_such_key(strays[0], ["extends", *keys_of(Recipe)])
    if not isinstance(tree.get("method", {}), dict):
        return not_a_section("method", tree["method"], ["method.name"])
    return "the recipe needs a method.name. One that has `extends: c100_podnet` inherits it."


def explain_all(error: ValidationError, tree: dict[str, Any], schema: type[BaseModel]) -> str:
    keys = ["extends", *keys_of(schema)]
    if isinstance(tree.get("views"), dict):
        keys += [f"views.{view}.{field.name}" for view in tree["views"] for field in fields(View)]
    # A value that fits no side of a union fails once per side; the first says enough.
    problems = {key_of(problem, tree): problem for problem in reversed(error.errors())}
    return "\n".join(explain(key, problem, keys) for key, problem in [*problems.items()][-MAX_PROBLEMS:])


def keys_of(section: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield prefix + name
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                yield from keys_of(kind, f"{prefix}{name}.")


def key_of(problem: ErrorDetails, tree: Any) -> str:
    """The dotted key that the user wrote, without the names of types that pydantic adds."""
    path = []
    for part in problem["loc"]:
        if isinstance(tree, dict) and part in tree:
            path.append(str(part))
            tree = tree[part]
    while is_unknown_key(problem) and isinstance(tree, dict) and tree:
        part, tree = next(iter(tree.items()))
        path.append(str(part))
    return ".".join(path)


def is_unknown_key(problem: ErrorDetails) -> bool:
    return problem["type"] in ("extra_forbidden", "unexpected_keyword_argument")


def no_such_key(key: str, keys: list[str]) -> str:
    key = shortened(key)
    misplaced = [known for known in keys if known.rpartition(".")[2] == key.rpartition(".")[2]]
    return f"there is no recipe key '{key}'. {suggestion(key, misplaced or keys)}"


def not_a_section(key: str, value: Any, keys: list[str]) -> str:
    inner = [known for known in keys if known.startswith(f"{key}.")]
    return f"{key}={shortened(repr(value))} is impossible: it is a section, with keys such as {', '.join(inner[:3])}"


def explain(key: str, problem: ErrorDetails, keys: list[str]) -> str:
    if is_unknown_key(problem):
        return no_such_key(key, keys)
    if problem["type"] == "model_type":
        return not_a_section(key, problem["input"], keys)
    if problem["type"] == "value_error":
        return f"{key}: {problem['ctx']['error']}".removeprefix(": ")
    return f"{key}={shortened(repr(problem['input']))} is impossible: {problem['msg'].replace('Input', 'it', 1)}"
