"""Data sets known by name, and map-style ones."""

import pickle
import subprocess
import sys
from pathlib import Path
from urllib.error import URLError

import numpy as np
import pytest
import torch
import torchvision
from data_helpers import CLASSES, assert_same_images, contents, images_of, picture, png, samples
from PIL import Image
from scipy.io import savemat

from onward.data import convert, open_dataset
from onward.errors import UserError

IMAGES = {
    "train": np.stack([picture(n, (32, 32)) for n in range(20)]),
    "test": np.stack([picture(n, (32, 32)) for n in range(20, 30)]),
}


def write_copy(name, root):
    """torchvision's files for ten classes, with image `n` in class `n % 10`."""
    root.mkdir(exist_ok=True)
    if name == "svhn":
        for split, images in IMAGES.items():
            labels = (np.arange(len(images)) - 1) % 10 + 1  # SVHN calls the digit 0 class 10
            savemat(root / f"{split}_32x32.mat", {"X": images.transpose(1, 2, 3, 0), "y": labels[:, None]})
        return
    kind = getattr(torchvision.datasets, name.upper())
    folder = root / kind.base_folder
    folder.mkdir()
    (folder / kind.meta["filename"]).write_bytes(pickle.dumps({kind.meta["key"]: list("0123456789")}))
    for split, files in (("train", kind.train_list), ("test", kind.test_list)):
        for (file, _), rows in zip(files, np.split(np.arange(len(IMAGES[split])), len(files)), strict=True):
            planes = IMAGES[split][rows].transpose(0, 3, 1, 2).reshape(len(rows), -1)
            (folder / file).write_bytes(pickle.dumps({"data": planes, "fine_labels": list(rows % 10)}))


@pytest.fixture
def any_checksum(monkeypatch):
    for module in (torchvision.datasets.cifar, torchvision.datasets.svhn):
        monkeypatch.setattr(module, "check_integrity", lambda path, _md5: Path(path).exists())


@pytest.mark.parametrize("name", ["cifar10", "cifar100", "svhn"])
@pytest.mark.usefixtures("any_checksum")
def test_torchvision_data_is_downloaded_once_or_read_from_a_copy(name, tmp_path, monkeypatch):
    downloads = []

    def download(_url, root, *_, **__):
        if not list(Path(root).glob("[!.]*")):
            downloads.append(root)
            write_copy(name, Path(root))

    monkeypatch.setattr(torchvision.datasets.cifar, "download_and_extract_archive", download)
    monkeypatch.setattr(torchvision.datasets.svhn, "download_url", download)
    for root in (name, name, tmp_path / "downloads"):
        dataset = open_dataset(root)
        assert dataset.class_names == list("0123456789")
        assert_same_images(images_of(dataset.train), IMAGES["train"][np.argsort(np.arange(20) % 10, kind="stable")])
        assert_same_images(images_of(dataset.test), IMAGES["test"])
    assert list(map(Path, downloads)) == [tmp_path / "downloads"]


def test_a_failed_download_says_where_to_put_a_copy(monkeypatch):
    def offline(*_, **__):
        raise URLError("no route")

    monkeypatch.setattr(torchvision.datasets.cifar, "download_and_extract_archive", offline)
    with pytest.raises(UserError, match=r"no route.*cifar-100-python.*ONWARD_DATA"):
        open_dataset("cifar100")


def test_a_damaged_local_copy_is_refused(tmp_path):
    write_copy("cifar10", tmp_path)
    with pytest.raises(UserError, match="incomplete or damaged"):
        open_dataset(tmp_path / "cifar-10-batches-py")


def test_digits_are_8_by_8_bytes():
    dataset = open_dataset("digits", None)
    images = np.stack(images_of(dataset.train) + images_of(dataset.test))
    assert images.shape == (1797, 8, 8, 3)
    assert (images.min(), images.max(), len(dataset.test)) == (0, 255, 359)


def test_unconverted_data_loads_no_ffcv_and_shards_say_how_to_get_it(clean_shards):
    script = f"""
import sys
import onward.data.protocols
assert "torch" not in sys.modules
sys.modules["ffcv"] = None
from onward.data import open_dataset
from onward.errors import exit_on_user_error
open_dataset({str(clean_shards.with_name("images"))!r}).verify()
print("read")
with exit_on_user_error():
    open_dataset({str(clean_shards)!r})
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (2, "read\n")
    assert "pip install '.[ffcv]'" in result.stderr


@pytest.mark.parametrize(
    "item",
    [
        lambda array, label: (array, label),
        lambda array, label: (Image.fromarray(array), CLASSES[label]),
        lambda array, label: (torch.from_numpy(array).permute(2, 0, 1), torch.tensor(label)),
        lambda array, label: {"image": png(array), "label": np.int32(label)},
    ],
    ids=["array", "pillow", "tensor", "mapping"],
)
def test_a_map_style_data_set_gives_the_same_shards(tmp_path, clean_shards, item):
    train, test = ([item(array, label) for label, _, array in samples(split)] for split in ("train", "val"))
    assert convert(train, tmp_path / "shards", test=test, class_names=CLASSES).class_names == list(CLASSES)
    assert contents(tmp_path / "shards", "*.beton") == contents(clean_shards, "*.beton")


def test_a_subset_of_an_image_folder(folder, tmp_path):
    subset = torch.utils.data.Subset(torchvision.datasets.ImageFolder(folder / "train"), range(4, 12))
    dataset = convert(subset, tmp_path / "shards")
    assert (dataset.class_names, len(dataset.train), len(dataset.test)) == (["1", "2"], 6, 2)


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ((torch.rand(3, 8, 8), 0), r"train\[12\]: its pixels are float32"),
        ((picture(0), 0.5), r"train\[12\]: TypeError"),
        ((picture(0), 7), "not among the 3 `class_names`:\n  7"),
        ((picture(0), "ant"), "Use one kind"),
    ],
)
def test_a_faulty_item_is_named(tmp_path, item, message):
    items = [(array, label) for label, _, array in samples("train")]
    with pytest.raises(UserError, match=message):
        convert(
            [*items, item],
            tmp_path / "shards",
            test=[(array, label) for label, _, array in samples("val")],
            class_names=CLASSES,
        )
