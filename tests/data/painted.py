"""Images that give away their own class and split, so that a test can tell from the pixels how they were read."""

import io
import itertools

import numpy as np
from data_helpers import images_of
from PIL import Image

TRAIN, VAL, TEST = "train", "val", "test"
SHADES = {TRAIN: 40, VAL: 120, TEST: 200}
LABELS = (2, 0, 1, 1, 2, 0)  # of the images of each split, in no order that a reader could rely on
NAMES = ["ant", "bee", "cat"]
_serials = itertools.count()


def painted(label, split):
    """Red is the class, green the split, and blue makes it unlike any other."""
    array = np.full((4, 4, 3), (20 * label, SHADES[split], 0), np.uint8)
    array[0, :, 2] = list(next(_serials).to_bytes(4))
    return array


def encoded(label, split):
    Image.fromarray(painted(label, split)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write(path, *lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def paint(root, pattern, splits=(TRAIN, TEST), labels=LABELS):
    """Writes the images. Returns for each its `path` below `root`, `split`, `label`, `name` and `n`, counted from 1."""
    rows = []
    for n, (split, label) in enumerate(itertools.product(splits, labels), start=1):
        row = {"split": split, "label": label, "name": NAMES[label % 3], "n": n}
        row["path"] = pattern(**row) if callable(pattern) else pattern.format(**row)
        (root / row["path"]).parent.mkdir(parents=True, exist_ok=True)
        (root / row["path"]).write_bytes(encoded(label, split))
        rows.append(row)
    return rows


def listed(rows, line, *splits):
    return [line.format(**row) for row in rows if not splits or row["split"] in splits]


def assert_read(dataset, names=NAMES, train=(TRAIN,), test=(TEST,)):
    """Each split has exactly the images that were painted for it, each under its own label."""
    assert dataset.class_names == names
    for split, sources in (dataset.train, train), (dataset.test, test):
        corners = [tuple(image[-1, -1, :2]) for image in images_of(split)]
        assert [red / 20 for red, _ in corners] == split.labels.tolist()
        assert sorted(corners) == sorted((20 * label, SHADES[source]) for source in sources for label in LABELS)


def assert_made_split(dataset, names=NAMES, images=6):
    assert (dataset.class_names, len(dataset.train) + len(dataset.test)) == (names, images)
    assert dataset.provenance["test_split"]["made"]
    for split in dataset.train, dataset.test:
        assert [image[-1, -1, 0] / 20 for image in images_of(split)] == split.labels.tolist()
