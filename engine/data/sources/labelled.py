"""From a label and a split for each of a source's images to its listing."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from ...errors import UserError
from ..dataset import Listing, Reading
from ..decoding import Source, SourceSplit
from ..splits import TRAIN, choose_test
from ..text import tidy

logger = logging.getLogger("onward")

WHOLE_NUMBER = re.compile(r"[-+]?\d{1,18}")


def list_labelled(
    source: Source,
    labels: Sequence[str | None],
    splits: Sequence[str],
    reading: Reading,
    provenance: dict[str, Any],
    class_names: Sequence[str] | None = None,
) -> Listing[SourceSplit]:
    """`labels` and `splits` go by key. A held-out split whose labels are all None is left out."""
    members = defaultdict(list)
    for key, split in enumerate(splits):
        members[split].append(key)
    if TRAIN not in members:
        raise UserError(f"The data has no training images, only: {', '.join(members) or 'none at all'}.")
    held_out = [name for name, keys in members.items() if name != TRAIN and any(labels[key] for key in keys)]
    if unlabelled := [name for name in members if name != TRAIN and name not in held_out]:
        logger.warning(f"Leaving out the split '{unlabelled[0]}', which has no labels.")
    test = choose_test(held_out, reading.test_split)
    used = [members[name] for name in (TRAIN, test) if name]
    if missing := [key for keys in used for key in keys if not labels[key]]:
        raise UserError(
            f"{len(missing)} images have no label, such as {source.name(missing[0])}. Label or remove them."
        )
    names = list(class_names or in_label_order({str(labels[key]) for keys in used for key in keys}))
    label_of: dict[str | None, int] = {name: label for label, name in enumerate(names)}
    found = [
        SourceSplit(np.array(keys, np.int64), np.array([label_of[labels[key]] for key in keys], np.int64), source)
        for keys in used
    ]
    provenance = {**provenance, "test_split": {"made": False, "name": test}}
    return Listing(names, found[0], found[1] if test else None, provenance)


def in_label_order(names: Collection[str]) -> list[str]:
    """Whole numbers order as numbers, and other names as text."""
    are_numbers = all(WHOLE_NUMBER.fullmatch(name) for name in names)
    return sorted(names, key=lambda name: (int(name) if are_numbers else 0, name))


def distinct_names(names: Iterable[str]) -> list[str]:
    """ImageNet has two classes called "crane". They must not become one."""
    names = [tidy(name) for name in names]
    counts = Counter(names)
    return [f"{name} ({label})" if counts[name] > 1 else name for label, name in enumerate(names)]
