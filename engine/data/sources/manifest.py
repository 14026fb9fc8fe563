"""A data set that tables describe: a row for each image, with its path, its label and perhaps its split."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...errors import UserError
from ..dataset import Listing, Reading
from ..decoding import SourceSplit
from ..splits import TRAIN, pattern, refuse_split_flags, split_of, splits_in_columns, splits_in_paths
from ..text import TEST_WORDS, bullets, heading, is_one_to_one, is_split_name, tidy
from .files import Record, list_files
from .labelled import WHOLE_NUMBER, in_label_order
from .locating import Locate, Locator, join
from .tables import Table, is_metadata, lists_absent_images, needs_header, read_table
from .walking import files_ending, has_image_suffix


@dataclass
class Manifest:
    """A table with its images found. Its `problems` are raised only if it is used."""

    table: Table
    records: list[Record]
    problems: list[str]
    has_split_column: bool


def list_manifest(file: Path, reading: Reading) -> Listing[SourceSplit]:
    table, locator = read_table(file), Locator(file.parent, is_given=True)
    table.guess_labels()
    locate = locator.for_table(file, table.paths)
    if not (table.has_header or locate) and table.paths and has_image_suffix(table.paths[0]) and not table.problems:
        raise lists_absent_images(table)
    if (table.has_header and table.labels is None) or not (table.has_header or locate):
        raise needs_header(file)
    manifests = [resolve(table, locate or (lambda path, _: [join(str(file.parent), path)]), TRAIN)]
    if not table.has_header and split_of(file.stem) == TRAIN:
        others = [read_table(other) for other in held_out_lists(file)]
        for other in others:
            if locate := locator.for_table(other.file, other.paths):
                manifests.append(resolve(other, locate, split_of(other.file.stem) or TRAIN))
        require_held_out_images(manifests, others)
    return list_manifests(file.parent, manifests, reading)


def held_out_lists(train_list: Path) -> list[Path]:
    """`real_test.txt` for `real_train.txt`, and of several numbered partitions the one with its number."""
    files = files_ending(train_list.parent, (train_list.suffix.lower(),))
    files = [f for f in files if split_of(f.stem) in TEST_WORDS and pattern(f.stem) == pattern(train_list.stem)]
    return [f for f in files if re.findall(r"\d+", f.stem) == re.findall(r"\d+", train_list.stem)] or files


def require_held_out_images(manifests: Sequence[Manifest], tables: Sequence[Table]) -> None:
    """A test list whose images were not unpacked must not give way to a made split."""
    if all(record.split == TRAIN for manifest in manifests for record in manifest.records):
        expected = {file for manifest in manifests for file in held_out_lists(manifest.table.file)}
        if lost := [table for table in tables if table.file in expected and table.labels]:
            raise lists_absent_images(lost[0])


def split_of_table(root: Path, file: Path) -> str | None:
    """By its own name, or else by its folder's."""
    folders = [name for name in file.parent.parts[len(root.parts) :] if is_split_name(name)]
    return split_of(file.stem) or (split_of(folders[-1]) if folders else None)


def resolve(table: Table, locate: Locate, split: str) -> Manifest:
    """`split` holds for all rows, unless a column says otherwise."""
    labels = table.labels or [""] * len(table.paths)
    problems = list(table.problems)
    for name, cells in table.others.items():
        if heading(name) == "split":
            unknown = {cell for cell in set(cells) if not split_of(cell)}
            rows = ((line, cell) for line, cell in zip(table.lines, cells, strict=True) if cell in unknown)
            problems += [f"line {line}: the split '{cell}' is not train, val or test" for line, cell in rows]
    # Without labels, the folders stand in for them.
    classes = table.labels or [path.rpartition("/")[0] for path in table.paths]
    column = None if problems or split != TRAIN else splits_in_columns(table.file, table.others, classes)
    records, first_line = [], dict[str, int]()
    for line, written, label, mark in zip(
        table.lines, table.paths, labels, column or [split] * len(labels), strict=True
    ):
        found = locate(written, mark) if written else []
        if len(found) != 1:
            cause = f"{written} could be {found[0]} or {found[1]}" if found else f"there is no image '{written}'"
            problems.append(f"line {line}: {cause}")
            continue
        if first_line.setdefault(found[0], line) != line:
            problems.append(f"line {line}: {written} is already on line {first_line[found[0]]}")
        if table.labels and not label and mark == TRAIN:
            problems.append(f"line {line} has no label")
        records.append(Record(found[0], label or None, mark))
    if table.labels is None and len(set(names := folder_names(records))) > 1:
        records = [record._replace(label=name) for record, name in zip(records, names, strict=True)]
    return Manifest(table, records, problems, column is not None)


def folder_names(records: Sequence[Record]) -> list[str]:
    return [tidy(record.path.rpartition("/")[0].rpartition("/")[2]) for record in records]


def joined(manifests: Sequence[Manifest]) -> list[Record]:
    """All rows, with the splits that their paths give if nothing else gives any."""
    records = [record for manifest in manifests for record in manifest.records]
    if any(manifest.has_split_column for manifest in manifests) or any(record.split != TRAIN for record in records):
        return records
    if splits := splits_in_paths([record.path for record in records], [record.label for record in records]):
        return [Record(path, label, split) for (path, label, _), split in zip(records, splits, strict=True)]
    for manifest in manifests:
        refuse_split_flags(manifest.table.file, manifest.table.others)
    return records


def require_sound(manifests: Sequence[Manifest]) -> None:
    for manifest in manifests:
        if manifest.problems:
            raise UserError(f"Correct these rows of {manifest.table.file}:{bullets(manifest.problems)}")


def list_manifests(root: Path, manifests: Sequence[Manifest], reading: Reading) -> Listing[SourceSplit]:
    require_sound(manifests)
    listed = {one.table.file: {record.split for record in one.records} for one in manifests}
    for split in (TRAIN, *TEST_WORDS):
        files = [file for file, splits in listed.items() if split in splits]
        if len(files) > 1 and not all(map(is_metadata, files)):
            raise UserError(
                f"Several files list the {split} images of {root}. Give one of them as the data, or move the others "
                f"away:{bullets(files)}"
            )
    records = sorted(joined(manifests), key=lambda record: tidy(record.path))  # sorting a sheet must change nothing
    class_names = None
    if not any(manifest.table.has_header for manifest in manifests):
        records, class_names = named_by_folders(records)
    names = {tidy(manifest.table.file.name) for manifest in manifests}
    return list_files(root, records, reading, {"kind": "manifest", "tables": sorted(names)}, class_names)


def named_by_folders(records: list[Record]) -> tuple[list[Record], list[str] | None]:
    """Where a list's numbers each stand for one folder, the folders name the classes and the numbers order them."""
    trained = [record for record in records if record.split == TRAIN]
    pairs = set(zip((str(record.label) for record in trained), folder_names(trained), strict=True))
    name_of = dict(pairs)
    are_numbers = {record.label for record in records} <= set(filter(WHOLE_NUMBER.fullmatch, name_of))
    if not (are_numbers and is_one_to_one(pairs)):
        return records, None
    named = [Record(path, name_of[str(label)], split) for path, label, split in records]
    return named, [name_of[number] for number in in_label_order(name_of)]
