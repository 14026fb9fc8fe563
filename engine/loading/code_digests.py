"""A digest of the user's own code, which changes with an edit but not with comments or layout."""

import ast
import dataclasses
import dis
import hashlib
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import Enum
from functools import cached_property, partial
from itertools import islice
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from pydantic import BaseModel
from torch import Tensor

from .live_classes import live_class
from .neighbours import is_library, neighbours, syntax_of
from .user_code import imported_module, is_import_path

CONSTANTS = type(None), int, float, complex, str, bytes, range, PurePath, Enum, np.generic
# Containers as they were first seen, by id. A list that a method appends to must not pass for an edit.
first_seen: dict[int, tuple[object, list[Any]]] = {}


def code_digest(*names: Any) -> str | None:
    """Of the user's classes among these names, as they are now."""
    if not (own := [name for name in names if is_import_path(name)]):
        return None
    return digest_of(part for name in own for part in code_of(name))


def format_1_code_digest(*names: Any) -> str:
    """As run folders of format 1 have it: of each class's own file, without the files that it imports."""
    return digest_of(part for name in names if is_import_path(name) for part in islice(code_of(name), 1))


def digest_of(code: Iterable[str]) -> str:
    text = "".join(code).encode(errors="replace")
    return "sha-" + hashlib.sha256(text).hexdigest()[:8]  # YAML could take hex alone for a number


def code_of(name: str) -> Iterator[str]:
    if (kind := live_class("code_digest", name)) is not None:
        return meaning(kind, {})
    place = name.rpartition(":")[0]
    return source_of(imported_module(name, place), "" if place.endswith(".py") else place)


def source_of(module: ModuleType, name: str) -> Iterator[str]:
    if module.__file__ and module.__file__.endswith(".py"):
        for file in Path(module.__file__), *neighbours(Path(module.__file__), name).values():
            yield ast.unparse(syntax_of(file))


def is_users(module: str | None) -> bool:
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    if module == "__main__" or not file:
        return (module or "").partition(".")[0] not in sys.stdlib_module_names
    return not is_library(module or "", file)


def meaning(value: Any, seen: dict[int, object]) -> Iterator[str]:
    """A class and all of the user's that it refers to, read from bytecode, since a notebook keeps no source."""
    if isinstance(value, CONSTANTS):
        yield f"{value!r},"
    elif isinstance(value, ModuleType):
        yield value.__name__
        if value.__name__ != "__main__" and getattr(value, "__file__", None) and is_users(value.__name__):
            yield from source_of(value, value.__name__)
    elif isinstance(value, tuple) or id(value) not in seen:  # whether equal tuples are one object is up to Python
        seen[id(value)] = value
        yield f"{getattr(value, '__qualname__', type(value).__qualname__)}("
        for part in parts_of(value):
            yield from meaning(part, seen)
        yield ")"


def parts_of(value: Any) -> list[Any]:
    match value:
        case type() if is_users(value.__module__):
            return parts_of_class(value)
        case type():
            return []
        case FunctionType() if is_users(value.__globals__.get("__name__")):
            return parts_of_function(value)
        case FunctionType():
            return [getattr(value, "__wrapped__", None)]  # under a library's decorator
        case CodeType():
            steps = [step for step in dis.get_instructions(value) if step.opname != "NOP"]
            return [part for step in steps for part in (step.opname, step.argval)]
        case staticmethod() | classmethod() | MethodType():
            return [value.__func__]
        case property():
            return [value.fget, value.fset]
        case cached_property():
            return [value.func]
        case partial():
            return [value.func, value.args, *value.keywords.items()]
        case tuple():
            return [*value]
        case frozenset():
            return sorted(value, key=repr)
    if id(value) not in first_seen and (contents := contents_of(value)) is not None:
        first_seen[id(value)] = value, contents
    return [*first_seen.get(id(value), (value, []))[1], getattr(value, "__wrapped__", None)]


def contents_of(value: Any) -> list[Any] | None:
    """Of an object that holds settings and may change."""
    if isinstance(value, dict):
        return [*value.items()]
    if isinstance(value, list | set):
        return [*value] if isinstance(value, list) else sorted(value, key=repr)
    if isinstance(value, np.ndarray | Tensor):
        return [repr(value)]
    if isinstance(value, SimpleNamespace | BaseModel) or dataclasses.is_dataclass(value):
        return [type(value), *getattr(value, "__dict__", {}).items()]
    return None


def parts_of_class(kind: type) -> list[Any]:
    if issubclass(kind, BaseModel):
        defaults = [(name, field.default, field.default_factory) for name, field in kind.model_fields.items()]
    else:
        defaults = []
    members = [(name, member) for name, member in vars(kind).items() if is_written(name, member)]
    return [*kind.__bases__, *members, *defaults]


def is_written(name: str, member: object) -> bool:
    """Whether a member stands in the class's text, and was not added by Python or a library."""
    if name.startswith("__") or name in ("_abc_impl", "model_config", "model_fields", "model_computed_fields"):
        return isinstance(member, FunctionType) and is_users(member.__module__)
    return True


def parts_of_function(function: FunctionType) -> list[Any]:
    steps = [*all_instructions(function.__code__)]
    # A variable that the function itself assigns is state, and not a setting.
    assigned = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    read = {step.argval: function.__globals__.get(step.argval) for step in steps if step.opname == "LOAD_GLOBAL"}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # a variable that has no value yet
            read[name] = cell.cell_contents
    settings = [value for name, value in read.items() if name not in assigned]
    return [function.__code__, function.__defaults__, *(function.__kwdefaults__ or {}).items(), *settings]


def all_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    for step in dis.get_instructions(code):
        yield step
        if isinstance(step.argval, CodeType):
            yield from all_instructions(step.argval)
