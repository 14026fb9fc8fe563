"""Classes that a recipe names by import path: `file.py:Class` or `package.module:Class`."""

import ast
import hashlib
import importlib
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from ..errors import UserError, described, suggestion
from ..models.foreign import TIMM
from ..runtime.files import typed_path

T = TypeVar("T")


def is_import_path(name: object) -> bool:
    return isinstance(name, str) and ":" in name and not name.startswith(TIMM)


def anchored(name: str, folder: Path) -> str:
    """With a file's path made absolute, so that a saved recipe means the same from any working directory."""
    place, _, attribute = name.rpartition(":")
    return f"{(folder / typed_path(place)).resolve()}:{attribute}" if place.endswith(".py") else name


def imported_class(key: str, name: str, base: type[T]) -> type[T]:
    """The subclass of `base` that the recipe key `key` names."""
    place, _, attribute = name.rpartition(":")
    module = imported_module(key, place)
    if not hasattr(module, attribute):
        classes = [label for label, value in vars(module).items() if is_subclass(value, base)]
        raise UserError(f"{key}: {place} has no class '{attribute}'. {suggestion(attribute, classes)}")
    if not is_subclass(found := getattr(module, attribute), base):
        raise UserError(f"{key}: {name} must be a subclass of {base.__module__}.{base.__name__}")
    return found


def options_class(owner: type, base: type[T]) -> type[T]:
    """The class's own recipe keys, if it has any."""
    if not is_subclass(options := getattr(owner, "Options", base), base):
        raise UserError(f"{owner.__name__}.Options must be a subclass of {base.__module__}.{base.__name__}")
    return options


def is_subclass(value: object, base: type) -> bool:
    return isinstance(value, type) and issubclass(value, base)


def imported_module(key: str, place: str) -> ModuleType:
    if place.endswith(".py") and not Path(place).is_file():
        raise UserError(
            f"{key}: there is no file {place}. A path is relative to the recipe file that gives it, or in an override "
            "to the working directory."
        )
    try:
        return module_of_file(Path(place)) if place.endswith(".py") else importlib.import_module(place)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{place}.".startswith(f"{error.name}."):
            raise UserError(
                f"{key}: there is no module '{place}'. Install it, put it on PYTHONPATH, or name its file, as in "
                "mine.py:Class."
            ) from None
        raise UserError(f"{key}: importing {place} failed{line_in(place, error)}: {described(error)}") from None


def module_of_file(path: Path) -> ModuleType:
    # Named by its content too, so that a notebook sees an edit.
    source = path.read_bytes()
    name = f"{path.stem.replace('.', '_')}_{hashlib.sha256(bytes(path) + source).hexdigest()[:8]}"
    if name not in sys.modules:
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # it may import its neighbours, as a script may
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        try:
            exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def line_in(file: str, error: Exception) -> str:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    return f" at line {lines[-1]}" if lines else ""


def code_digest(*names: Any) -> str | None:
    """Of the files that hold the user's classes among these, as they are now, without their comments and layout."""
    files = [imported_module(name, name.rpartition(":")[0]).__file__ for name in names if is_import_path(name)]
    if not files:
        return None
    code = [ast.unparse(ast.parse(Path(file).read_bytes())) for file in files if file and file.endswith(".py")]
    return "sha-" + hashlib.sha256("".join(code).encode()).hexdigest()[:8]  # YAML could take bare hex for a number
