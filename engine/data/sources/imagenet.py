"""A flat validation folder and its label file, in the forms in which ImageNet is handed out."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from ...errors import UserError
from ..text import bullets, read_lines, tidy
from .tables import read_table

KAGGLE_IMAGES = Path("ILSVRC/Data/CLS-LOC")
DEVKIT_LABELS = "ILSVRC2012_validation_ground_truth.txt"
VALIDATION_LABELS = (
    "LOC_val_solution.csv",  # Kaggle: image, then class and boxes
    "imagenet_2012_validation_synset_labels.txt",  # TensorFlow: one class a line
    DEVKIT_LABELS,  # one id a line, which meta.mat explains
    "val_annotations.txt",  # Tiny ImageNet: image, class, box
    "val.txt",  # Caffe: image, position among the sorted classes
)


def find_label_file(folder: Path) -> Path | None:
    root = folder.parent
    places = [folder, root, *sorted(root.glob("*devkit*/data"))]
    if root.absolute().match(str(KAGGLE_IMAGES)):
        places.append(root.absolute().parents[2])
    names = [f"{folder.name}{ending}" for ending in ("_labels.csv", "_labels.txt", ".csv", ".txt")]
    if "val" in folder.name.lower():
        names = [*VALIDATION_LABELS, *names]
    return next((place / name for name in names for place in places if (place / name).is_file()), None)


def label_flat_folder(folder: Path, images: list[str], train_classes: list[str]) -> dict[str, list[str]]:
    """The images of each class. `images` are sorted by name."""
    if not images:
        raise UserError(f"{folder} holds no images. Add them, or remove the folder to have a test split made.")
    file = find_label_file(folder)
    if file is None:
        raise UserError(
            f"{folder} has no class folders and no label file. Unpack ImageNet's devkit beside it, or put one of "
            f"these there:{bullets([*VALIDATION_LABELS, f'{folder.name}_labels.csv (image, class)'])}"
        )
    lines = [tidy(line) for line in read_lines(file) if line.strip()]
    if file.name == DEVKIT_LABELS:
        lines = devkit_classes(file, lines)
    if set(lines) & set(train_classes):
        if len(lines) != len(images):
            raise UserError(f"{file} has {len(lines)} labels, but {folder} has {len(images)} images.")
        if images != sorted(images, key=numbers_by_value):
            raise UserError(
                f"{file} has only classes, and the order of the images in {folder} is in doubt: as text, 10 comes "
                "before 2. Have it name each image before its class."
            )
        labels = lines
    else:
        labels = labels_by_name(file, lines, images, train_classes)
    classes = defaultdict(list)
    for image, label in zip(images, labels, strict=True):
        classes[label].append(image)
    return dict(classes)


def numbers_by_value(path: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), tidy(path))


def devkit_classes(file: Path, ids: list[str]) -> list[str]:
    """The devkit's ids are not in the order of the sorted classes, so there is no reading them without its table."""
    from scipy.io import loadmat

    meta = file.with_name("meta.mat")
    if not meta.is_file():
        raise UserError(f"The ids in {file} need the devkit's meta.mat. Put it in the same folder.")
    try:
        classes = {str(row["ILSVRC2012_ID"]): str(row["WNID"]) for row in loadmat(meta, squeeze_me=True)["synsets"]}
        return [classes[number] for number in ids]
    except Exception as error:
        raise UserError(f"{meta} does not explain the ids in {file} ({error!r}). Unpack the devkit again.") from None


def leading_cells(file: Path, lines: list[str]) -> Iterable[Sequence[str]]:
    """Each row's image and class, which come first unless a header says otherwise."""
    if (table := read_table(file)).has_header and table.labels:
        return zip(map(tidy, table.paths), table.labels, strict=True)
    rows = (re.split(r"[,;\t]" if re.search(r"[,;\t]", line) else " +", line) for line in lines)
    return ([cell.strip(' "') for cell in cells] for cells in rows)


def labels_by_name(file: Path, lines: list[str], images: list[str], train_classes: list[str]) -> list[str]:
    """An image is named with or without its extension."""
    known = set(train_classes)
    by_name, by_stem = defaultdict(set), defaultdict(set)
    for cells in leading_cells(file, lines):
        if len(cells) > 1 and cells[1]:
            path, label = Path(cells[0]), cells[1] if cells[1] in known else cells[1].split()[0]
            by_name[path.name].add(label)
            by_stem[path.stem].add(label)
    given = {}
    for image in images:
        path = Path(tidy(image))
        given[image] = sorted(by_name[path.name] or by_name[path.stem] or by_stem[path.stem])
    if unlabelled := [image for image, found in given.items() if not found]:
        raise UserError(f"{file} gives no class for {len(unlabelled)} images:{bullets(unlabelled)}")
    if doubled := [f"{image} is both '{found[0]}' and '{found[1]}'" for image, found in given.items() if found[1:]]:
        raise UserError(f"{file} gives several classes for {len(doubled)} images. Keep one:{bullets(doubled)}")
    labels = [label for (label,) in given.values()]
    if set(labels) <= known or not all(label.isdecimal() for label in labels):
        return labels
    if set(map(int, labels)) != set(range(len(train_classes))):
        raise UserError(
            f"The numbers in {file} are not positions 0 to {len(train_classes) - 1} among the training classes. "
            "Use a label file that names the classes."
        )
    return [train_classes[int(label)] for label in labels]
