"""`.npz` arrays and WebDataset tars."""

import io
import json
import os
import tarfile

import numpy as np
import pytest
from data_helpers import images_of
from painted import LABELS, NAMES, TEST, TRAIN, VAL, assert_made_split, assert_read, encoded, paint, painted, write

from onward.data import convert, open_dataset
from onward.errors import UserError

NUMBERS = ["0", "1", "2"]
Y = np.array(LABELS)


def stacked(split):
    return np.stack([painted(label, split) for label in LABELS])


@pytest.mark.parametrize(
    ("keys", "images", "labels", "names"),
    [
        (("{}_images", "{}_labels"), lambda x: x, Y[:, None].astype(np.uint8), NUMBERS),
        (("x_{}", "y_{}"), lambda x: x.astype(np.int64), Y.astype(float), NUMBERS),
        (("X{}", "Y{}"), lambda x: x, np.eye(3)[Y], NUMBERS),
        (("x{}", "y{}"), lambda x: x, Y, NUMBERS),
        (("{}X", "{}Y"), lambda x: np.tile(x, (1, 2, 2, 1)).transpose(0, 3, 1, 2), np.array(NAMES)[Y], NAMES),
    ],
    ids=["MedMNIST", "Keras", "one-hot", "run together", "channels first"],
)
def test_arrays_of_each_split_in_one_file(tmp_path, keys, images, labels, names):
    arrays = {}
    for split in TRAIN, TEST:
        arrays |= {keys[0].format(split): images(stacked(split)), keys[1].format(split): labels}
    np.savez_compressed(tmp_path / "set.npz", **arrays)
    for root in tmp_path / "set.npz", tmp_path:
        assert_read(open_dataset(root), names)


def test_arrays_in_a_file_for_each_split(tmp_path):
    for split in TRAIN, VAL, TEST:
        np.savez(tmp_path / f"{split}.npz", stacked(split), Y)
    assert_read(open_dataset(tmp_path), NUMBERS, test=(VAL,))
    assert_read(convert(tmp_path, tmp_path / "shards", test_split="test"), NUMBERS)
    assert_made_split(open_dataset(tmp_path / "train.npz"), NUMBERS)


def test_an_array_of_split_names(tmp_path):
    images = np.concatenate([stacked(TEST), stacked(TRAIN)])
    np.savez(tmp_path / "all.npz", images=images, labels=np.tile(Y, 2), part=[TEST] * 6 + [TRAIN] * 6)
    assert_read(open_dataset(tmp_path / "all.npz"), NUMBERS)


def test_gray_arrays(tmp_path):
    gray = np.arange(6 * 20, dtype=np.uint8).reshape(6, 4, 5)
    np.savez(tmp_path / "set.npz", x_train=gray, y_train=Y, x_test=gray[..., None] + 1, y_test=Y)
    dataset = open_dataset(tmp_path / "set.npz")
    np.testing.assert_array_equal(np.stack(images_of(dataset.test))[..., 1], gray[np.argsort(Y, kind="stable")] + 1)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": stacked(TRAIN) / 255, "y": Y}, "is float64"),
        ({"x": stacked(TRAIN), "y": Y[:5]}, r"y: int64 \(5,\)"),
        ({"x": stacked(TRAIN), "y": np.ones((6, 3))}, "one class"),
        ({"x": stacked(TRAIN), "fine_labels": Y, "coarse_labels": Y // 2}, "one array of images and one of labels"),
        ({"x": stacked(TRAIN), "y": np.array([None] * 6)}, "cannot be read"),
        ({"x": stacked(TRAIN), "y": Y, "is_test": Y > 0}, "is_test"),
        ({"x": stacked(TRAIN), "y": Y, "test_indices": [0, 1]}, "test_indices"),
    ],
)
def test_faulty_arrays_are_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "set.npz", **arrays)
    with pytest.raises(UserError, match=message):
        open_dataset(tmp_path / "set.npz")


def write_tar(file, members):
    file.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(file, "w") as archive:
        for name, contents in members:
            member = tarfile.TarInfo(name)
            member.size = len(contents)
            archive.addfile(member, io.BytesIO(contents))


def members(split, suffix="cls", text=str, prefix=""):
    return [
        member
        for n, label in enumerate(LABELS)
        for member in (
            (f"{prefix}{split[1]}{n}.{suffix}", text(label).encode()),
            (f"{prefix}{split[1]}{n}.png", encoded(label, split)),
        )
    ]


@pytest.mark.parametrize("file", ["{split}/{n}.tar", "in1k-{split}-{n:04}.tar", "data/{split}/shard_{n:06}.tar"])
@pytest.mark.parametrize(
    ("options", "names"),
    [({}, NUMBERS), ({"suffix": "json", "text": lambda y: json.dumps({"label": NAMES[y]}), "prefix": "./a.b/"}, NAMES)],
)
def test_webdataset(tmp_path, file, options, names):
    for split in TRAIN, TEST:
        found = members(split, **options)
        write_tar(tmp_path / file.format(split=split, n=0), found[:4])
        write_tar(tmp_path / file.format(split=split, n=1), found[:3:-1])
    assert_read(open_dataset(tmp_path), names)


def test_webdataset_with_class_names_converts(tmp_path):
    for split in TRAIN, TEST:
        write_tar(tmp_path / f"wds/{split}/0.tar", members(split))
    write(tmp_path / "wds/classnames.txt", "zebra", "yak", "ox")
    assert_read(convert(tmp_path / "wds", tmp_path / "shards"), ["zebra", "yak", "ox"])


def test_the_splits_of_one_tar(tmp_path):
    write_tar(tmp_path / "all.tar", members(TEST, prefix="test/") + members(TRAIN, prefix="train/"))
    assert_read(open_dataset(tmp_path / "all.tar"), NUMBERS)


def test_the_archive_that_a_folder_came_from_is_not_the_data(tmp_path):
    paint(tmp_path, "{split}/{name}/{n}.png")
    write_tar(tmp_path / "train.tar", members(TRAIN)[1::2])
    assert_read(open_dataset(tmp_path))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda root: os.truncate(root / "train/0.tar", 4096), "cut short"),
        (lambda root: os.truncate(root / "train/0.tar", 9800), "cannot be read"),
        (lambda root: write_tar(root / "train/2.tar", members(TRAIN)), "not one whole series"),
        (lambda root: write(root / "train/nshards.txt", 2), "counts 2 tar files"),
        (lambda root: write_tar(root / "train/0.tar", members(TRAIN)[1:]), "no label, such as train/0.tar r0.png"),
        (lambda root: write(root / "classnames.txt", "ant", "bee"), "no line for the label 2"),
    ],
)
def test_a_faulty_webdataset_is_refused(tmp_path, spoil, message):
    for split in TRAIN, TEST:
        write_tar(tmp_path / f"{split}/0.tar", members(split))
    spoil(tmp_path)
    with pytest.raises(UserError, match=message):
        open_dataset(tmp_path)
