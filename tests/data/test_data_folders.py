import os
import shutil
import unicodedata

import numpy as np
import pytest
from data_helpers import (
    CLASSES,
    assert_same_images,
    assert_standard,
    contents,
    images_of,
    picture,
    samples,
    save,
    write_folder,
)
from scipy.io import savemat

from onward.data import convert, open_dataset
from onward.errors import UserError


def test_a_clean_folder(folder):
    dataset = open_dataset(str(folder), None)
    assert_standard(dataset)
    assert dataset.provenance["test_split"] == {"made": False, "name": "val"}


@pytest.mark.parametrize(
    "layout",
    [
        {"train": "Train", "val": "Validation"},
        {"train": "training", "val": "test"},
        {"train": "seg_train", "val": "seg_test"},
        {"train": "TrainingSet", "val": "testset"},
        {"name": "{}.PNG"},
        {"name": "{}.jpg"},
        {"name": "{}"},
        {"name": "{}.dat"},
        {"name": "été à Zürich {}.png"},
        {"name": os.fsdecode(b"caf\xe9 {}.png")},
        {"name": "images/{}.png"},
    ],
    ids=ascii,
)
def test_names_as_people_have_them_give_the_same_shards(tmp_path, clean_shards, layout):
    convert(write_folder(tmp_path / "my photos", **layout), tmp_path / "shards")
    assert contents(tmp_path / "shards", "*.beton") == contents(clean_shards, "*.beton")


def test_clutter_and_links_give_the_same_shards(folder, tmp_path, clean_shards, caplog):
    for clutter in (".DS_Store", "train/.DS_Store", "train/ant/._0.png", "val/bee/Thumbs.db", "train/cat/notes.txt"):
        (folder / clutter).write_bytes(b"\0\5\x16\7")
    for hidden in ("train/.ipynb_checkpoints", "train/ant/.ipynb_checkpoints", "__MACOSX/train/ant"):
        save(folder / hidden / "0-checkpoint.png", picture(9))
    for linked in ("train/ant/1.png", "train/bee", "val"):
        (folder / linked).symlink_to(shutil.move(folder / linked, tmp_path))
    (folder / "train/cat/up").symlink_to("..")
    (folder / "train/cat/self").symlink_to(".")
    convert(folder, tmp_path / "shards")
    assert contents(tmp_path / "shards", "*.beton") == contents(clean_shards, "*.beton")
    assert "notes.txt" in caplog.text


def test_accents_are_one_class_however_they_are_encoded(tmp_path):
    names = ["abeille mâle", "bourdon", "crème"]
    write_folder(tmp_path, val=None, classes=names)
    write_folder(tmp_path, train=None, classes=[unicodedata.normalize("NFD", name) for name in names])
    assert_standard(open_dataset(tmp_path), names)


def test_validation_is_preferred_to_test(folder, caplog):
    write_folder(folder, train="test", val=None)
    assert_standard(open_dataset(folder))
    assert "leaving out: test" in caplog.text


def test_classes_called_train_and_test_tube_are_not_splits(tmp_path):
    names = ["apple", "test tube", "train"]
    assert open_dataset(write_folder(tmp_path, train="", val=None, classes=names)).class_names == names


@pytest.mark.parametrize("train", ["train", ""])
def test_a_missing_test_split_is_made_and_the_user_told(tmp_path, caplog, train):
    root = write_folder(tmp_path / "images", train=train, val=None, per_class=10)
    dataset = open_dataset(root)
    assert "held out" in caplog.text
    assert dataset.provenance["test_split"]["made"]
    assert np.bincount(dataset.test.labels).tolist() == [2, 2, 2]
    found = [image.tobytes() for image in images_of(dataset.train) + images_of(dataset.test)]
    assert sorted(found) == sorted(array.tobytes() for *_, array in samples("train", 10))
    # The choice is part of every result on such data, so no release may change it.
    assert dataset.test.keys.tolist() == [1, 3, 15, 16, 20, 27]


def test_a_made_split_does_not_depend_on_the_other_classes(tmp_path):
    root = write_folder(tmp_path / "images", val=None, per_class=10)
    (tmp_path / "one.txt").write_text("cat")
    assert_same_images(
        images_of(open_dataset(root, str(tmp_path / "one.txt")).test), images_of(open_dataset(root).test)[-2:]
    )


def test_an_unlabelled_test_folder_is_left_out(tmp_path, caplog):
    save(write_folder(tmp_path, val=None) / "test/1.png", picture(1))
    assert open_dataset(tmp_path).provenance["test_split"]["made"]
    assert "no label file" in caplog.text


def empty(folder):
    shutil.rmtree(folder)
    folder.mkdir()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda root: (root / "train/dog").mkdir(), "'dog' has no images"),
        (lambda root: empty(root / "train/bee"), "'bee' has no training images"),
        (lambda root: shutil.rmtree(root / "val/cat"), "'cat' has no test images"),
        (lambda root: save(root / "val/dog/0.png", picture(0)), "'dog' has no training images"),
        (lambda root: shutil.rmtree(root / "train"), "no train folder"),
        (lambda root: empty(root / "val"), "holds no images"),
        (lambda root: empty(root), "no class folders"),
        (lambda root: shutil.rmtree(root), "no data at"),
        (lambda root: shutil.copytree(root / "train", root / "Train"), "several training folders"),
        (
            lambda root: (root / "val/ant/9.png").symlink_to(root / "train/ant/0.png"),
            "val/ant/9.png is train/ant/0.png",
        ),
        (lambda root: (root / "val/bee/9.png").hardlink_to(root / "train/bee/0.png"), "9.png is train/bee/0.png"),
        (lambda root: save(root / "train/ant/test/0.png", picture(0)), "marked as a test image"),
    ],
)
def test_a_faulty_folder_is_refused(folder, spoil, message):
    spoil(folder)
    with pytest.raises(UserError, match=message):
        open_dataset(folder)


def test_a_home_folder_with_its_slash_forgotten_is_the_users_mistake(folder):
    with pytest.raises(UserError, match="no data at '~datasets/pets'"):
        open_dataset("~datasets/pets")
    with pytest.raises(UserError, match="not a count, a file"):
        open_dataset(folder, "~classes.txt")


def test_a_folder_that_only_wraps_the_data_is_passed_through(folder):
    assert_standard(open_dataset(folder.parent))


def test_folders_beside_the_splits_are_not_dropped_in_silence(folder, caplog):
    write_folder(folder, train="train_extra", val=None)
    assert_standard(open_dataset(folder))
    assert "train_extra" in caplog.text


def test_a_class_too_small_to_split_is_named(tmp_path):
    save(write_folder(tmp_path, val=None) / "train/dog/0.png", picture(0))
    with pytest.raises(UserError, match="dog has 1"):
        open_dataset(tmp_path)


def test_the_fingerprint_follows_the_data_and_not_its_place(folder, tmp_path):
    def fingerprint(root, classes=None):
        return open_dataset(root, classes).provenance["fingerprint"]

    copy = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copy)
    assert fingerprint(copy) == fingerprint(folder) != fingerprint(folder, 2)
    save(copy / "val/cat/0.png", picture(77))
    assert fingerprint(copy) != fingerprint(folder)


def flat_imagenet(root):
    """Returns each validation image's (name, label), by name."""
    write_folder(root, val=None)
    rows = sorted(samples("val"), key=lambda row: (row[1], -row[0]))
    for position, (*_, array) in enumerate(rows):
        save(root / f"val/ILSVRC2012_val_{position:08}.JPEG", array)
    return [(f"ILSVRC2012_val_{position:08}", row[0]) for position, row in enumerate(rows)]


@pytest.mark.parametrize(
    ("file", "header", "line"),
    [
        ("LOC_val_solution.csv", "ImageId,PredictionString\n", "{name},{wnid} 1 2 3 4 {wnid} 5 6 7 8 \n"),
        ("imagenet_2012_validation_synset_labels.txt", "", "{wnid}\r\n"),
        ("val.txt", "", "{name}.JPEG {label}\n"),
        ("val/val_annotations.txt", "", "{name}.JPEG\t{wnid}\t0\t1\t2\t3\n"),
        ("val_labels.csv", "class,size,image\n", "{wnid},12,{name}\n"),
        ("val_labels.csv", "\ufeffimage;class\r\n", '"{name}.JPEG";"{wnid}"\r\n'),
    ],
)
def test_a_flat_validation_folder_with_a_label_file(tmp_path, file, header, line):
    lines = [line.format(name=name, label=label, wnid=CLASSES[label]) for name, label in flat_imagenet(tmp_path)]
    (tmp_path / file).write_text(header + "".join(lines))
    assert_standard(open_dataset(tmp_path))


def test_imagenet_as_kaggle_packs_it(tmp_path):
    rows = flat_imagenet(tmp_path / "ILSVRC/Data/CLS-LOC")
    save(tmp_path / "ILSVRC/Data/CLS-LOC/test/ILSVRC2012_test_00000001.JPEG", picture(0))
    (tmp_path / "LOC_val_solution.csv").write_text(
        "".join(f"{name},{CLASSES[label]} 1 2\n" for name, label in rows[::-1])
    )
    assert_standard(open_dataset(tmp_path))


def test_the_devkits_ids_are_not_positions_among_the_sorted_classes(tmp_path):
    ids = [3, 1, 2]
    devkit = tmp_path / "ILSVRC2012_devkit_t12/data"
    devkit.mkdir(parents=True)
    labels = "".join(f"{ids[label]}\n" for _, label in flat_imagenet(tmp_path))
    (devkit / "ILSVRC2012_validation_ground_truth.txt").write_text(labels)
    with pytest.raises(UserError, match=r"meta\.mat"):
        open_dataset(tmp_path)
    synsets = np.array(list(zip(ids, CLASSES, strict=True)), [("ILSVRC2012_ID", "O"), ("WNID", "O")])
    savemat(devkit / "meta.mat", {"synsets": synsets[:, None]})
    assert_standard(open_dataset(tmp_path))


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (None, "no label file"),
        ("ant\nbee\n", "has 2 labels, but .* has 6 images"),
        ("ILSVRC2012_val_00000000.JPEG 0\n", "no class for 5 images"),
        ("".join(f"ILSVRC2012_val_{n % 6:08}.JPEG {CLASSES[n // 3]}\n" for n in range(7)), "both 'ant' and 'cat'"),
        ("".join(f"ILSVRC2012_val_{n:08}.JPEG {n % 3 + 1}\n" for n in range(6)), "not positions 0 to 2"),
    ],
)
def test_a_flat_validation_folder_is_never_labelled_by_guessing(tmp_path, labels, message):
    flat_imagenet(tmp_path)
    if labels:
        (tmp_path / "val.txt").write_text(labels)
    with pytest.raises(UserError, match=message):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    ("names", "ending"),
    [
        (["0.jpg", "1.jpg", "0.png", "1.png", "2.jpg", "2.png"], ""),
        ([f"cat.{n}.png" for n in range(6)], ".png"),
    ],
    ids=["same stem", "dots and no extension"],
)
def test_a_label_file_tells_similar_names_apart(tmp_path, names, ending):
    write_folder(tmp_path, val=None)
    lines = []
    for name, (label, _, array) in zip(names, samples("val"), strict=True):
        save(tmp_path / "val" / name, array)
        lines.append(f"{name.removesuffix(ending)},{CLASSES[label]}\n")
    (tmp_path / "val.csv").write_text("".join(lines))
    assert_standard(open_dataset(tmp_path))


def test_one_class_a_line_is_refused_if_the_order_of_names_is_in_doubt(tmp_path):
    write_folder(tmp_path, val=None)
    for number, (*_, array) in enumerate(samples("val"), start=7):
        save(tmp_path / f"val/{number}.png", array)
    (tmp_path / "val.txt").write_text("ant\nant\nbee\nbee\ncat\ncat\n")
    with pytest.raises(UserError, match="name each image"):
        open_dataset(tmp_path)
