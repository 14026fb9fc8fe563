"""Data sets known by name. torchvision and the Hugging Face Hub download them."""

import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock

from ...errors import UserError
from ...runtime.files import cache_folder, typed_path
from ..classes import in_class_order
from ..dataset import Listing
from ..decoding import SourceSplit
from ..holdout import MADE_SPLIT, split_off
from .arrays import array_split

HUB_PREFIX = "hf:"


class Download(NamedTuple):
    kind: str  # the class in torchvision.datasets
    leaves: str  # the file or folder that it makes
    calls: tuple[dict[str, Any], ...] = ({},)  # the keywords of each call that it takes to get all splits


BY_FLAG, BY_NAME = ({"train": True}, {"train": False}), ({"split": "train"}, {"split": "test"})
# torchvision reads these into memory.
SMALL = {
    "cifar10": Download("CIFAR10", "cifar-10-batches-py", BY_FLAG),
    "cifar100": Download("CIFAR100", "cifar-100-python", BY_FLAG),
    "svhn": Download("SVHN", "train_32x32.mat", BY_NAME),
    "mnist": Download("MNIST", "MNIST/raw", BY_FLAG),
    "fashion_mnist": Download("FashionMNIST", "FashionMNIST/raw", BY_FLAG),
    "kmnist": Download("KMNIST", "KMNIST/raw", BY_FLAG),
    "stl10": Download("STL10", "stl10_binary", BY_NAME),
}
# These unpack to folders, which are then read like any other.
LARGE = {
    "aircraft": Download("FGVCAircraft", "fgvc-aircraft-2013b"),
    "caltech101": Download("Caltech101", "caltech101"),
    "country211": Download("Country211", "country211"),
    "dtd": Download("DTD", "dtd"),
    "eurosat": Download("EuroSAT", "eurosat"),
    "flowers102": Download("Flowers102", "flowers-102"),
    "food101": Download("Food101", "food-101"),
    "imagenette": Download("Imagenette", "imagenette2"),
    "oxford_pets": Download("OxfordIIITPet", "oxford-iiit-pet"),
    "places365": Download("Places365", ".", ({"small": True}, {"small": True, "split": "val"})),
}
TORCHVISION_FILES = {name: download.leaves for name, download in SMALL.items()}
# These names never mean a folder, which is written `./cifar10`. The others yield to a folder of the same name.
BUILT_IN = ("digits", "cifar10", "cifar100", "svhn")
NAMES = ("digits", *SMALL, *LARGE)


def is_built_in(root: str | Path) -> bool:
    if not isinstance(root, str):
        return False
    return root in BUILT_IN or ((root in NAMES or root.startswith(HUB_PREFIX)) and not typed_path(root).exists())


def fetch(name: str) -> Listing[SourceSplit] | Path:
    """A small data set itself, or the folder of a large one. Downloads it if need be."""
    if name == "digits":
        return list_digits()
    if name.startswith(HUB_PREFIX):
        return fetch_from_hub(name.removeprefix(HUB_PREFIX))
    folder = cache_folder()
    folder.mkdir(parents=True, exist_ok=True)
    # Several ranks or runs may start at once. A read-only folder can only be read.
    with FileLock(folder / f".{name}.lock") if os.access(folder, os.W_OK) else nullcontext():
        if name in SMALL:
            return list_small(name, folder, download=True)
        if LARGE[name].leaves == ".":
            folder /= name
        from_torchvision(name, LARGE[name], folder, download=True)
        return folder / LARGE[name].leaves


def list_digits() -> Listing[SourceSplit]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    names = [str(digit) for digit in digits.target_names]
    images = np.round(digits.images * 255 / 16).astype(np.uint8)  # scikit-learn's values run from 0 to 16
    train, test = split_off(in_class_order(array_split("digits", images, digits.target), np.arange(10)), names)
    return Listing(names, train, test, {"kind": "digits", "test_split": MADE_SPLIT})


def list_local_copy(root: Path) -> Listing[SourceSplit] | None:
    """The small data set that torchvision left in this folder, if any."""
    for name, leaves in TORCHVISION_FILES.items():
        if root.absolute().name == Path(leaves).parts[0] and (root.absolute().parent / leaves).exists():
            return list_small(name, root.absolute().parent, download=False)
    found = [name for name, leaves in TORCHVISION_FILES.items() if (root / leaves).exists()]
    if len(found) > 1:
        raise UserError(f"{root} holds {' and '.join(found)}. Set ONWARD_DATA={root} and give one of those names.")
    return list_small(found[0], root, download=False) if found else None


def list_small(name: str, folder: Path, download: bool) -> Listing[SourceSplit]:
    splits = []
    for split, data in zip(("train", "test"), from_torchvision(name, SMALL[name], folder, download), strict=True):
        images = np.asarray(data.data)
        if name in ("svhn", "stl10"):
            splits.append(array_split(split, images.transpose(0, 2, 3, 1), data.labels))
        else:
            splits.append(array_split(split, images, np.asarray(data.targets)))
    names = list("0123456789") if name in ("svhn", "mnist") else list(data.classes)
    return Listing(names, splits[0], splits[1], {"kind": name, "test_split": {"made": False, "name": "test"}})


def from_torchvision(name: str, entry: Download, folder: Path, download: bool) -> list[Any]:
    from torchvision import datasets

    try:
        return [getattr(datasets, entry.kind)(folder, download=download, **keywords) for keywords in entry.calls]
    except (OSError, RuntimeError, EOFError) as error:
        cause = f"could not be downloaded ({error})" if download else "is incomplete or damaged"
        raise UserError(
            f"{name} in {folder} {cause}. Copy torchvision's files ({entry.leaves}) there, "
            "or set ONWARD_DATA to a folder that has them."
        ) from None


def fetch_from_hub(address: str) -> Path:
    """`OWNER/NAME`, and after it, optionally, the one folder of the repository to fetch."""
    import huggingface_hub

    parts = address.strip("/").split("/")
    repository, inner = "/".join(parts[:2]), "/".join(parts[2:])
    try:
        patterns = f"{inner}/*" if inner else None
        folder = Path(huggingface_hub.snapshot_download(repository, repo_type="dataset", allow_patterns=patterns))
    except Exception as error:  # the Hub's client has its own kinds, and those of its HTTP library
        raise UserError(
            f"{HUB_PREFIX}{address} could not be downloaded ({str(error).strip().splitlines()[0]}). Check the name, "
            "run `hf auth login` if it is gated, or download it elsewhere and give its folder."
        ) from None
    if not (folder / inner).is_dir():
        raise UserError(f"{HUB_PREFIX}{repository} has no folder '{inner}'.")
    return folder / inner
