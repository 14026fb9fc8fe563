"""Folders, lists and tables as people have them: each gives the labels and the split that its pixels show."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from painted import LABELS, NAMES, TEST, TRAIN, VAL, assert_made_split, assert_read, encoded, listed, paint, write

from onward.data import convert, open_dataset
from onward.errors import UserError

NUMBERS = ["0", "1", "2"]
MARKED_PATHS = [
    "{split}/{name}/{n}.png",
    "{name}/{split}/{n}.png",
    "{name}/{split}Set/{n}.png",
    "{name}/v1/{split}/{n}.png",
    "{name}/{split}ing data/{n}.png",
    "{name}/{split}_images/more/{n}.png",
    "{name}/{split}_{n}.png",
    "seg_{split}/seg_{split}/{name}/{n}.png",
    "archive/archive/{split}/{name}/{n}.png",
    "{split}/images/{name}/{n}.png",
    "{split}/{name}/images/{n}.png",
]


def parquet(file, rows, **columns):
    images = [{"bytes": encoded(row["label"], row["split"]), "path": row["path"]} for row in rows]
    file.parent.mkdir(exist_ok=True)
    pq.write_table(pa.table({"image": images, "label": [row["name"] for row in rows], **columns}), file)
    return file


def table(kind, root, rows, **columns):
    """The rows and further columns as a manifest, or as Parquet that holds the images."""
    if kind == "parquet":
        return parquet(root / "all.parquet", rows, **columns)
    lines = [[row["path"], row["name"], *cells] for row, *cells in zip(rows, *columns.values(), strict=True)]
    return write(root / "all.csv", *(",".join(map(str, line)) for line in [["path", "label", *columns], *lines]))


@pytest.mark.parametrize("kind", ["folder", "manifest", "parquet"])
@pytest.mark.parametrize("pattern", MARKED_PATHS)
def test_a_mark_in_a_path_gives_the_split_in_every_kind_of_source(tmp_path, kind, pattern):
    rows = paint(tmp_path, pattern)
    assert_read(open_dataset(tmp_path if kind == "folder" else table(kind, tmp_path, rows)))


@pytest.mark.parametrize("kind", ["folder", "manifest", "parquet"])
def test_test_images_among_unmarked_ones_are_refused(tmp_path, kind):
    rows = paint(tmp_path, "{name}/{n}.png", [TRAIN]) + paint(tmp_path, "{name}/Holdout/{n}.png", [TEST])
    with pytest.raises(UserError, match=r"Holdout.* is marked as a test image"):
        open_dataset(tmp_path if kind == "folder" else table(kind, tmp_path, rows))


def test_test_folders_inside_the_training_split_are_refused(tmp_path):
    paint(tmp_path, "train/{name}/{split}/{n}.png")
    paint(tmp_path, "val/{name}/{n}.png", [VAL])
    with pytest.raises(UserError, match="would be trained on"):
        open_dataset(tmp_path)


@pytest.mark.parametrize("kind", ["manifest", "parquet"])
@pytest.mark.parametrize(
    ("heading", "marks"),
    [
        ("subset", ("train", "test")),
        ("Usage", ("Training", "PublicTest")),
        ("data set", ("TRAIN", "valid")),
        ("fold", ("cars_train", "cars_test")),
        ("x", (" train", "dev ")),
    ],
)
def test_a_column_of_split_names_gives_the_split_under_any_heading(tmp_path, kind, heading, marks):
    rows = paint(tmp_path, "{n}.png")
    assert_read(open_dataset(table(kind, tmp_path, rows, **{heading: [marks[r["split"] == TEST] for r in rows]})))


@pytest.mark.parametrize("kind", ["manifest", "parquet"])
@pytest.mark.parametrize(
    ("heading", "marks"),
    [
        ("is_valid", (False, True)),
        ("is_training_image", (1, 0)),
        ("partition", (0, 2)),
        ("set", ("gallery", "query")),
        ("purpose", ("fit", "test")),
        ("purpose", ("", "test")),
    ],
)
def test_a_column_that_may_give_the_split_is_never_ignored(tmp_path, kind, heading, marks):
    rows = paint(tmp_path, "{n}.png")
    with pytest.raises(UserError, match=heading):
        open_dataset(table(kind, tmp_path, rows, **{heading: [marks[row["split"] == TEST] for row in rows]}))


@pytest.mark.parametrize("kind", ["manifest", "parquet"])
def test_words_that_only_resemble_marks_are_not_splits(tmp_path, kind):
    rows = paint(tmp_path, "latest/contest_{n}.png", [TRAIN])
    columns = {
        "object": [("train", "test tube", "bus")[row["label"]] for row in rows],
        "caption": listed(rows, "a test of photo {n}"),
        "set": [("insects", "insects", "mammals")[row["label"]] for row in rows],
    }
    assert_made_split(open_dataset(table(kind, tmp_path, rows, **columns)))


def test_a_parquet_training_file_with_test_rows_is_refused(tmp_path):
    rows = paint(tmp_path / "images", "{n}.png")
    parquet(tmp_path / "hub/train.parquet", rows, origin=listed(rows, "{split}"))
    parquet(tmp_path / "hub/test.parquet", rows[6:])
    with pytest.raises(UserError, match="marks some as 'test'"):
        open_dataset(tmp_path / "hub")


@pytest.mark.parametrize(
    ("stems", "is_whole"),
    [
        (["train-00000-of-00002-ab12", "train-00001-of-00002-cd02"], True),
        (["train-00001-of-00002", "train-00002-of-00002"], True),
        (["in1k-train-0000", "in1k-train-0001"], True),
        (["train2019", "train2021"], True),
        (["train_2024-03", "train_2024-05"], True),
        (["train-00000-of-00003", "train-00002-of-00003"], False),
        (["train-00000-of-00001", "train-00001-of-00002"], False),
        (["train-00000-of-00001-ab12", "train-00000-of-00001-cd34"], False),
        (["train-00000-of-00001", "train"], False),
        (["train-00000-of-00002", "train-00000-of-00002 (1)"], False),
        (["in1k-train-0000", "in1k-train-0002"], False),
        (["train_2", "train_3"], False),
    ],
    ids=str,
)
def test_numbered_parquet_files_must_be_one_whole_series(tmp_path, stems, is_whole):
    rows = paint(tmp_path / "images", "{n}.png")
    for stem, some in zip([*stems, "test"], (rows[:3], rows[3:6], rows[6:]), strict=True):
        parquet(tmp_path / f"hub/{stem}.parquet", some)
    if is_whole:
        assert_read(open_dataset(tmp_path / "hub"))
    else:
        with pytest.raises(UserError, match="not one whole series"):
            open_dataset(tmp_path / "hub")


def test_a_part_missing_from_the_test_files_is_noticed(tmp_path):
    rows = paint(tmp_path / "images", "{n}.png")
    parquet(tmp_path / "hub/train.parquet", rows[:6])
    parquet(tmp_path / "hub/test-00000-of-00002.parquet", rows[6:])
    with pytest.raises(UserError, match="not one whole series"):
        open_dataset(tmp_path / "hub")


@pytest.mark.parametrize(
    ("pattern", "level"),
    [
        ("{split}/day{half}/{name}/{n}.png", 2),
        ("{split}/{name}/camera{half}/{n}.png", 1),
        ("{split}/{group}/{name}/{n}.png", 2),
        ("day{half}/{name}/{split}/{n}.png", 2),
        ("day{half}/{split}/{name}/{n}.png", 3),
    ],
)
def test_classes_that_could_be_at_two_levels_need_the_key(tmp_path, pattern, level):
    paint(tmp_path, lambda **row: pattern.format(**row, half=row["n"] % 6 // 3, group=row["label"] // 2))
    with pytest.raises(UserError, match=r"(?s)data\.class_level.*ant, bee, cat"):
        open_dataset(tmp_path)
    assert_read(open_dataset(tmp_path, class_level=level))
    with pytest.raises(UserError, match="has these levels"):
        open_dataset(tmp_path, class_level=5)


def test_folders_that_the_splits_do_not_share_are_not_classes(tmp_path):
    paint(tmp_path, "{split}/{name}/video{n}/0.png")
    assert_read(open_dataset(tmp_path))


def test_tiny_imagenet(tmp_path):
    for row in paint(tmp_path, "train/{name}/images/{name}_{n}.JPEG", [TRAIN]):
        write(tmp_path / "train/{name}/{name}_boxes.txt".format(**row), "{name}_{n}.JPEG\t0\t0\t3\t{n}".format(**row))
    rows = paint(tmp_path / "val/images", "val_{n}.JPEG", [VAL])
    write(tmp_path / "val/val_annotations.txt", *listed(rows, "{path}\t{name}\t0\t1\t{n}\t3"))
    paint(tmp_path / "test/images", "test_{n}.JPEG", [TEST])
    write(tmp_path / "wnids.txt", *NAMES)
    assert_read(open_dataset(tmp_path), test=(VAL,))


def test_imagenet_with_the_files_that_gather_beside_it(tmp_path):
    train = paint(tmp_path, "train/{name}/{name}_{n}.JPEG", [TRAIN])
    val = paint(tmp_path, "val/ILSVRC2012_val_{n}.JPEG", [VAL])
    header = "ImageId,PredictionString"
    write(tmp_path / "LOC_train_solution.csv", header, *listed(train[:4], "{name}_{n},{name} 1 2 3 {n}"))
    write(tmp_path / "LOC_val_solution.csv", header, *listed(val, "ILSVRC2012_val_{n},{name} 1 2 3 {n}"))
    write(tmp_path / "train_100.txt", *listed(train[:2], "{path} {label}"))
    write(tmp_path / "val_100.txt", *listed(val[:2], "{path} {label}"))
    write(tmp_path / "labels.json", json.dumps({"0": ["ant", "An ant."]}))
    write(tmp_path / "labels.txt", *NAMES)
    assert_read(open_dataset(tmp_path), test=(VAL,))


@pytest.mark.parametrize("pattern", ["{name}/{n}.png", "{name}/images/{n}.png"])
def test_a_class_called_train_is_a_class(tmp_path, pattern):
    names = ["bus", "test tube", "train"]
    paint(tmp_path / "alone", lambda label, n, **_: pattern.format(name=names[label], n=n), [TRAIN])
    assert_made_split(open_dataset(tmp_path / "alone"), names)
    paint(tmp_path / "split", lambda split, label, n, **_: f"{split}/" + pattern.format(name=names[label], n=n))
    assert_read(open_dataset(tmp_path / "split"), names)


@pytest.mark.parametrize("flat", ["test_images", "TestSet", "val_imgs/images", "unlabeled_test", "test2017"])
def test_flat_test_images_beside_the_classes_are_not_a_class(tmp_path, flat):
    paint(tmp_path, "{name}/{n}.png", [TRAIN])
    rows = paint(tmp_path / flat, "t{n}.png", [TEST])
    assert_made_split(open_dataset(tmp_path))
    write(tmp_path / f"{flat.split('/')[0]}.csv", "image,label", *listed(rows, "{path},{name}"))
    assert_read(open_dataset(tmp_path))


def test_a_bare_test_folder_among_the_classes_needs_the_key(tmp_path):
    names = ["control", "sham", "test"]
    paint(tmp_path, lambda label, n, **_: f"{names[label]}/{n}.png", [TRAIN])
    with pytest.raises(UserError, match="could be a class"):
        open_dataset(tmp_path)
    assert_made_split(open_dataset(tmp_path, class_level=1), names)


@pytest.mark.parametrize(
    ("pattern", "file", "line", "names"),
    [
        ("images/{name}/{n}.jpg", "{split}.txt", "{path} {label}", NAMES),
        ("images/my photo {n}.jpg", "{split}.txt", "{path} {label}", NUMBERS),
        ("images/{n}.jpg", "{split}_list.txt", "{n}.jpg\t{name}", NAMES),
        ("images/{n}.jpg", "lists/{split}.txt", "./{path},{label}", NUMBERS),
        ("{split}/{n}.jpg", "{split}.txt", "{n}.jpg {label}", NUMBERS),
        ("real/{name}/real_{n}.jpg", "real_{split}.txt", "{path} {label}", NAMES),
        ("images/{name}/{n}.jpg", "{split}.txt", "{name}/{n}.jpg", NAMES),
    ],
)
def test_lists_of_paths_and_labels(tmp_path, pattern, file, line, names):
    rows = paint(tmp_path, pattern)
    for split in TRAIN, TEST:
        write(tmp_path / file.format(split=split), *listed(rows, line, split))
    assert_read(open_dataset(tmp_path), names)
    assert_read(open_dataset(tmp_path / file.format(split=TRAIN)), names)


def test_domainnet_is_read_one_domain_at_a_time(tmp_path, monkeypatch):
    for domain in "real", "sketch":
        rows = paint(tmp_path, domain + "/{name}/{n}.jpg")
        for split in TRAIN, TEST:
            write(tmp_path / f"{domain}_{split}.txt", *listed(rows, "{path} {label}", split))
    assert_read(open_dataset(tmp_path / "sketch"))
    with pytest.raises(UserError, match=r"(?s)Give one of them.*real_train\.txt"):
        open_dataset(tmp_path)
    monkeypatch.chdir(tmp_path / "real")
    assert_read(open_dataset("."))


def test_the_numbers_of_a_list_order_its_classes(tmp_path):
    names = ["zebra", "yak", "ox"]
    rows = paint(tmp_path, lambda label, n, **_: f"images/{names[label]}/{n}.jpg")
    for split in TRAIN, TEST:
        write(tmp_path / f"{split}.txt", *listed(rows, "{path} {label}", split))
    assert_read(open_dataset(tmp_path), names)


@pytest.mark.parametrize("written", ["{}", "{}.0", " {} ", "{:.18e}"])
def test_whole_number_labels_order_as_numbers(tmp_path, written):
    rows = [row | {"name": written.format((-1, 9, 10)[row["label"]])} for row in paint(tmp_path, "{split}/{n}.png")]
    assert_read(open_dataset(table("manifest", tmp_path, rows)), ["-1", "9", "10"])


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize("pattern", ["{split}/{n}.png", "{split}/part{half}/{n}.png", "{split}/id{label}/{n}.png"])
def test_hugging_face_metadata_gives_the_labels(tmp_path, suffix, pattern):
    rows = paint(tmp_path, lambda **row: pattern.format(**row, half=row["n"] % 2))
    for split in TRAIN, TEST:
        some = [{"file_name": r["path"].partition("/")[2], "label": r["name"]} for r in rows if r["split"] == split]
        file = tmp_path / split / f"metadata.{suffix}"
        if suffix == "parquet":
            pq.write_table(pa.Table.from_pylist(some), file)
        elif suffix == "jsonl":
            write(file, *map(json.dumps, some))
        else:
            write(file, "file_name,label", *listed(some, "{file_name},{label}"))
    assert_read(open_dataset(tmp_path))


@pytest.mark.parametrize(
    ("file", "header", "line"),
    [
        ("train_labels.csv", "id,label", "a{n},{name}"),
        ("labels.csv", "id,breed", "a{n},{name}"),
        ("trainLabels.csv", "label,image_id", "{name},a{n}.jpg"),
        ("train.tsv", "species\tsnapshot", "{name}\ta{n}.jpg"),
    ],
)
def test_a_contests_table_of_ids(tmp_path, file, header, line):
    write(tmp_path / file, header, *listed(paint(tmp_path, "train/a{n}.jpg", [TRAIN]), line))
    write(tmp_path / "sample_submission.csv", header, *listed(paint(tmp_path, "test/a{n}.jpg", [TEST]), line))
    for root in tmp_path, tmp_path / file:
        assert_made_split(open_dataset(root))


@pytest.mark.parametrize(
    "whole",
    [
        lambda rows: {row["path"]: row["name"] for row in rows},
        lambda rows: [{"file": row["path"], "class": row["name"]} for row in rows],
    ],
)
def test_labels_in_json(tmp_path, whole):
    write(tmp_path / "labels.json", json.dumps(whole(paint(tmp_path, "{split}/{n}.png"))))
    assert_read(open_dataset(tmp_path))


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("labels.csv", lambda rows: ["path,label", *listed(rows, "{path},{other}")]),
        ("data.csv", lambda rows: ["filename,class", *listed(rows, "{n}.png,{other}")]),
        ("metadata.csv", lambda rows: ["file_name,breed", *listed(rows, "{path},{other}")]),
        ("annotations.csv", lambda rows: ["kind,where", *listed(rows, "{other},{path}")]),
        ("annotations.json", lambda rows: [json.dumps({"images": [{"file_name": row["path"]} for row in rows]})]),
        ("labels.xml", lambda rows: listed(rows, '<image name="{n}.png" label="{other}"/>')),
        ("labels.xlsx", lambda rows: ["PK"]),
    ],
)
def test_a_file_that_may_give_other_classes_than_the_folders_is_never_ignored(tmp_path, file, text):
    write(tmp_path / file, *text([row | {"other": row["n"] % 2} for row in paint(tmp_path, "{split}/{name}/{n}.png")]))
    with pytest.raises(UserError, match=f"{file}.*class_level"):
        open_dataset(tmp_path)
    assert_read(open_dataset(tmp_path, class_level=1))


@pytest.mark.parametrize(
    ("file", "header", "line"),
    [
        ("labels.csv", "path,label", "{path},{label}"),
        ("metadata.csv", "file_name,text", "{path},photo number {n}"),
        ("sizes.csv", "path,width", "{path},{label}0"),
        ("results.csv", "epoch,loss", "{n},0.{n}"),
        ("checksums.txt", "", "abc{n}  {path}"),
        ("sweep_test.yaml", "", "- {n}"),
    ],
)
def test_a_file_that_adds_nothing_changes_nothing(tmp_path, file, header, line):
    rows = paint(tmp_path, "{split}/{name}/{n}.png")
    before = open_dataset(tmp_path).provenance
    write(tmp_path / file, header, *listed(rows, line))
    assert open_dataset(tmp_path).provenance == before


@pytest.mark.parametrize("class_level", [None, 1])
@pytest.mark.parametrize(
    ("file", "header", "line"),
    [("info.csv", "path,label,split", "{path},{name},{split}"), ("splits.csv", "image,phase", "{n}.png,{split}")],
)
def test_a_table_beside_class_folders_gives_their_split(tmp_path, file, header, line, class_level):
    write(tmp_path / file, header, *listed(paint(tmp_path, "{name}/{n}.png"), line))
    assert_read(open_dataset(tmp_path, class_level=class_level))


def test_a_sets_own_lists_choose_among_its_images(tmp_path):
    rows = paint(tmp_path, "{split}/{name}/{n}.png")
    paint(tmp_path, "train/{name}/rejected{n}.png", [VAL])
    for split in TRAIN, TEST:
        write(tmp_path / f"{split}.txt", *listed(rows, "{path} {label}", split))
    assert_read(open_dataset(tmp_path))


@pytest.mark.parametrize("missing", ["nan", "NA", "#N/A"])
def test_a_missing_number_is_not_a_class(tmp_path, missing):
    rows = [row | {"name": row["label"] or missing} for row in paint(tmp_path, "{split}/{n}.png")]
    with pytest.raises(UserError, match="line 3 has no label"):
        open_dataset(table("manifest", tmp_path, rows))


def test_a_numbered_list_goes_with_the_test_list_of_its_number(tmp_path):
    rows = paint(tmp_path, "images/{name}/{n}.jpg")
    for number, (train, test) in enumerate([(TRAIN, TEST), (TEST, TRAIN)], start=1):
        write(tmp_path / f"Training_0{number}.txt", *listed(rows, "/{name}/{n}.jpg", train))
        write(tmp_path / f"Testing_0{number}.txt", *listed(rows, "/{name}/{n}.jpg", test))
    assert_read(open_dataset(tmp_path / "Training_01.txt"))
    with pytest.raises(UserError, match="Several files list"):
        open_dataset(tmp_path)


def test_a_test_list_whose_images_are_absent_is_refused(tmp_path):
    rows = paint(tmp_path, "{split}/{n}.jpg")
    for split in TRAIN, TEST:
        write(tmp_path / f"{split}.txt", *listed(rows, "{path} {label}", split))
    shutil.rmtree(tmp_path / TEST)
    for root in tmp_path, tmp_path / "train.txt", tmp_path / "test.txt":
        with pytest.raises(UserError, match=r"None of the images that .*test\.txt lists"):
            open_dataset(root)


def test_a_split_in_files_that_cannot_be_read_is_not_replaced_by_a_made_one(tmp_path):
    paint(tmp_path, "Images/{name}/{n}.jpg", [TRAIN])
    for split in TRAIN, TEST:
        write(tmp_path / f"{split}_list.mat")
    with pytest.raises(UserError, match=r"test_list\.mat may give"):
        open_dataset(tmp_path)
    assert_made_split(open_dataset(tmp_path, class_level=2))


def test_a_table_that_has_lost_its_labels_does_not_leave_one_class(tmp_path):
    write(tmp_path / "all.csv", "path,label", *listed(paint(tmp_path, "images/{n}.jpg"), "{path},"))
    with pytest.raises(UserError, match=r"all\.csv gives them no labels"):
        open_dataset(tmp_path)


def test_an_id_that_fits_two_images_is_refused(tmp_path):
    write(tmp_path / "labels.csv", "id,label", *listed(paint(tmp_path, "images/{n}.png", [TRAIN]), "{n},{name}"))
    shutil.copy(tmp_path / "images/1.png", tmp_path / "images/1.jpg")
    with pytest.raises(UserError, match=r"line 2: 1 could be .*1\.jpg or .*1\.png"):
        open_dataset(tmp_path)


def test_an_unknown_layout_is_shown_with_the_manifest_that_would_do(tmp_path):
    paint(tmp_path, "{split}/{name}.{n}.png")
    write(tmp_path / "README")
    with pytest.raises(UserError, match=r"(?s)README.*train/ \(6 entries, such as ant\.2\.png\).*path,label,split"):
        open_dataset(tmp_path)


def test_labels_as_arrays_of_one(tmp_path):
    train, test = ([(encoded(label, split), np.array([label])) for label in LABELS] for split in (TRAIN, TEST))
    assert_read(convert(train, tmp_path / "shards", test=test), NUMBERS)
