"""How large a recipe and its values may be. docs/limits.md states these figures."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import PurePath
from typing import Any

from ..errors import UserError
from .differences import flatten

MAX_FILE_BYTES = 1_000_000
MAX_VALUES = 50_000  # with every alias written out
VALUE_CHARACTERS = 200  # a longer text counts as several values
MAX_DEPTH = 20
MAX_FILES = 100  # that one recipe extends, counted each time they are named
MAX_NAME_BYTES, MAX_PATH_BYTES = 240, 3_000  # Linux allows 255 and 4,095, and Onward adds to a path

MAX_INTEGER = 2**63 - 1
FP32_RANGE = 1.2e-38, 3.4e38
MAX_SIZES = {
    "model.width": 1024,
    "model.arguments.depth*": 1000,
    "model.arguments.layers": 1000,
    "model.arguments.*_dim*": 65_536,
    "model.arguments.*_size": 65_536,
    "memory.total": 100_000_000,
    "scenario.tasks": 100_000,
    "train.first_task_length": 1000,
    "*[._]epochs": 1_000_000,
    "*.batch_size": 65_536,
    "*.micro_batches": 65_536,
    "method.proxies": 1000,
    "method.projector.depth": 100,
    "method.projector.*": 65_536,
    "framework.projector_width": 65_536,
    "views.*.padding": 1024,
    "views.*.blur_window": 2047,
}
MIN_SIZES = {"views.*.center_fraction": 0.01}
PATHS = "out", "continue_from", "data.root", "data.classes", "model.weights", "evaluation.transfer"


def shortened(text: str, length: int = 80) -> str:
    return text if len(text) <= length else f"{text[:length]}..."


def require_modest(tree: Any, source: str) -> None:
    """Call this before anything else walks the tree, which may contain itself or repeat its parts without end."""
    pending, values = [(tree, 0)], 0
    while pending:
        value, depth = pending.pop()
        values += 1 + (len(value) // VALUE_CHARACTERS if isinstance(value, str) else 0)
        require_within(source, values, depth)
        if isinstance(value, str) and "\0" in value:
            raise UserError(f"{source} has a NUL character in {shortened(value)!r}: remove it")
        if isinstance(value, int) and abs(value) > MAX_INTEGER:
            raise UserError(f"{source} has a whole number beyond the limit of {MAX_INTEGER:,}: lower it")
        if isinstance(value, Mapping | list | tuple):
            parts = [*value, *value.values()] if isinstance(value, Mapping) else value
            pending += [(part, depth + 1) for part in parts]


def require_within(source: str, values: int, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise UserError(
            f"{source} is nested more deeply than the limit of {MAX_DEPTH} levels: look for stray brackets, or for a "
            "section that contains itself"
        )
    if values > MAX_VALUES:
        raise UserError(
            f"{source} has more than the limit of {MAX_VALUES:,} values once its repeated parts are written out: "
            "use fewer aliases, or shorter lists"
        )


def require_path(key: str, path: str) -> None:
    """A path that the file system can be asked about."""
    require_modest(path, key)
    whole, *names = (len(text.encode(errors="replace")) for text in (path, *PurePath(path).parts))
    if whole > MAX_PATH_BYTES or max(names, default=0) > MAX_NAME_BYTES:
        raise UserError(
            f"{key}={shortened(path)} is too long. The limit is {MAX_NAME_BYTES} bytes for a file's or folder's name, "
            f"and {MAX_PATH_BYTES:,} for the path: choose a shorter one"
        )


def require_sensible_values(keys: Mapping[str, Any]) -> None:
    """Of a resolved recipe, in which numbers that were typed as text have become numbers."""
    for key, values in flatten(keys):
        for value in values if isinstance(values, list | tuple) else [values]:
            if isinstance(value, dict):
                require_sensible_values({key: value})
            elif isinstance(value, str) and key in PATHS:
                require_path(key, value)
            elif isinstance(value, int | float) and value:
                require_sensible_number(key, value)


def require_sensible_number(key: str, value: float) -> None:
    smallest, largest = FP32_RANGE
    if not smallest <= abs(value) <= largest:
        raise UserError(f"{key}={value} does not fit in fp32: give 0, or a size from {smallest} to {largest}")
    maximum = MAX_INTEGER if isinstance(value, int) else largest
    if value > (limit := next((size for pattern, size in MAX_SIZES.items() if fnmatchcase(key, pattern)), maximum)):
        raise UserError(f"{key}={value} is above the limit of {limit:,}: lower it")
    for pattern, minimum in MIN_SIZES.items():
        if value < minimum and fnmatchcase(key, pattern):
            raise UserError(f"{key}={value} is below the limit of {minimum}: raise it")
