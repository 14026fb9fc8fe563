"""Where recipe files are, and how YAML is read."""

import re
from copy import deepcopy
from functools import lru_cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events

from ..errors import UserError, suggestion
from ..runtime.files import typed_path
from .limits import MAX_FILE_BYTES, VALUE_CHARACTERS, require_modest, require_path, require_within, shortened

SHIPPED = Path(str(files("onward.recipes")))
NO_BREAK_SPACE = re.compile(rb"^[ -]*+([\w.]++:)?\xc2\xa0", re.MULTILINE)  # YAML takes it for part of a word


class Unreadable(UserError):
    """The text is not YAML."""


def shipped_recipes() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.yaml"))


def is_shipped(path: Path) -> bool:
    return path in {shipped.resolve() for shipped in (SHIPPED / path.name, SHIPPED / path.parent.name / path.name)}


def locate(name: str, folder: Path, excluding: Path | None = None) -> Path:
    """A file relative to `folder`, else a shipped recipe."""
    require_path("recipe", name)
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
        with path.open("rb") as file:
            text = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error}") from None
    if found := NO_BREAK_SPACE.search(text):
        line = text.count(b"\n", 0, found.end()) + 1
        raise Unreadable(f"{path} has a no-break space in line {line}, as text from a web page may: type a plain space")
    return parse_yaml(text, str(path))


def parse_yaml(text: str | bytes, source: str) -> Any:
    if len(text) > MAX_FILE_BYTES:
        raise UserError(f"{source} is larger than the limit of {MAX_FILE_BYTES:,} bytes: is it a recipe?")
    return deepcopy(parsed_once(text, source))


@lru_cache(maxsize=128)  # a sweep reads the same files for each of its runs
def parsed_once(text: str | bytes, source: str) -> Any:
    try:
        require_bounded_aliases(text, source)
        tree = YAML(typ="safe").load(text)
    except UserError:
        raise
    except Exception as error:  # a bad tag, date, key or version each raises its own kind
        raise Unreadable(f"cannot read {source}: {shortened(str(error), 1000)}") from None
    require_modest(tree, source)
    return tree


def require_bounded_aliases(text: str | bytes, source: str) -> None:
    """Counts values as the text is scanned, because loading it already expands `<<: *alias`."""
    values = 0
    sizes: dict[str | None, int] = {}  # by anchor
    unclosed: list[tuple[str | None, int]] = []  # each open list's or section's anchor, and the values before it
    for event in YAML(typ="safe").parse(text):
        if isinstance(event, events.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in unclosed):
                line = event.start_mark.line + 1
                raise UserError(f"{source} contains itself: remove the alias *{event.anchor} in line {line}")
            values += sizes.get(event.anchor, 1)
        elif isinstance(event, events.ScalarEvent):
            sizes[event.anchor] = 1 + len(event.value) // VALUE_CHARACTERS
            values += sizes[event.anchor]
        elif isinstance(event, events.CollectionStartEvent):
            unclosed.append((event.anchor, values))
            values += 1
        elif isinstance(event, events.CollectionEndEvent):
            anchor, before = unclosed.pop()
            sizes[anchor] = values - before
        require_within(source, values, len(unclosed))
