"""What a recipe's fields declare about themselves, such as `Later` and `Search`."""

from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

from ..recipe import Later


def marked_keys(section: BaseModel, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each dotted key with each of its annotations."""
    for name, field in type(section).model_fields.items():
        for mark in field.metadata:
            yield prefix + name, mark
        if isinstance(inner := getattr(section, name), BaseModel):
            yield from marked_keys(inner, f"{prefix}{name}.")


def later_keys(recipe: BaseModel) -> list[str]:
    """Patterns for the keys that do not act in the first task."""
    return [pattern for key, mark in marked_keys(recipe) if mark is Later for pattern in (key, f"{key}.*")]
