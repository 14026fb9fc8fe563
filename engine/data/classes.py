"""From all that a source lists to a data set: choose the classes, order the samples, find a test split."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..errors import UserError, suggestion
from .dataset import Dataset, Listing, Reading, SplitT, digest
from .holdout import MADE_SPLIT, TEST_FRACTION, copied_from_training, count_copies, split_off
from .protocols import CLASS_LISTS
from .text import SHOWN_ITEMS, bullets, heading, local_path, read_lines, tidy

logger = logging.getLogger("onward")

HEADINGS = {"class", "classes", "classname", "label", "labels", "name", "category", "wnid", "synset"}


def assemble(listing: Listing[SplitT], classes: str | Path | int | None, reading: Reading) -> Dataset[SplitT]:
    names = choose_classes(listing.class_names, classes)
    chosen = {name: label for label, name in enumerate(names)}
    new_labels = np.array([chosen.get(name, -1) for name in listing.class_names], np.int64)
    train = in_class_order(listing.train, new_labels)
    provenance = dict(listing.provenance)
    if listing.test is None:
        train, test = split_off(train, names)
        provenance["test_split"] = MADE_SPLIT
        logger.warning(
            f"The data has no labelled test split, so {TEST_FRACTION:.0%} of each class is held out as one: "
            f"{len(test):,} images, the same on every run."
        )
    else:
        test = in_class_order(listing.test, new_labels)
        # Shards keep the split that was made for them, though two files may have come out as the same bytes.
        is_made = provenance["test_split"]["made"]
        if is_made and not reading.allow_test_copies and (copied := copied_from_training(train, test)).any():
            logger.warning(f"Leaving out {copied.sum():,} held-out images that are copies of training images.")
            test = test.take(np.flatnonzero(~copied))
    if not reading.may_lack_classes:
        require_every_class(names, train.labels, test.labels, reading.optional_training)
    provenance |= {
        "scored_on": "test",
        "images": {"train": len(train), "test": len(test)},
        "test_copies": count_copies(train, test, reading.allow_test_copies),
        "fingerprint": digest(names, train.labels, train.all_hashes(), test.labels, test.all_hashes()),
        "fingerprint_v1": digest(names, train.labels, train.fingerprint_v1(), test.labels, test.fingerprint_v1()),
    }
    return Dataset(names, train, test, provenance)


def choose_classes(present: list[str], classes: str | Path | int | None) -> list[str]:
    if not present:
        raise UserError("The data has no labelled images.")
    if classes is None:
        return present
    classes = str(classes)
    if classes.removeprefix("-").isdecimal():
        if not 1 <= int(classes) <= len(present):
            raise UserError(f"Cannot take the first {classes} classes: the data has {len(present)}.")
        return present[: int(classes)]
    known = set(present)
    if classes in CLASS_LISTS:
        names = list(CLASS_LISTS[classes])
    elif (path := local_path(classes)).is_file():
        names = read_class_list(path, known)
    else:
        raise UserError(
            f"The classes '{classes}' are not a count, a file or a named list ({', '.join(CLASS_LISTS)}). "
            + suggestion(classes, CLASS_LISTS)
        )
    if absent := [name for name in names if name not in known]:
        hints = [f"'{name}'. {suggestion(name, present)}" for name in absent[:SHOWN_ITEMS]] + absent[SHOWN_ITEMS:]
        raise UserError(f"The data lacks {len(absent)} of the {len(names)} classes in {classes}:{bullets(hints)}")
    return names


def read_class_list(path: Path, known: set[str]) -> list[str]:
    """One class a line, either as it stands or as the first cell of a spreadsheet's row."""
    names = []
    for line in map(tidy, read_lines(path)):
        if line.strip(',;\t"'):
            readings = [line, *(tidy(next(csv.reader([line], delimiter=mark))[0]) for mark in ",;\t")]
            names.append(next((reading for reading in readings if reading in known), line))
    if names and names[0] not in known and heading(re.split("[,;\t]", names[0])[0]) in HEADINGS:
        del names[0]
    if not names:
        raise UserError(f"{path} lists no classes. Write one class name a line.")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise UserError(f"{path} lists these classes more than once:{bullets(repeated)}")
    return names


def in_class_order(split: SplitT, new_labels: np.ndarray) -> SplitT:
    """Relabel, drop the samples whose new label is -1, and sort, keeping the source's order within a class."""
    labels = new_labels[split.labels]
    order = np.argsort(labels, kind="stable")
    return replace(split, labels=labels).take(order[labels[order] >= 0])


def require_every_class(
    names: list[str], train_labels: np.ndarray, test_labels: np.ndarray, optional_training: Collection[str] = ()
) -> None:
    trained, tested = set(train_labels.tolist()), set(test_labels.tolist())
    problems = [
        f"'{name}' has no {'test ' if label in trained else 'training ' if label in tested else ''}images"
        for label, name in enumerate(names)
        if (label not in trained and name not in optional_training) or label not in tested
    ]
    if problems:
        raise UserError(
            "Every class needs training and test images. Add some, or choose other classes with "
            f"`--classes` or `data.classes`:{bullets(problems)}"
        )
