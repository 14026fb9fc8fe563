"""Image folders: `train/<class>/` beside `val/` or `test/`, or class folders alone."""

import os
from collections import Counter
from dataclasses import dataclass, field
from functools import cache
from itertools import chain
from pathlib import Path

from ...errors import UserError
from ..dataset import Reading
from ..splits import TRAIN, choose_test, paired, split_of, splits_in_folders, splits_in_paths
from ..text import TEST_WORDS, TRAIN_WORDS, bullets, is_split_name, split_word, tidy
from .files import Record
from .imagenet import find_label_file, label_flat_folder
from .levels import class_level
from .walking import entries, has_image_suffix, holds_output, images_below, is_only_output, subfolders, undoubled, walk

LAYOUTS = """\
An image folder holds train/<class>/ and val/<class>/, or class folders alone. For any other layout, write a CSV file \
like this, and give that:
  path,label,split
  images/001.jpg,cat,train
  images/002.jpg,cat,test"""
# Words in the names of folders that lie beside a training split, and are neither a split nor a class.
SPARE_WORDS = ("pred", "unlabel", "extra", "infer", "sample")


@dataclass
class FolderReading:
    """What the folders alone say of the images. `notes` are for the user, if this reading is the one used."""

    records: list[Record] = field(default_factory=list)
    class_names: list[str] = field(default_factory=list)
    level: int = 1
    label_file: Path | None = None  # of a flat test folder
    notes: list[str] = field(default_factory=list)


def read_folders(root: Path, reading: Reading, ignored: list[str]) -> FolderReading:
    """Adds the files that are not images to `ignored`."""
    found = FolderReading()
    folders = [folder for folder in subfolders(root) if not is_only_output(folder)]
    train_folder = find_train_folder(root, folders, reading)
    test_folder = find_test_folder(root, train_folder, folders, reading, found.notes)
    if train_folder == root:
        spare = [folder for folder in folders if is_flat_test(folder, reading)]
        tops = {TRAIN: [folder for folder in folders if folder not in spare]}
    else:
        tops = {TRAIN: subfolders(train_folder := undoubled(train_folder))}
    bases = {TRAIN: train_folder}
    if test_folder and not is_flat(test_folder):
        bases[test_folder.name] = undoubled(test_folder)
        tops[test_folder.name] = subfolders(bases[test_folder.name])
    images = {split: [path for top in tops[split] for path in images_below(top, ignored)] for split in tops}
    if not images[TRAIN]:
        raise unknown_layout(root, f"Found no class folders with images in {train_folder}")
    nests = {split: nesting(base, images[split]) for split, base in bases.items()}
    marks = split_marks(images[TRAIN], nests[TRAIN], test_folder, reading)
    splits = marks or [split for split, paths in images.items() for _ in paths]
    rows = list(zip(chain(*images.values()), chain(*nests.values()), splits, strict=True))
    sides = [Counter(nest for _, nest, split in rows if (split == TRAIN) == side) for side in (True, False)]
    found.level = level = class_level(root, [side for side in sides if side], reading.class_level)
    found.records = [Record(path, nest[level - 1], split) for path, nest, split in rows if len(nest) >= level]
    names = {str(record.label) for record in found.records}
    if level == 1:  # an empty class is reported, not dropped
        empty = (top for top in chain(*tops.values()) if tidy(top.name) not in names)
        names |= {tidy(top.name) for top in empty if not holds_output(top)}
    if test_folder and is_flat(test_folder):
        classes = label_flat_folder(test_folder, images_below(test_folder, ignored), sorted(names))
        found.records += [Record(path, name, test_folder.name) for name, paths in classes.items() for path in paths]
        names |= classes.keys()
        found.label_file = find_label_file(test_folder)
    found.class_names = sorted(names)
    loose = [path for path, nest, _ in rows if len(nest) < level]
    if loose := loose + [entry.path for base in bases.values() for entry in entries(base, is_image_file)]:
        found.notes.append(f"Leaving out {len(loose)} images that are in no class folder, such as {min(loose)}.")
    if ignored:
        found.notes.append(f"Ignoring {len(ignored)} files that are not images, such as {ignored[0]}.")
    return found


def is_image_file(entry: os.DirEntry[str]) -> bool:
    return has_image_suffix(entry.name) and not entry.is_dir()


def nesting(base: Path, images: list[str]) -> list[tuple[str, ...]]:
    """The names of the folders that lead from `base` to each image."""
    names = cache(lambda folder: tuple(map(tidy, Path(folder).relative_to(base).parts)))
    return [names(path.rpartition("/")[0]) for path in images]


def split_marks(
    images: list[str], nests: list[tuple[str, ...]], test_folder: Path | None, reading: Reading
) -> list[str] | None:
    """Each image's split, if the splits lie inside the classes."""
    shared = len(os.path.commonprefix(list(set(nests))))  # noqa: RUF071 (of tuples, so by whole names)
    level = reading.class_level or shared + 1
    classes = [nest[level - 1 : level] for nest in nests]
    if test_folder is None:
        return splits_in_paths(images, classes)
    if marks := splits_in_folders(images, classes):
        marked = next(path for path, mark in zip(images, marks, strict=True) if mark != TRAIN)
        raise UserError(
            f"{marked} is marked as a test image by its path, but would be trained on. Move such images to "
            f"{test_folder}, or out of the data."
        )
    return None


def find_train_folder(root: Path, folders: list[Path], reading: Reading) -> Path:
    """`root` itself if it holds the classes, which may be called "train" or "test tube"."""
    pairs = paired(folder.name for folder in folders)
    named = [folder for folder in folders if split_word(folder.name) and not is_flat(folder)]
    splits = [folder for folder in named if is_split_name(folder.name) or folder.name in pairs or len(folders) == 1]
    training = [folder for folder in (named if splits else []) if split_of(folder.name) == TRAIN]
    training = [folder for folder in training if folder.name.lower() in TRAIN_WORDS] or training
    if len(training) > 1:
        raise UserError(f"{root} has several training folders. Merge them, or keep one:{bullets(training)}")
    if not training:
        if splits:
            raise unknown_layout(root, f"{root} has '{splits[0].name}' but no train folder with classes in it")
        if folders and all(is_split_name(folder.name) or folder.name in pairs for folder in folders):
            raise unknown_layout(root, f"Found no class folders in {folders[0]}")
        return root
    has_test = any(is_split_name(f.name) or f.name in pairs for f in folders if split_word(f.name) in TEST_WORDS)
    others = [f for f in folders if not split_word(f.name) and not any(word in f.name.lower() for word in SPARE_WORDS)]
    if has_test or not (others := [folder for folder in others if any(map(has_image_suffix, walk(folder)))]):
        return training[0]
    if reading.class_level is None:
        raise UserError(
            f"'{training[0].name}' in {root} could be the training split, or a class like '{others[0].name}'. If it "
            f"is the split, give {training[0]} as the data. If it is a class, set `data.class_level=1` or "
            "`--class-level 1`."
        )
    return root


def find_test_folder(
    root: Path, train_folder: Path, folders: list[Path], reading: Reading, notes: list[str]
) -> Path | None:
    if train_folder == root:
        held_out = [folder for folder in folders if is_flat_test(folder, reading)]
    else:
        held_out = [folder for folder in folders if split_word(folder.name) in TEST_WORDS]
        if unused := [folder.name for folder in folders if folder != train_folder and folder not in held_out]:
            notes.append(f"Training on {train_folder}, and leaving out the folders beside it:{bullets(unused)}")
    labelled = {}
    for folder in held_out:
        is_unlabelled = is_flat(folder) and not find_label_file(folder)
        if is_unlabelled and train_folder == root and folder.name.lower() in TEST_WORDS:
            raise UserError(
                f"{folder} could be a class, or test images without labels. If it is a class, set "
                "`data.class_level=1` or `--class-level 1`. If not, move it away, or put a label file beside it."
            )
        if is_unlabelled and (train_folder == root or split_word(folder.name) in ("test", "testing")):
            notes.append(f"Leaving out {folder}: its images have no class folders and no label file.")
        else:
            labelled[folder.name] = folder
    name = choose_test(labelled, reading.test_split) if labelled else None
    return labelled[name] if name else None


def is_flat_test(folder: Path, reading: Reading) -> bool:
    """Whether a folder among the classes is one like `test_images/`. A bare `test/` can be declared a class."""
    is_declared = reading.class_level is not None and folder.name.lower() in TEST_WORDS
    is_named = is_split_name(folder.name) and split_word(folder.name) in TEST_WORDS
    return is_named and not is_declared and is_flat(folder)


def is_flat(folder: Path) -> bool:
    """Whether a folder's images lie together, directly in it or in `images/`."""
    inner = subfolders(undoubled(folder))
    return not inner or ([path.name.lower() for path in inner] == ["images"] and not subfolders(inner[0]))


def unknown_layout(root: Path, finding: str) -> UserError:
    def summary(entry: os.DirEntry[str]) -> str:
        if not entry.is_dir():
            return entry.name
        inside = entries(entry.path)
        return f"{entry.name}/ ({len(inside):,} entries{f', such as {inside[0].name}' if inside else ''})"

    return UserError(f"{finding}. {root} holds:{bullets(map(summary, entries(root))) or ' nothing.'}\n{LAYOUTS}")
