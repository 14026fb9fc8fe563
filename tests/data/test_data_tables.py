"""Manifests, class lists and Parquet."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data_helpers import (
    CLASSES,
    assert_same_images,
    assert_standard,
    contents,
    images_of,
    samples,
    write_folder,
    write_parquet,
)

from onward.data import convert, open_dataset
from onward.data.protocols import CLASS_LISTS, ORDERS
from onward.errors import UserError

MANIFEST = "path,label,split\n" + "".join(
    f"{split}/{CLASSES[label]}/{number}.png,{CLASSES[label]},{split}\n"
    for split in ("val", "train")
    for label, number, _ in samples(split)[::-1]
)


@pytest.mark.parametrize(
    "text",
    [
        MANIFEST,
        "\ufeff" + MANIFEST.replace("\n", "\r\n").replace("/", "\\"),
        "My photos;;\n\n" + MANIFEST.replace(",", ";") + ";;\n",
        MANIFEST.replace(",", "\t").replace("\n", "\r"),
        '"' + MANIFEST.replace(",", '", "').replace("\n", '"\n"')[:-1],
        MANIFEST.replace("path,label,split", "File Name,Class,Split,Notes").replace(",val\n", ",Validation \n"),
    ],
    ids=["clean", "windows", "title and semicolons", "tabs", "quoted", "other headings"],
)
def test_manifests_give_the_same_shards_as_the_folder(folder, tmp_path, clean_shards, text):
    (folder / "list.CSV").write_bytes(text.encode())
    assert convert(folder / "list.CSV", tmp_path / "shards").class_names == list(CLASSES)
    assert contents(tmp_path / "shards", "*.beton") == contents(clean_shards, "*.beton")


def test_a_manifest_of_absolute_paths_and_no_splits(folder, tmp_path):
    rows = [f"{path.parent.name},{path}" for path in folder.glob("train/*/*.png")]
    (tmp_path / "list.csv").write_text("\n".join(["label,path", *rows]))
    dataset = open_dataset(tmp_path / "list.csv")
    assert (len(dataset.train), len(dataset.test)) == (9, 3)
    dataset.verify()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MANIFEST.replace("path,label,split\n", ""), "needs a header row"),
        (MANIFEST + "a.png,,train\n", "line 20 has no label"),
        (MANIFEST + "a.png,ant,spare\n", "line 20: the split 'spare'"),
        (MANIFEST + "./val/cat/1.png,cat,train\n", "line 20: .* already on line 2"),
        (MANIFEST + "a.png,ant,red,train\n", "line 20 has more cells"),
        (MANIFEST + "gone.png,ant,train\n", r"gone\.png: missing"),
        (MANIFEST.replace(",train\n", ",test\n"), "no training images"),
        (MANIFEST + "\udce9.png,ant,train\n", "not UTF-8"),
    ],
    ids=range(8),
)
def test_a_faulty_manifest_is_refused(folder, text, message):
    (folder / "list.csv").write_bytes(text.encode(errors="surrogateescape"))
    with pytest.raises(UserError, match=message):
        open_dataset(folder / "list.csv").verify()


def test_classes_called_train_and_test_are_not_a_column_of_splits(folder):
    rows = [
        f"train/{name}/{number}.png,{label}" for name, label in (("ant", "test"), ("bee", "train")) for number in "01"
    ]
    (folder / "list.csv").write_text("\n".join(["path,label", *rows]))
    assert open_dataset(folder / "list.csv").class_names == ["test", "train"]


def test_a_manifest_may_spell_accents_otherwise_than_the_disk(tmp_path):
    write_folder(tmp_path, name="{}\u00e9.png")
    (tmp_path / "list.csv").write_text(MANIFEST.replace(".png", "e\u0301.png"))
    assert_standard(open_dataset(tmp_path / "list.csv"))


@pytest.mark.parametrize(
    "text",
    [
        "class,note\ncat,a\nant,b",
        "cat\nant",
        "\ufeffcat\r\nant\r\n\r\n",
        'Class name,\n"cat",\n"ant",\n,\n',
        " cat ;a pet\nant;an insect\n",
    ],
)
def test_a_class_list_gives_the_labels_its_order(folder, tmp_path, text):
    (tmp_path / "classes.txt").write_bytes(text.encode())
    dataset = open_dataset(folder, tmp_path / "classes.txt")
    assert dataset.class_names == ["cat", "ant"]
    assert dataset.test.labels.tolist() == [0, 0, 1, 1]
    arrays = [array for *_, array in samples("val")]
    assert_same_images(images_of(dataset.test), arrays[4:] + arrays[:2])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("bea\nant", "'bea'. Did you mean 'bee'"),
        ("ant\nbee\nant", "more than once:\n  ant"),
        ("\n", "no classes"),
        ("class_5\nant", "lacks 1"),
    ],
)
def test_a_faulty_class_list_is_refused(folder, tmp_path, text, message):
    (tmp_path / "classes.txt").write_text(text)
    with pytest.raises(UserError, match=message):
        open_dataset(folder, str(tmp_path / "classes.txt"))


@pytest.mark.parametrize(
    ("classes", "message"),
    [(4, "the data has 3"), ("0", "first 0"), ("in100_podent", "mean 'in100_podnet'"), ("in100_cmc", "lacks 100")],
)
def test_impossible_classes_are_refused(folder, classes, message):
    with pytest.raises(UserError, match=message):
        open_dataset(folder, classes)


def test_shards_of_a_named_list_open_whole_or_in_part(tmp_path, monkeypatch, folder):
    monkeypatch.setitem(CLASS_LISTS, "pets", ["cat", "ant"])
    convert(folder, tmp_path / "shards", classes="pets")
    for classes, names in (("pets", ["cat", "ant"]), (None, ["cat", "ant"]), (1, ["cat"])):
        assert open_dataset(tmp_path / "shards", classes).class_names == names
    (tmp_path / "one.txt").write_text("ant")
    ants = open_dataset(tmp_path / "shards", str(tmp_path / "one.txt"))
    assert_same_images(images_of(ants.train), [array for *_, array in samples("train")[:4]])


def test_the_protocols_are_the_published_ones(shared):
    published = json.loads((shared / "protocols.json").read_text())
    computed = {"seed1993": np.random.RandomState(1993).permutation(100).tolist()}
    assert (published["classes"], published["orders"]) == (CLASS_LISTS, ORDERS | computed)


def interleaved(split):
    return sorted(samples(split), key=lambda row: (row[1], -row[0]))


@pytest.mark.parametrize(
    "files",
    [
        ("train.parquet", None, "test.parquet"),
        ("trainset.parquet", None, "testset.parquet"),
        ("data/train-00000-of-00002.parquet", "data/train-00001-of-00002.parquet", "data/validation-00000.parquet"),
        ("default/train/0000.parquet", "default/train/0001.parquet", "default/test/0000.parquet"),
    ],
)
def test_parquet_gives_the_same_shards_as_the_folder(tmp_path, clean_shards, files):
    root, train = tmp_path / "hub", interleaved("train")
    write_parquet(root / files[0], train[:7] if files[1] else train)
    if files[1]:
        write_parquet(root / files[1], train[7:])
    write_parquet(root / files[2], interleaved("val"))
    assert_standard(open_dataset(root))
    convert(root, tmp_path / "shards")
    assert contents(tmp_path / "shards", "*.beton") == contents(clean_shards, "*.beton")


@pytest.mark.parametrize(
    ("labels", "declared", "expected"),
    [
        ((0, 1, 2), ("zebra", "yak", "ox"), ("zebra", "yak", "ox")),
        ((0, 1, 2), ("crane", "yak", "crane"), ("crane (0)", "yak", "crane (2)")),
        ((2, 9, 10), None, ("2", "9", "10")),
        (CLASSES, None, CLASSES),
    ],
)
def test_parquet_keeps_its_own_label_order(tmp_path, labels, declared, expected):
    for split in ("train", "val"):
        rows = [(labels[label], array) for label, _, array in interleaved(split)]
        write_parquet(tmp_path / f"{split}.parquet", rows, declared, "fine_label")
    assert_standard(open_dataset(tmp_path), expected)


def test_a_test_split_with_withheld_labels_is_not_used(tmp_path):
    write_parquet(tmp_path / "train.parquet", samples("train"))
    write_parquet(tmp_path / "test.parquet", [(-1, array) for *_, array in samples("val")])
    assert open_dataset(tmp_path).provenance["test_split"]["made"]


def test_a_test_split_with_no_label_column_is_not_used(tmp_path):
    for split in ("train", "val"):
        write_parquet(tmp_path / f"{split}.parquet", samples(split))
    pq.write_table(pq.read_table(tmp_path / "val.parquet", columns=["image"]), tmp_path / "test.parquet")
    assert_standard(open_dataset(tmp_path))


def test_rows_marked_as_test_are_not_trained_on(tmp_path):
    write_parquet(file := tmp_path / "all.parquet", samples("train") + samples("val"))
    table = pq.read_table(file)
    pq.write_table(table.append_column("Split", pa.array(["train"] * 18)), file)
    assert len(open_dataset(file).train) == 15
    pq.write_table(table.append_column("Split", pa.array(["train"] * 12 + ["test"] * 6)), file)
    assert_standard(open_dataset(file))


def test_a_file_that_names_two_splits_is_not_trained_on(tmp_path, caplog):
    for name, split in (("train", "train"), ("val", "val"), ("train_split_test", "val")):
        write_parquet(tmp_path / f"{name}.parquet", samples(split))
    assert_standard(open_dataset(tmp_path))
    assert "train_split_test" in caplog.text


def test_a_parquet_file_beside_an_image_folder_is_not_the_data(tmp_path):
    write_parquet(write_folder(tmp_path) / "metadata.parquet", samples("val"))
    assert_standard(open_dataset(tmp_path))


@pytest.mark.parametrize(
    ("file", "rows", "options", "message"),
    [
        ("train-1.parquet", [(0, b"junk")], {}, r"train-1\.parquet row 0: not an image"),
        ("train-1.parquet", [(0, b"x"), (0, None)], {}, "row 1: the row holds no image"),
        ("train-1.parquet", [(0, b"x"), (None, b"x")], {}, "Row 1 of .* has no label"),
        ("train-1.parquet", [(3, b"x")], {}, "the label 3"),
        ("train-1.parquet", [(0, b"x")], {"names": ["dog"]}, "other label columns or class names"),
        ("train-1.parquet", [(0, b"x")], {"names": None, "label_column": "text"}, "columns are: image, text"),
        ("other/train.parquet", [(0, b"x")], {}, "several data sets"),
    ],
)
def test_faulty_parquet_is_refused(tmp_path, file, rows, options, message):
    write_parquet(tmp_path / "train-0.parquet", samples("train"))
    write_parquet(tmp_path / file, rows, **options)
    with pytest.raises(UserError, match=message):
        open_dataset(tmp_path).verify()


def test_a_cut_parquet_file_is_named(tmp_path):
    write_parquet(file := tmp_path / "train.parquet", samples("train"))
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(UserError, match=r"train\.parquet cannot be read"):
        open_dataset(tmp_path)


def test_real_cifar_100(shared):
    dataset = open_dataset(shared / "data/cifar100", 3)
    assert dataset.class_names == ["apple", "aquarium_fish", "baby"]
    assert np.bincount(dataset.train.labels).tolist() == [500] * 3
    red, green, blue = np.mean(images_of(dataset.test)[:100], axis=(0, 1, 2))
    assert red > green > blue  # apples
