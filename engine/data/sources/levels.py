"""Which level of nested folders names the classes."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ...errors import UserError
from ..text import bullets, is_one_to_one

# The folders that lead from a split to its images, with the number of images in each.
Nesting = Counter[tuple[str, ...]]
SHOWN_NAMES = 4


def class_level(root: Path, splits: Sequence[Nesting], wanted: int | None) -> int:
    """Counted from 1. Raises if two levels would both do, as with `session/object/` or `animal/breed/`."""
    levels = range(1, max(len(folders) for split in splits for folders in split) + 1)
    if wanted is not None:
        if wanted not in levels:
            raise UserError(
                f"`data.class_level` or `--class-level` is {wanted}, but {root} has these levels of folders:"
                + described(splits, levels)
            )
        return wanted
    varying = [level for level in levels if len(names_at(splits, level)) > 1]
    fitting = [level for level in varying if could_be_classes(splits, level)]
    if rivals := [level for level in fitting[1:] if not group_alike(splits, fitting[0], level)]:
        raise UserError(
            f"The classes of {root} could be the folders at more than one level. Choose it with `data.class_level` "
            f"or `--class-level`:{described(splits, [fitting[0], *rivals])}"
        )
    return next(iter(fitting or varying), 1)


def names_at(splits: Sequence[Nesting], level: int) -> set[str]:
    return {folders[level - 1] for split in splits for folders in split if len(folders) >= level}


def could_be_classes(splits: Sequence[Nesting], level: int) -> bool:
    """Most images lie this deep, and the splits have most of the level's names in common."""
    for split in splits:
        if 2 * sum(count for folders, count in split.items() if len(folders) >= level) <= split.total():
            return False
    names = [names_at([split], level) for split in splits]
    return 2 * len(set.intersection(*names)) > min(map(len, names))


def group_alike(splits: Sequence[Nesting], upper: int, lower: int) -> bool:
    deep = (folders for split in splits for folders in split if len(folders) >= lower)
    return is_one_to_one((folders[upper - 1], folders[lower - 1]) for folders in deep)


def described(splits: Sequence[Nesting], levels: Sequence[int]) -> str:
    names = {level: sorted(names_at(splits, level)) for level in levels}
    return bullets(
        f"level {level}: {', '.join(found[:SHOWN_NAMES])} ({len(found)} in all)" for level, found in names.items()
    )
