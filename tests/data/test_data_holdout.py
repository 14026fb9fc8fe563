"""Which images are scored, and that none of them is trained on."""

import shutil

import numpy as np
import pytest
from data_helpers import assert_same_images, images_of, picture, png, samples, save, write_folder, write_parquet

from onward.data import convert, open_dataset
from onward.errors import UserError


def distinct(split):
    return {image.tobytes() for image in images_of(split)}


def as_source(kind, root, train, test):
    """The same rows of (label, picture) in each kind of source."""
    if kind == "parquet":
        for split, rows in ("train", train), ("test", test):
            if rows:
                write_parquet(root / f"{split}.parquet", rows)
        return root
    if kind == "npz":
        arrays = {}
        for split, rows in ("train", train), ("test", test):
            if rows:
                arrays[f"y_{split}"], arrays[f"x_{split}"] = map(np.stack, zip(*rows, strict=True))
        np.savez(root / "all.npz", **arrays)
        return root / "all.npz"
    for split, rows in ("train", train), ("test", test):
        for number, (label, array) in enumerate(rows):
            save(root / f"images/{split}/{label}/{number}.png", array)
    if kind == "folder":
        return root / "images"
    convert(root / "images", root / "shards", allow_test_copies=True)
    return root / "shards"


def rows(first, count):
    return [(seed % 3, picture(seed, (6, 6))) for seed in range(first, first + count)]


every_kind = pytest.mark.parametrize("kind", ["folder", "parquet", "npz", "shards"])


@every_kind
def test_a_given_split_with_many_copies_is_refused_unless_that_is_meant(tmp_path, kind):
    root = as_source(kind, tmp_path, rows(0, 9), rows(100, 37) + rows(0, 3))
    with pytest.raises(UserError, match=r"3 of the 40 test images are copies.*data\.allow_test_copies"):
        open_dataset(root)
    assert open_dataset(root, allow_test_copies=True).provenance["test_copies"] == 3


@every_kind
def test_a_few_copies_are_counted_and_kept(tmp_path, kind):
    dataset = open_dataset(as_source(kind, tmp_path, rows(0, 9), rows(100, 38) + rows(0, 2)))
    assert (dataset.provenance["test_copies"], len(dataset.test)) == (2, 40)


def test_a_copy_under_another_label_is_a_copy(folder):
    shutil.copy(folder / "train/ant/0.png", folder / "val/cat/9.png")
    with pytest.raises(UserError, match=r"val/cat/9\.png is train/ant/0\.png"):
        open_dataset(folder)


@every_kind
@pytest.mark.parametrize("validation", [None, 0.3])
def test_a_made_split_keeps_copies_on_one_side(tmp_path, kind, validation):
    in_another_class = [((label + 1) % 3, array) for label, array in rows(0, 6)]
    train = rows(0, 45) + rows(0, 30) + rows(0, 9) + in_another_class
    dataset = open_dataset(as_source(kind, tmp_path, train, []), validation=validation)
    assert not distinct(dataset.train) & distinct(dataset.test)
    assert np.bincount(dataset.test.labels).tolist() == [7 if validation else 6] * 3
    assert len(dataset.train) == 90 - 18 - (21 if validation else 0)


def test_a_class_of_nothing_but_copies_cannot_be_split(tmp_path):
    root = as_source("folder", tmp_path, rows(0, 2) * 2, [])
    with pytest.raises(UserError, match="all copies"):
        open_dataset(root)


@every_kind
def test_validation_scores_training_images_and_never_test_images(tmp_path, kind):
    root = as_source(kind, tmp_path, rows(0, 30), rows(100, 6))
    whole, held = open_dataset(root), open_dataset(root, validation=0.2)
    assert np.bincount(held.test.labels).tolist() == [2, 2, 2]
    assert distinct(held.train) == distinct(whole.train) - distinct(held.test)
    assert distinct(held.test) < distinct(whole.train)
    assert (whole.provenance["scored_on"], held.provenance["scored_on"]) == ("test", "validation")
    assert held.provenance["images"] == {"train": 24, "test": 6}
    for key in "fingerprint", "fingerprint_v1":
        assert len({open_dataset(root, validation=share).provenance[key] for share in (None, 0.2, 0.2, 0.5)}) == 3


def test_validation_leaves_a_made_test_split_alone(tmp_path):
    root = as_source("folder", tmp_path, rows(0, 30), [])
    held = open_dataset(root, validation=0.25)
    assert distinct(held.train) | distinct(held.test) == distinct(open_dataset(root).train)


def test_the_validation_images_of_a_class_are_fixed(tmp_path):
    root = write_folder(tmp_path, per_class=10)
    keys = [3, 5, 17, 18, 21, 26]  # part of every such result, so no release may change them
    assert open_dataset(root, validation=0.2).test.keys.tolist() == keys
    assert open_dataset(root, 1, validation=0.2).test.keys.tolist() == keys[:2]


@pytest.mark.parametrize(("share", "held"), [(0.001, 1), (0.999, 3)])
def test_any_share_leaves_images_on_both_sides(folder, share, held):
    assert np.bincount(open_dataset(folder, validation=share).test.labels).tolist() == [held] * 3


@pytest.mark.parametrize("share", [0, 1, 20])
def test_what_is_no_share_is_refused(folder, share):
    with pytest.raises(UserError, match="between 0 and 1"):
        open_dataset(folder, validation=share)


def three_splits(kind, root):
    given = {"train": rows(0, 6), "validation": rows(100, 3), "test": rows(200, 3)}
    lines = ["path,label,split"]
    for split, some in given.items():
        if kind == "parquet":
            write_parquet(root / f"{split}.parquet", some)
            continue
        for label, array in some:
            name = f"{len(lines)}.png" if kind == "manifest" else f"{split}/{label}/{len(lines)}.png"
            save(root / name, array)
            lines.append(f"{name},{label},{split}")
    if kind == "manifest":
        (root / "all.csv").write_text("\n".join(lines))
    return root


@pytest.mark.parametrize("kind", ["folder", "manifest", "parquet"])
def test_a_key_chooses_the_test_split(tmp_path, kind):
    root = three_splits(kind, tmp_path)
    for wanted, name, first in (None, "validation", 100), ("val", "validation", 100), ("Test", "test", 200):
        dataset = open_dataset(root, test_split=wanted)
        assert distinct(dataset.test) == {array.tobytes() for _, array in rows(first, 3)}
        assert (dataset.provenance["test_split"]["name"], len(dataset.train)) == (name, 6)
    for wanted in "train", "tset":
        with pytest.raises(UserError, match="Choose one of: validation, test"):
            open_dataset(root, test_split=wanted)


def test_a_test_split_that_cannot_be_had_is_refused(tmp_path, clean_shards):
    assert len(open_dataset(clean_shards, test_split="validation").test) == 6
    with pytest.raises(UserError, match="convert the images again with `--test-split test`"):
        open_dataset(clean_shards, test_split="test")
    for root in "digits", write_folder(tmp_path, val=None):
        with pytest.raises(UserError, match="It has none"):
            open_dataset(root, test_split="test")


@every_kind
def test_the_fingerprint_covers_every_image(tmp_path, kind):
    def fingerprint(name, train, test):
        (tmp_path / name).mkdir()
        return open_dataset(as_source(kind, tmp_path / name, train, test)).provenance["fingerprint"]

    train, test = rows(0, 201), rows(500, 6)
    edited = [(label, array.copy()) for label, array in train]
    edited[100][1][5, 5, 2] ^= 1
    swapped = [(test[0][0], test[1][1]), (test[1][0], test[0][1]), *test[2:]]
    plain = fingerprint("plain", train, test)
    assert fingerprint("elsewhere", train, test) == plain
    assert len({plain, fingerprint("edited", edited, test), fingerprint("swapped", train, swapped)}) == 3


def test_hashes_are_equal_for_copies_alone(tmp_path):
    items = [(png(array), label) for label, array in rows(0, 3) + rows(0, 1)]
    train = convert(items, tmp_path / "shards", test=[(array, label) for label, array in rows(9, 3)]).train
    hashes = train.hashes(np.arange(4))
    assert hashes.dtype == np.uint64
    assert hashes[0] == hashes[1]
    assert len(set(hashes.tolist())) == 3


@pytest.mark.parametrize("spoil", [shutil.rmtree, lambda folder: [path.unlink() for path in folder.iterdir()]])
def test_classes_that_were_trained_earlier_need_only_test_images(folder, spoil):
    spoil(folder / "train/ant")
    dataset = open_dataset(folder, optional_training=["ant"])
    assert dataset.train.labels.tolist() == [1] * 4 + [2] * 4
    assert_same_images(images_of(dataset.test), [array for *_, array in samples("val")])
    with pytest.raises(UserError, match="'ant' has no training images"):
        open_dataset(folder, optional_training=["bee"])


def test_digits_keep_the_fingerprint_of_the_first_release():
    assert open_dataset("digits").provenance["fingerprint_v1"] == "3b3c409e45a2269906e4d773fe99ecda"


@pytest.mark.parametrize(
    ("root", "classes", "released", "copies"),
    [
        ("photos", None, "7a56321b7da77db068b64a05b6cd6b28", 0),
        ("photos/train", 3, "01960db070e97aa72034ef5805c399eb", 0),
        ("cifar100", None, "336eeb91c271583ad89be0bbe91a4ee2", 10),
    ],
)
def test_real_data_needs_no_key_and_is_known_to_runs_of_the_first_release(shared, root, classes, released, copies):
    provenance = open_dataset(shared / "data" / root, classes).provenance
    assert (provenance["fingerprint_v1"], provenance["test_copies"]) == (released, copies)
