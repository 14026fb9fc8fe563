"""The files beside a folder's images that may give their labels or splits. None that does is passed over."""

import re
from collections import Counter
from pathlib import Path

from ...errors import UserError
from ..splits import SPLIT_HEADINGS, TRAIN, paired
from ..text import heading, is_one_to_one, split_word, tidy
from .files import Record
from .locating import Locator
from .manifest import Manifest, require_held_out_images, resolve, split_of_table
from .parquet import holds_images
from .tables import METADATA, TABLE_SUFFIXES, Table, is_metadata, lists_absent_images, read_table
from .walking import files_ending, has_image_suffix

SPREADSHEETS = (".xlsx", ".xls", ".ods")
UNREAD_SUFFIXES = (*SPREADSHEETS, ".xml", ".yaml", ".yml")
TELLING_NAME = re.compile("label|annot|meta|manifest|list|truth|trainval|split", re.IGNORECASE)
# Kaggle's example of an answer has the columns of a label file, and made-up labels.
EXAMPLE_NAME = re.compile("submission", re.IGNORECASE)
# More text files than this in one folder are captions or boxes, one for each image.
FEW_TABLES = 100
PROBED_BYTES = 1 << 22
USE_FOLDERS = "To go by the folders, set `data.class_level` or `--class-level` to the level of the classes, usually 1."


def sidecars_in(folder: Path, depth: int) -> list[Path]:
    """The files that may list images, going by their names."""
    files = files_ending(folder, (*TABLE_SUFFIXES, *UNREAD_SUFFIXES, *METADATA), depth)
    crowded = {parent for parent, count in Counter(file.parent for file in files).items() if count > FEW_TABLES}
    return [
        file
        for file in files
        if (is_metadata(file) and not holds_images(file))
        or (is_telling(file) and not is_metadata(file) and file.parent not in crowded)
        or (file.parent == folder and file.suffix.lower() in (".csv", ".tsv", ".jsonl") and not is_example(file))
    ]


def is_example(file: Path) -> bool:
    return bool(EXAMPLE_NAME.search(file.stem))


def is_telling(file: Path) -> bool:
    return bool(TELLING_NAME.search(file.stem) or split_word(file.stem)) and not is_example(file)


def find_sidecars(root: Path, not_images: list[str]) -> list[Path]:
    """`not_images` are the other files that were seen among the images, at any depth."""
    # DomainNet's lists lie beside each domain's folder.
    whole = root.absolute() if root.name in ("", "..") else root
    outside = [whole.parent / f"{whole.name}_{split}.txt" for split in ("train", "val", "test")]
    nested = [Path(path) for path in not_images if path.lower().endswith(METADATA)]
    return list(dict.fromkeys([*sidecars_in(root, depth=2), *filter(Path.is_file, outside), *nested]))


def read_sidecars(root: Path, files: list[Path], has_class_folders: bool, trusts_folders: bool) -> list[Manifest]:
    """Those of the files that give labels or splits. `trusts_folders` if the user has declared them the classes."""
    locator, manifests, without_images = Locator(root), [], []
    for file in files:
        try:
            table = None if file.suffix.lower() in UNREAD_SUFFIXES else read_table(file)
        except UserError:
            if is_telling(file) and file.suffix.lower() != ".json" and not trusts_folders:
                raise
            table = None
        if table and not (table.has_header or is_telling(file) or any(map(has_image_suffix, table.paths))):
            continue  # a table of something else, whose first column may count up as the images' names do
        if table is None or not (locate := locator.for_table(file, table.paths)):
            if not trusts_folders:
                refuse_unread(file, table, locator)
                without_images += [table] if table else []
            continue
        if not has_class_folders:
            table.guess_labels()
        manifest = resolve(table, locate, split_of_table(root, file) or TRAIN)
        if table.labels is None and TELLING_NAME.search(file.stem) and has_class_folders and not trusts_folders:
            refuse_unnamed_labels(table, manifest.records)
        has_flag = any(split_word(name) for name in table.others)
        if table.labels or manifest.has_split_column or split_of_table(root, file) or has_flag:
            manifests.append(manifest)
    if not has_class_folders:
        require_held_out_images(manifests, without_images)
    # Beside train.txt and test.txt, a list of all images adds nothing.
    by_split = [one for one in manifests if split_of_table(root, one.table.file)]
    return by_split if any(split_of_table(root, one.table.file) == TRAIN for one in by_split) else manifests


def refuse_unread(file: Path, table: Table | None, locator: Locator) -> None:
    if table and table.labels and is_metadata(file):
        raise lists_absent_images(table)
    if file.suffix.lower() in SPREADSHEETS or names_images(file, locator):
        raise in_another_form(file)


def refuse_binary_split(root: Path) -> None:
    """Such as the `train_list.mat` and `test_list.mat` of Stanford Dogs."""
    files = {file.name: file for file in files_ending(root, (".mat", ".npy", ".pkl"), depth=1)}
    if names := paired(files):
        raise in_another_form(files[min(names)])


def in_another_form(file: Path) -> UserError:
    return UserError(
        f"{file} may give the images' classes or splits, but in a form or with paths that Onward cannot follow. Write "
        f"it as a CSV file with the columns path, label and split, and give that. {USE_FOLDERS}"
    )


def names_images(file: Path, locator: Locator) -> bool:
    with file.open("rb") as opened:
        text = opened.read(PROBED_BYTES).replace(b"\0", b"").decode(errors="replace")
    names = {tidy(word) for word in set(re.findall(r"[\w.-]+", text)) if "." in word}
    return len(names) > 1 and len(names & locator.by_ending(1).keys()) > 1


def refuse_unnamed_labels(table: Table, by_folder: list[Record]) -> None:
    """A column such as `breed` may hold the labels, unless some column only repeats the folders' names."""
    columns = [
        name
        for name, cells in table.others.items()
        if table.has_few_values(name) and heading(name) not in SPLIT_HEADINGS and not all(map(split_word, set(cells)))
    ]
    folders = [record.label for record in by_folder]
    if columns and not any(is_one_to_one(zip(table.others[name], folders, strict=False)) for name in columns):
        raise UserError(
            f"{table.file} has no column `label`, but `{columns[0]}` could hold the classes. If it does, rename it. "
            + USE_FOLDERS
        )
