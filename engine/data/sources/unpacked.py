"""A folder of images, with or without tables beside them. A table is never ignored unless it repeats the folders."""

import logging
import os
import re
from collections import Counter
from pathlib import Path

from ...errors import UserError
from ..dataset import Listing, Reading
from ..decoding import SourceSplit
from ..text import bullets, heading, is_one_to_one, split_word
from .files import Record, list_files
from .folder import FolderReading, read_folders
from .locating import Locator
from .manifest import Manifest, joined, list_manifests, resolve, split_of_table
from .parquet import holds_images
from .splits import SPLIT_HEADINGS, TRAIN
from .tables import TABLE_SUFFIXES, Table, read_table
from .walking import files_ending, subfolders, unwrapped

logger = logging.getLogger("onward")

# Hugging Face's names. Such a file holds for the images beside and below it.
METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
TELLING_NAME = re.compile("label|annot|meta|manifest|list|truth|trainval", re.IGNORECASE)
# Kaggle's example of an answer has the columns of a label file, and made-up labels.
EXAMPLE_NAME = re.compile("submission", re.IGNORECASE)
# More text files than this in one folder are captions or boxes, one for each image.
FEW_TABLES = 100


def list_unpacked(root: Path, reading: Reading) -> Listing[SourceSplit]:
    root = next((folder for folder in unwrapped(root) if has_splits_or_tables(folder)), root)
    ignored: list[str] = []
    folders: FolderReading | UserError
    try:
        folders = read_folders(root, reading, ignored)
    except UserError as error:
        folders = error
    nested = [Path(path) for path in ignored if path.lower().endswith(METADATA)]
    manifests = read_manifests(root, list(dict.fromkeys([*table_files(root), *nested])), folders, reading)
    if isinstance(folders, UserError):
        if not any(record.split == TRAIN and record.label for one in manifests for record in one.records):
            raise folders
    elif not manifests or folders_suffice(root, manifests, folders, reading):
        for note in folders.notes:
            logger.warning(note)
        provenance = {"kind": "image folder", "class_level": folders.level}
        return list_files(root, folders.records, reading, provenance, folders.class_names)
    training = [one.table.file for one in manifests if any(record.split == TRAIN for record in one.records)]
    if len(training) > 1 and any(file.name.lower() not in METADATA for file in training):
        raise UserError(
            f"Several files list training images in {root}. Give one of them as the data:{bullets(training)}"
        )
    logger.info(f"Reading the images that these files list:{bullets(one.table.file for one in manifests)}")
    return list_manifests(root, manifests, reading)


def has_splits_or_tables(folder: Path) -> bool:
    return any(split_word(inner.name) for inner in subfolders(folder)) or bool(tables_in(folder, depth=0))


def tables_in(folder: Path, depth: int) -> list[Path]:
    """The files that may list images, going by their names."""
    files = [file for file in files_ending(folder, (*TABLE_SUFFIXES, *METADATA), depth) if not holds_images(file)]
    crowded = {parent for parent, count in Counter(file.parent for file in files).items() if count > FEW_TABLES}
    return [
        file
        for file in files
        if file.name.lower() in METADATA
        or (is_telling(file) and file.parent not in crowded)
        or (file.parent == folder and file.suffix.lower() != ".txt" and not EXAMPLE_NAME.search(file.stem))
    ]


def is_telling(file: Path) -> bool:
    return bool(TELLING_NAME.search(file.stem) or split_word(file.stem)) and not EXAMPLE_NAME.search(file.stem)


def table_files(root: Path) -> list[Path]:
    # DomainNet's lists lie beside each domain's folder.
    outside = [root.parent / f"{root.name}_{split}.txt" for split in ("train", "val", "test")]
    return tables_in(root, depth=2) + [file for file in outside if root.name and file.is_file()]


def read_manifests(
    root: Path, files: list[Path], folders: FolderReading | UserError, reading: Reading
) -> list[Manifest]:
    """Those of the files that list images."""
    locator, manifests = Locator(root), []
    for file in files:
        try:
            table = read_table(file)
        except UserError:
            if is_telling(file):
                raise
            continue
        if not (locate := locator.for_table(file, table.paths)):
            if file.name.lower() in METADATA and table.labels:
                raise UserError(f"None of the images that {file} lists are there, such as '{table.paths[0]}'.")
            continue
        if isinstance(folders, UserError):
            table.guess_labels()
        manifest = resolve(table, locate, split_of_table(root, file) or TRAIN)
        if table.labels is None and reading.class_level is None and file.name.lower() in METADATA:
            refuse_unnamed_labels(table, manifest.records)
        if table.labels or manifest.has_split_column or split_of_table(root, file.with_suffix("")) or has_flag(table):
            manifests.append(manifest)
    # Beside train.txt and test.txt, a list of all images adds nothing.
    by_split = [one for one in manifests if split_of_table(root, one.table.file)]
    return by_split if any(split_of_table(root, one.table.file) == TRAIN for one in by_split) else manifests


def has_flag(table: Table) -> bool:
    return any(split_word(name) for name in table.others)


def refuse_unnamed_labels(table: Table, by_folder: list[Record]) -> None:
    """A column such as `breed` may hold the labels, unless some column only repeats the folders' names."""
    columns = [name for name in table.others if table.has_few_values(name) and heading(name) not in SPLIT_HEADINGS]
    folders = [record.label for record in by_folder]
    if columns and not any(is_one_to_one(zip(table.others[name], folders, strict=False)) for name in columns):
        raise UserError(
            f"{table.file} has no column `label`, but `{columns[0]}` could hold the classes. If it does, rename it. "
            "If the folders are the classes, set `data.class_level=1` or `--class-level 1`."
        )


def folders_suffice(root: Path, manifests: list[Manifest], folders: FolderReading, reading: Reading) -> bool:
    """Whether the tables say nothing that the folders do not. Raises if it is unclear which of them to believe."""
    known = {os.path.normpath(record.path): record for record in folders.records}
    rows = joined(manifests)
    pairs = [(row, known[row.path]) for row in rows if row.path in known]
    labelled = {row.path for one in manifests if one.table.labels for row in one.records if row.label}
    same_classes = is_one_to_one((row.label, own.label) for row, own in pairs if row.path in labelled)
    if not same_classes and reading.class_level is None:
        if all(one.table.file.name.lower() in METADATA or split_word(one.table.file.stem) for one in manifests):
            return False
        raise UserError(
            f"{manifests[0].table.file} gives other classes than the folders in {root}. To use it, give that file as "
            f"the data. To use the folders, set `data.class_level={folders.level}` or `--class-level {folders.level}`."
        )
    if all(row.split == TRAIN or not row.label for row in rows):
        return True
    trained = {path for path, record in known.items() if record.split == TRAIN}
    listed = {row.path for row in rows if row.split == TRAIN}
    same_sides = all((row.split == TRAIN) == (own.split == TRAIN) for row, own in pairs)
    return same_sides and len(trained) < len(known) and (not listed or listed == trained)
