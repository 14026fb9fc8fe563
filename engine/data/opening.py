"""What a `data.root` names."""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..errors import NoSuchSplit, UserError
from .classes import assemble
from .dataset import Dataset, Listing, Reading
from .decoding import SourceSplit
from .depth import scaled
from .holdout import count_copies, with_validation
from .joining import Joined
from .shards.layout import is_shard_folder
from .shards.reading import list_shards
from .sources.builtin import is_built_in
from .sources.recognising import list_source
from .splits import choose_test, meant_by
from .text import local_path

logger = logging.getLogger("onward")


def open_dataset(
    root: str | Path,
    classes: str | Path | int | None = None,
    *,
    class_level: int | None = None,
    bit_depth: int | None = None,
    test_split: str | None = None,
    validation: float | None = None,
    allow_test_copies: bool = False,
    optional_training: Collection[str] = (),
    may_lack_classes: bool = False,
) -> Dataset:
    """List and hash a data set's samples.

    Args:
        root: a shard folder, or any source that docs/data.md lists.
        classes: a named list, a file, a count (the first n) or None for all.
        class_level: which level of nested folders names the classes, counted from 1 below the split.
        bit_depth: how many bits of 16-bit images hold data. By default, as many as the training images use.
        test_split: which of the source's splits is tested on. docs/data.md gives the default.
        validation: hold out this share of each class's training images, and score on them and not on the test split.
        allow_test_copies: accept that over 5% of the test images are copies of training images.
        optional_training: the classes that may have no training images.
        may_lack_classes: whether any class may be absent from either split, as in a later domain.
    """
    reading = Reading(class_level, bit_depth, test_split, allow_test_copies, optional_training, may_lack_classes)
    if validation is not None and not 0 < validation < 1:
        raise UserError(f"`data.validation` must be a share between 0 and 1, not {validation}.")
    with unreadable_as_user_error():
        if names_shards(root):
            dataset = open_shards(local_path(root), classes, reading)
        else:
            dataset = open_listing(list_source(root, reading), classes, reading)
    return dataset if validation is None else with_validation(dataset, validation)


def open_for_transfer(root: str, allow_test_copies: bool) -> Dataset:
    """With three splits, the validation images join the training ones and the test split is scored."""
    opened: list[Dataset] = []
    try:
        for split in "test", "val":
            opened.append(open_dataset(root, test_split=split, allow_test_copies=allow_test_copies))
    except UserError as error:
        usable = opened[0] if opened else open_dataset(root, allow_test_copies=allow_test_copies)
        if not isinstance(error, NoSuchSplit):
            logger.warning(f"Probing {root} without its split '{split}'. {error}")
        return usable
    tested, validated = opened
    if tested.class_names != validated.class_names or len(tested.train) != len(validated.train):
        return tested  # the source has put the validation images where it wants them
    bank = Joined.of([root] * 2, [tested.train, validated.test], [np.arange(len(tested.class_names))] * 2)
    count_copies(bank, tested.test, allow_test_copies)
    return replace(tested, train=bank).marked(validated.provenance["fingerprint"])


def open_shards(folder: Path, classes: str | Path | int | None, reading: Reading) -> Dataset:
    for key in "class_level", "bit_depth":
        if getattr(reading, key) is not None:
            raise UserError(f"`data.{key}` cannot change the shards in {folder}. Give it to `onward convert` instead.")
    listing = list_shards(folder)
    if reading.test_split is not None and not meant_by(reading.test_split, given_test_split(listing)):
        raise NoSuchSplit(
            f"The shards in {folder} hold one test split, and it is not '{reading.test_split}'. Remove "
            f"`data.test_split`, or convert the images again with `--test-split {reading.test_split}`."
        )
    return assemble(listing, classes, reading)


def open_listing(
    listing: Listing[SourceSplit], classes: str | Path | int | None, reading: Reading
) -> Dataset[SourceSplit]:
    """Refuses an option that the source gave no use for."""
    root, kind = listing.provenance["root"], listing.provenance["kind"]
    if reading.class_level is not None and "class_level" not in listing.provenance:
        raise UserError(
            f"Remove `data.class_level` or `--class-level`: the classes of {root} ({kind}) do not come from folders."
        )
    if reading.bit_depth is not None and not 8 <= reading.bit_depth <= 16:
        raise UserError(f"`data.bit_depth` or `--bit-depth` must be from 8 to 16, not {reading.bit_depth}.")
    if reading.test_split is not None:  # some sources have no choice to make
        choose_test(given_test_split(listing), reading.test_split)
    dataset = scaled(assemble(listing, classes, reading), reading.bit_depth)
    if reading.bit_depth is not None and "bit_depth" not in dataset.provenance:
        raise UserError(f"Remove `data.bit_depth` or `--bit-depth`: {root} has no 16-bit images.")
    return dataset


def given_test_split(listing: Listing) -> list[str]:
    """Its name, or nothing if Onward makes the split."""
    name = None if listing.test is None else listing.provenance["test_split"].get("name")
    return [name] if name else []


def names_shards(root: str | Path) -> bool:
    return not is_built_in(root) and is_shard_folder(local_path(root))


@contextmanager
def unreadable_as_user_error() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot read the data: {error}") from None
