"""Small data sets known by name, which live in memory as one array a split."""

import os
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from PIL import Image

from ...errors import UserError
from ...runtime.files import typed_path
from ..classes import in_class_order
from ..dataset import Listing, digest
from ..decoding import Scan, Source, SourceSplit, scan_array
from ..holdout import MADE_SPLIT, hold_out

# The file or folder that torchvision leaves for each data set.
TORCHVISION_FILES = {"cifar10": "cifar-10-batches-py", "cifar100": "cifar-100-python", "svhn": "train_32x32.mat"}


class Arrays(Source):
    def __init__(self, title: str, images: np.ndarray) -> None:
        super().__init__(len(images))
        self.title = title
        self.images = images

    def name(self, key: int) -> str:
        return f"{self.title}[{key}]"

    def open(self, key: int) -> Image.Image:
        return Image.fromarray(self.images[key])

    def scan(self, keys: list[int]) -> Iterable[Scan]:
        return (scan_array(self.images[key]) for key in keys)

    def fingerprint_v1(self, keys: np.ndarray) -> str:
        return digest(self.images[keys])


def array_split(title: str, images: np.ndarray, labels: Any) -> SourceSplit:
    return SourceSplit(np.arange(len(images)), np.asarray(labels, np.int64), Arrays(title, images))


def list_digits() -> Listing[SourceSplit]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    names = [str(digit) for digit in digits.target_names]
    images = np.round(digits.images * 255 / 16).astype(np.uint8)  # scikit-learn's values run from 0 to 16
    train, test = hold_out(in_class_order(array_split("digits", images, digits.target), np.arange(10)), names)
    return Listing(names, train, test, {"kind": "digits", "test_split": MADE_SPLIT})


def download_folder() -> Path:
    return typed_path(os.environ.get("ONWARD_DATA", "~/.cache/onward"))


def list_downloaded(name: str) -> Listing[SourceSplit]:
    folder = download_folder()
    folder.mkdir(parents=True, exist_ok=True)
    # Several ranks or runs may start at once. A read-only folder can only be read.
    with FileLock(folder / f".{name}.lock") if os.access(folder, os.W_OK) else nullcontext():
        return list_torchvision(name, folder, download=True)


def list_local_copy(root: Path) -> Listing[SourceSplit] | None:
    """The data set that torchvision left in this folder, if any."""
    if unpacked := [name for name, file in TORCHVISION_FILES.items() if root.absolute().name == file]:
        return list_torchvision(unpacked[0], root.absolute().parent, download=False)
    found = [name for name, file in TORCHVISION_FILES.items() if (root / file).exists()]
    if len(found) > 1:
        raise UserError(f"{root} holds {' and '.join(found)}. Set ONWARD_DATA={root} and give one of those names.")
    return list_torchvision(found[0], root, download=False) if found else None


def list_torchvision(name: str, folder: Path, download: bool) -> Listing[SourceSplit]:
    from torchvision import datasets

    splits = []
    for split in ("train", "test"):
        try:
            if name == "svhn":
                data = datasets.SVHN(folder, split, download=download)
                names, images, labels = list("0123456789"), data.data.transpose(0, 2, 3, 1), data.labels
            else:
                cifar = datasets.CIFAR10 if name == "cifar10" else datasets.CIFAR100
                data = cifar(folder, train=split == "train", download=download)
                names, images, labels = data.classes, data.data, data.targets
        except (OSError, RuntimeError) as error:
            cause = f"could not be downloaded ({error})" if download else "is incomplete or damaged"
            raise UserError(
                f"{name} in {folder} {cause}. Copy torchvision's files ({TORCHVISION_FILES[name]}) there, "
                "or set ONWARD_DATA to a folder that has them."
            ) from None
        splits.append(array_split(split, images, labels))
    return Listing(names, splits[0], splits[1], {"kind": name, "test_split": {"made": False, "name": "test"}})


BUILT_IN: dict[str, Callable[[], Listing[SourceSplit]]] = {
    "digits": list_digits,
    **{name: partial(list_downloaded, name) for name in TORCHVISION_FILES},
}
