"""Classes that a recipe names by import path: `file.py:Class` or `package.module:Class`."""

import hashlib
import importlib
import sys
import traceback
from contextlib import suppress
from importlib.util import cache_from_source
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from ..errors import UserError, described, suggestion
from ..models.foreign import TIMM
from ..runtime.files import typed_path
from .limits import require_path
from .live_classes import live_class
from .neighbours import is_library, neighbours

T = TypeVar("T")

imported_sources: dict[str, tuple[Path, bytes]] = {}  # each neighbour as it was last imported, by module name
added_folders: set[str] = set()  # to `sys.path`


def is_import_path(name: object) -> bool:
    return isinstance(name, str) and ":" in name and not name.startswith(TIMM)


def anchored(key: str, name: str, folder: Path) -> str:
    """With a file's path made absolute, so that a saved recipe means the same from any working directory."""
    place, _, attribute = name.rpartition(":")
    require_path(key, place)
    return f"{(folder / typed_path(place)).resolve()}:{attribute}" if place.endswith(".py") else name


def imported_class(key: str, name: str, base: type[T]) -> type[T]:
    """The subclass of `base` that the recipe key `key` names."""
    found: Any = live_class(key, name)
    if found is None:
        place, _, attribute = name.rpartition(":")
        module = imported_module(key, place)
        if not hasattr(module, attribute):
            classes = [label for label, value in vars(module).items() if is_subclass(value, base)]
            raise UserError(f"{key}: {place} has no class '{attribute}'. {suggestion(attribute, classes)}")
        found = getattr(module, attribute)
    if not is_subclass(found, base):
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
    source, beside = path.read_bytes(), {name: (file, file.read_bytes()) for name, file in neighbours(path).items()}
    content = b"".join([bytes(path), source, *(text for _, text in beside.values())])
    name = f"{path.stem.replace('.', '_')}_{hashlib.sha256(content).hexdigest()[:8]}"
    if name not in sys.modules:
        make_importable(str(path.parent))
        forget_outdated(beside)
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        try:
            exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def make_importable(folder: str) -> None:
    """A file may import its neighbours, as a script may. They come after libraries, and before other files' ones."""
    if folder not in sys.path:
        sys.path.append(folder)
        added_folders.add(folder)
    sys.path.sort(key=lambda entry: (entry in added_folders, entry in added_folders - {folder}))
    importlib.invalidate_caches()


def forget_outdated(beside: dict[str, tuple[Path, bytes]]) -> None:
    """So that the neighbours that are imported are those in the digest: as they are now, and not another folder's."""
    if any(imported_sources.get(name, now) != now for name, now in beside.items()):
        for name, (file, _) in beside.items():
            if not is_library(name, getattr(sys.modules.get(name), "__file__", None) or file):
                sys.modules.pop(name, None)
            with suppress(OSError):  # bytecode passes for current after an edit within the same second
                Path(cache_from_source(str(file))).unlink()
    imported_sources.update(beside)


def line_in(file: str, error: Exception) -> str:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    return f" at line {lines[-1]}" if lines else ""
