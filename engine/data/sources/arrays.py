"""Images that are one array in memory, and NumPy's `.npz` files of them."""

import os
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ...errors import UserError
from ..dataset import Listing, Reading, digest
from ..decoding import Scan, Source, SourceSplit, scan_array
from ..splits import TRAIN, split_of, splits_in_columns
from ..text import bullets, tidy
from .labelled import list_labelled

CHANNELS = (1, 3, 4)
LABEL_NAMES = ("label", "target", "class", "y")


class Arrays(Source):
    """Each array has a title, and the keys run through them in turn."""

    def __init__(self, arrays: dict[str, np.ndarray]) -> None:
        self.arrays = arrays
        self.places = [(title, row) for title, images in arrays.items() for row in range(len(images))]
        super().__init__(len(self.places))

    def name(self, key: int) -> str:
        return "{}[{}]".format(*self.places[key])

    def pixels(self, key: int) -> np.ndarray:
        title, row = self.places[key]
        return self.arrays[title][row]

    def open(self, key: int) -> Image.Image:
        return Image.fromarray(self.pixels(key))

    def scan(self, keys: list[int]) -> Iterable[Scan]:
        return (scan_array(self.pixels(key)) for key in keys)

    def fingerprint_v1(self, keys: np.ndarray) -> str:
        return digest(b"".join(self.pixels(key).tobytes() for key in keys.tolist()))


def array_split(title: str, images: np.ndarray, labels: Any) -> SourceSplit:
    return SourceSplit(np.arange(len(images)), np.asarray(labels, np.int64), Arrays({title: images}))


def list_npz(files: list[Path], reading: Reading) -> Listing[SourceSplit]:
    """An array's split is in its own name, as in `x_train` or `val_images`, or else in its file's."""
    groups: dict[tuple[Path, str], dict[str, np.ndarray]] = defaultdict(dict)
    for file in files:
        for name, array in load(file).items():
            split = split_of(name.strip("xyXY")) or (len(files) > 1 and split_of(file.stem)) or ""
            groups[file, split][name] = array
    images, labels, splits, used = {}, list[str | None](), list[str](), {""}
    for (file, split), arrays in groups.items():
        if not (names := [name for name, array in arrays.items() if array.ndim >= 3]):
            continue
        others = {name: array for name, array in arrays.items() if array.shape[:1] == arrays[names[0]].shape[:1]}
        del others[names[0]]
        chosen = [name for name in others if any(word in name.lower() for word in LABEL_NAMES)] or list(others)
        if len(names) > 1 or len(chosen) > 1 or (split or TRAIN) in splits:
            raise unclear(files, groups)
        count = len(arrays[names[0]])
        used.add(split)
        images[f"{tidy(file.name)} {names[0]}"] = as_images(file, names[0], arrays[names[0]])
        found = as_labels(file, chosen[0], others.pop(chosen[0])) if chosen else [None] * count
        columns = {name: array.tolist() for name, array in others.items() if array.ndim == 1}
        labels += found
        splits += splits_in_columns(file, columns, found) or [split or TRAIN] * count
    # An array such as `test_indices` or `is_train` gives a split that would otherwise be ignored.
    is_split_unread = set(splits) == {TRAIN} and any(split not in used for _, split in groups)
    if not any(labels) or is_split_unread:
        raise unclear(files, groups)
    return list_labelled(Arrays(images), labels, splits, reading, {"kind": "npz"})


def load(file: Path) -> dict[str, np.ndarray]:
    try:
        with np.load(file) as archive:
            return {name: np.asarray(archive[name]) for name in archive}
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{file} cannot be read ({error}). Save plain arrays with `numpy.savez`.") from None


def unclear(files: list[Path], groups: dict[tuple[Path, str], dict[str, np.ndarray]]) -> UserError:
    found = [f"{name}: {array.dtype} {array.shape}" for arrays in groups.values() for name, array in arrays.items()]
    return UserError(
        f"{', '.join(map(str, files))} must hold one array of images and one of labels for each split, such as "
        f"train_images, train_labels, test_images and test_labels. The arrays are:{bullets(found)}"
    )


def as_images(file: Path, name: str, array: np.ndarray) -> np.ndarray:
    if array.ndim == 4 and array.shape[3] not in CHANNELS and array.shape[1] in CHANNELS:
        array = array.transpose(0, 2, 3, 1)
    if array.shape[3:] == (1,):
        array = array[..., 0]
    if array.dtype.kind == "i" and array.size and 0 <= array.min() <= array.max() <= 255:
        array = array.astype(np.uint8)
    is_gray = array.ndim == 3 and array.dtype in (np.uint8, np.uint16)
    if not is_gray and not (array.dtype == np.uint8 and array.shape[3:] in ((3,), (4,))):
        raise UserError(
            f"`{name}` in {file} is {array.dtype} of shape {array.shape}. Save images as uint8 from 0 to 255, of "
            "shape (images, height, width) or (images, height, width, 3)."
        )
    return array


def as_labels(file: Path, name: str, array: np.ndarray) -> list[str | None]:
    if array.shape[1:] == (1,):
        array = array[:, 0]
    elif array.ndim == 2 and np.isin(array, (0, 1)).all() and (array.sum(axis=1) == 1).all():
        array = array.argmax(axis=1)
    if array.ndim == 1 and array.dtype.kind in "SU":
        return [tidy(os.fsdecode(label)) for label in array.tolist()]
    if array.ndim != 1 or array.dtype.kind not in "biuf" or (array % 1 != 0).any():
        raise UserError(f"`{name}` in {file} must give each image one class, by name or whole number.")
    return [None] * len(array) if (array == -1).all() else [str(int(label)) for label in array.tolist()]
