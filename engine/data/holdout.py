"""Keep the images that are scored out of training: make a split, and find copies across a given one."""

import logging
from dataclasses import replace

import numpy as np

from ..errors import UserError
from .dataset import NO_CONTENT, Dataset, SplitT, StoredSplit, digest
from .text import SHOWN_ITEMS, bullets

logger = logging.getLogger("onward")

TEST_FRACTION = 0.2
SPLIT_SEED = 0
VALIDATION_SEED = 1
MADE_SPLIT = {"made": True, "fraction": TEST_FRACTION, "seed": SPLIT_SEED}
# Published data sets have a few copies across their splits.
TOLERATED_COPIES = 0.05


def with_validation(dataset: Dataset[SplitT], fraction: float, seed: int = VALIDATION_SEED) -> Dataset[SplitT]:
    """The data set with a share of its training images in the place of its test split."""
    train, held = split_off(dataset.train, dataset.class_names, fraction, seed, "validation")
    provenance = dataset.provenance | {
        "scored_on": "validation",
        "validation": {"fraction": fraction, "seed": seed},
        "images": {"train": len(train), "test": len(held)},
        "test_copies": 0,
    }
    return replace(dataset, train=train, test=held, provenance=provenance).marked("validation", fraction, seed)


def split_off(
    split: SplitT, names: list[str], fraction: float = TEST_FRACTION, seed: int = SPLIT_SEED, purpose: str = "test"
) -> tuple[SplitT, SplitT]:
    """What is left of a class-ordered split, and a share of each class. All copies of an image are on one side."""
    counts = np.bincount(split.labels, minlength=len(names)).tolist()
    if small := [f"{name} has {count}" for name, count in zip(names, counts, strict=True) if count < 2]:
        raise UserError(f"Making a {purpose} split takes at least 2 images of each class, but:{bullets(small)}")
    originals = first_copies(split.all_hashes())
    # An image that stands in two classes is never tested on, as each class is split by itself.
    in_two_classes = np.isin(originals, originals[split.labels[originals] != split.labels])
    copies = np.bincount(originals)
    held = []
    for name, count, start in zip(names, counts, np.cumsum([0, *counts]), strict=False):
        # Seeded by name, so that a class is split in the same way whichever other classes are chosen.
        # NumPy guarantees that RandomState's stream never changes.
        generator = np.random.RandomState(int(digest(seed, name)[:8], 16))
        drawn = start + np.argsort(generator.permutation(count))
        candidates = list(dict.fromkeys(originals[drawn[~in_two_classes[drawn]]].tolist()))
        if not candidates or copies[candidates[0]] == count:
            raise UserError(
                f"No {purpose} split can be made of '{name}': its {count} images are all copies of each other, or of "
                "images in other classes. Add other images, or leave the class out."
            )
        held += fill(min(max(1, round(fraction * count)), count - 1), candidates, copies)
    is_test = np.isin(originals, held)
    return split.take(np.flatnonzero(~is_test)), split.take(np.flatnonzero(is_test))


def first_copies(hashes: np.ndarray) -> np.ndarray:
    """For each sample, the first one with the same content."""
    _, first, group = np.unique(hashes, return_index=True, return_inverse=True)
    return np.where(hashes == NO_CONTENT, np.arange(len(hashes)), first[group])


def fill(room: int, candidates: list[int], copies: np.ndarray) -> list[int]:
    """The first images that fit into `room` with all their copies, and at least one."""
    taken = []
    for image, count in zip(candidates, copies[candidates].tolist(), strict=True):
        if count <= room:
            taken.append(image)
            room -= count
    return taken or [min(candidates, key=copies.__getitem__)]


def copied_from_training(train: StoredSplit, test: StoredSplit) -> np.ndarray:
    """For each test sample, whether a training image has the same content."""
    hashes = test.all_hashes()
    return np.isin(hashes, train.all_hashes()) & (hashes != NO_CONTENT)


def count_copies(train: StoredSplit, test: StoredSplit, allowed: bool) -> int:
    """How many test images are copies of training images. Refuses more than a few, unless they are `allowed`."""
    copied = np.flatnonzero(copied_from_training(train, test))
    finding = f"{len(copied):,} of the {len(test):,} test images are copies of training images"
    if len(copied) > TOLERATED_COPIES * len(test) and not allowed:
        shown, trained = copied[:SHOWN_ITEMS], train.all_hashes()
        twins = [int(np.argmax(trained == value)) for value in test.hashes(shown)]
        pairs = [f"{test.name(sample)} is {train.name(twin)}" for sample, twin in zip(shown, twins, strict=True)]
        raise UserError(
            f"{finding}, so accuracy would come out too high. Remove them from one split. If this is meant, set "
            f"`data.allow_test_copies=true` or `--allow-test-copies`. For example:{bullets(pairs)}"
        )
    if len(copied):
        logger.warning(f"{finding}.")
    return len(copied)
