"""A folder of images, with or without tables beside them: whether the folders or the tables are to be believed."""

import logging
import os
from pathlib import Path

from ...errors import UserError
from ..dataset import Listing, Reading
from ..decoding import SourceSplit
from ..splits import TRAIN
from ..text import TRAIN_WORDS, bullets, is_one_to_one, split_word
from .files import Record, list_files
from .folder import read_folders, unknown_layout
from .manifest import Manifest, joined, list_manifests, require_sound
from .sidecars import find_sidecars, read_sidecars, refuse_binary_split, sidecars_in
from .tables import is_metadata
from .walking import subfolders, unwrapped

logger = logging.getLogger("onward")

# What the folders say of each image, by its path.
Known = dict[str, Record]


def list_unpacked(root: Path, reading: Reading) -> Listing[SourceSplit]:
    root = next((folder for folder in unwrapped(root) if has_splits_or_tables(folder)), root)
    not_images: list[str] = []
    try:
        folders = read_folders(root, reading, not_images)
    except UserError:
        if manifests := tables_with_labels(root, not_images):
            return list_tables(root, manifests, reading)
        raise
    trusts_folders = reading.class_level is not None
    is_one_folder = len({record.label for record in folders.records if record.split == TRAIN}) == 1
    if is_one_folder and not trusts_folders and (files := find_sidecars(root, not_images)):
        if manifests := tables_with_labels(root, not_images):
            return list_tables(root, manifests, reading)
        raise unknown_layout(root, f"The images are not in class folders, and {files[0]} gives them no labels")
    manifests = read_sidecars(root, find_sidecars(root, not_images), True, trusts_folders)
    records = folders.records
    if unused := [one for one in manifests if one.table.file != folders.label_file]:
        known = {os.path.normpath(record.path): record for record in records}
        if not trusts_folders and gives_other_classes(root, unused, known, folders.level):
            return list_tables(root, manifests, reading)
        if gives_other_split(unused, rows := joined(unused), known):
            if not trusts_folders:
                return list_tables(root, manifests, reading)
            require_sound(unused)
            records = [known[row.path]._replace(split=row.split) for row in rows if row.path in known]
    if not trusts_folders and all(record.split == TRAIN for record in records):
        refuse_binary_split(root)
    for note in folders.notes:
        logger.warning(note)
    provenance = {"kind": "image folder", "class_level": folders.level}
    return list_files(root, records, reading, provenance, folders.class_names)


def has_splits_or_tables(folder: Path) -> bool:
    return any(split_word(inner.name) for inner in subfolders(folder)) or bool(sidecars_in(folder, depth=0))


def tables_with_labels(root: Path, not_images: list[str]) -> list[Manifest]:
    """For images that are not in class folders. None at all, unless they label training images."""
    manifests = read_sidecars(root, find_sidecars(root, not_images), has_class_folders=False, trusts_folders=False)
    has_labels = any(record.split == TRAIN and record.label for one in manifests for record in one.records)
    return manifests if has_labels else []


def list_tables(root: Path, manifests: list[Manifest], reading: Reading) -> Listing[SourceSplit]:
    logger.info(f"Reading the images that these files list:{bullets(one.table.file for one in manifests)}")
    return list_manifests(root, manifests, reading)


def gives_other_classes(root: Path, manifests: list[Manifest], known: Known, level: int) -> bool:
    """Raises if they do, but nothing in their names says that they are the data set's own."""
    differing = [one.table.file for one in manifests if one.table.labels and not repeats_folders(one, known)]
    if doubtful := [file for file in differing if not (is_metadata(file) or split_word(file.stem))]:
        raise UserError(
            f"{doubtful[0]} gives other classes than the folders in {root}. To use it, give that file as the data. "
            f"To use the folders, set `data.class_level={level}` or `--class-level {level}`."
        )
    return bool(differing)


def repeats_folders(manifest: Manifest, known: Known) -> bool:
    pairs = {(label, known[path].label) for path, label, _ in manifest.records if label and path in known}
    renames = is_metadata(manifest.table.file) and any(label != own and not label.isdecimal() for label, own in pairs)
    return is_one_to_one(pairs) and not renames


def gives_other_split(manifests: list[Manifest], rows: list[Record], known: Known) -> bool:
    if all(row.split == TRAIN or not row.label for row in rows):
        return False
    trained = {path for path, record in known.items() if record.split == TRAIN}
    sides_differ = any((row.split == TRAIN) != (row.path in trained) for row in rows if row.path in known)
    if sides_differ or len(trained) == len(known):
        return True
    # `train.txt` chooses among the images in `train/`. A list such as `train_100.txt` is one of several subsets.
    is_own = any(is_metadata(one.table.file) or one.table.file.stem.lower() in TRAIN_WORDS for one in manifests)
    return is_own and sum(row.split == TRAIN for row in rows) not in (0, len(trained))
