"""Well-known data sets as they unpack. Each is a row of `LAYOUTS`: the files that give it away, and its reader.

torchvision's readers insist on their own folder names and on checksums, so they cannot open a renamed or trimmed copy.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import UserError, described
from ..dataset import Listing, Reading
from ..decoding import SourceSplit
from ..text import read_lines, tidy
from .files import Record, list_files
from .labelled import distinct_names
from .splits import TRAIN
from .walking import images_below, subfolders, undoubled

# The class names in label order, and the images.
Contents = tuple[list[str], list[Record]]
CORE50_TEST_SESSIONS = ("s3", "s7", "s10")


def lines(file: Path) -> list[str]:
    return [line.strip() for line in read_lines(file) if line.strip() and not line.startswith("#")]


def pairs(file: Path) -> dict[str, str]:
    """Lines of a word, a space and the rest."""
    return dict(line.split(maxsplit=1) for line in lines(file))


def matlab(file: Path) -> dict[str, Any]:
    from scipy.io import loadmat

    with file.open("rb") as opened:
        return loadmat(opened, squeeze_me=True)


def first(root: Path, *places: str) -> Path:
    """The first of these that exists. A missing file is reported under the first name."""
    return next((root / place for place in places if (root / place).exists()), root / places[0])


def cub(root: Path, _: Reading) -> Contents:
    names, labels = pairs(root / "classes.txt"), pairs(root / "image_class_labels.txt")
    splits = {image: {"1": TRAIN, "0": "test"}[flag] for image, flag in pairs(root / "train_test_split.txt").items()}
    records = [
        Record(f"{root}/images/{path}", names[labels[image]], splits[image])
        for image, path in pairs(root / "images.txt").items()
    ]
    return [names[number] for number in sorted(names, key=int)], records


def food(root: Path, _: Reading) -> Contents:
    listed = {split: json.loads((root / f"meta/{split}.json").read_bytes()) for split in (TRAIN, "test")}
    records = [
        Record(f"{root}/images/{path}.jpg", name, split)
        for split, classes in listed.items()
        for name, paths in classes.items()
        for path in paths
    ]
    return sorted(listed[TRAIN]), records


def pets(root: Path, _: Reading) -> Contents:
    names, records = dict[int, str](), []
    for split, file in (TRAIN, "trainval.txt"), ("test", "test.txt"):
        for image, number, *_species_and_breed in map(str.split, lines(root / "annotations" / file)):
            name = names.setdefault(int(number), image.rpartition("_")[0].replace("_", " ").title())
            records.append(Record(f"{root}/images/{image}.jpg", name, split))
    return [names[number] for number in sorted(names)], records


def flowers(root: Path, _: Reading) -> Contents:
    labels, ids = matlab(root / "imagelabels.mat")["labels"].astype(int).tolist(), matlab(root / "setid.mat")
    folder = first(root, "jpg", "102flowers/jpg")
    records = [
        Record(f"{folder}/image_{image:05}.jpg", str(labels[image - 1]), split)
        for split, key in {TRAIN: "trnid", "val": "valid", "test": "tstid"}.items()
        for image in ids[key].astype(int).tolist()
    ]
    return [str(label) for label in sorted(set(labels))], records


def cars(root: Path, _: Reading) -> Contents:
    devkit = first(root, "devkit", "car_devkit/devkit")
    names = distinct_names(matlab(devkit / "cars_meta.mat")["class_names"].tolist())
    name_of, test = dict(enumerate(names, start=1)), "cars_test_annos_withlabels.mat"
    records = []
    for split, file in (TRAIN, devkit / "cars_train_annos.mat"), ("test", first(root, test, str(devkit / test))):
        folder = undoubled(root / f"cars_{split}")
        rows = matlab(file)["annotations"]
        records += [Record(f"{folder}/{row['fname']}", name_of[int(row["class"])], split) for row in rows]
    return names, records


def aircraft(root: Path, reading: Reading) -> Contents:
    root = root / "data" if (root / "data/variants.txt").exists() else root
    # Its own protocol trains on the validation images too when it scores the test split.
    is_final = (reading.test_split or "").lower() == "test" or not (root / "images_variant_val.txt").exists()
    files = {TRAIN: "trainval", "test": "test"} if is_final else {TRAIN: "train", "val": "val", "test": "test"}
    records = [
        Record(f"{root}/images/{image}.jpg", name, split)
        for split, file in files.items()
        for image, name in pairs(root / f"images_variant_{file}.txt").items()
    ]
    return lines(root / "variants.txt"), records


def textures(root: Path, _: Reading) -> Contents:
    """The first of its ten partitions."""
    records = [
        Record(f"{root}/images/{path}", path.partition("/")[0], split)
        for split in (TRAIN, "val", "test")
        for path in lines(root / f"labels/{split}1.txt")
    ]
    return sorted({str(record.label) for record in records}), records


def caltech(root: Path, _: Reading) -> Contents:
    """It has no split of its own, and its clutter is not one of the 101 classes."""
    root = first(root, "101_ObjectCategories", ".")
    classes = {tidy(folder.name): folder for folder in subfolders(root) if folder.name != "BACKGROUND_Google"}
    return sorted(classes), [Record(path, name, TRAIN) for name in classes for path in images_below(classes[name], [])]


def places(root: Path, _: Reading) -> Contents:
    listed = pairs(root / "categories_places365.txt")
    names = {number: category.split("/", 2)[-1] for category, number in listed.items()}  # less the `/a/` in front
    folders = {
        "train_standard": first(root, "data_256", "data_256_standard", "data_large", "data_large_standard"),
        "val": first(root, "val_256", "val_large"),
    }
    records = [
        Record(f"{folder}/{path.lstrip('/')}", names[number], file.partition("_")[0])
        for file, folder in folders.items()
        for path, number in pairs(root / f"places365_{file}.txt").items()
    ]
    return [names[number] for number in sorted(names, key=int)], records


def core50(root: Path, _: Reading) -> Contents:
    records = [
        Record(path, thing.name, "test" if session.name in CORE50_TEST_SESSIONS else TRAIN)
        for session in subfolders(root)
        for thing in subfolders(session)
        for path in images_below(thing, [])
    ]
    return sorted({str(record.label) for record in records}, key=lambda name: int(name[1:])), records


class Layout(NamedTuple):
    name: str
    markers: tuple[str, ...]  # patterns, of which one must match
    read: Callable[[Path, Reading], Contents]


LAYOUTS = (
    Layout("CUB-200-2011", ("image_class_labels.txt",), cub),
    Layout("Food-101", ("meta/train.json",), food),
    Layout("Oxford-IIIT Pet", ("annotations/trainval.txt",), pets),
    Layout("Flowers-102", ("imagelabels.mat", "setid.mat"), flowers),
    Layout("Stanford Cars", ("devkit/cars_meta.mat", "car_devkit/devkit/cars_meta.mat"), cars),
    Layout("FGVC Aircraft", ("images_variant_test.txt", "data/images_variant_test.txt"), aircraft),
    Layout("DTD", ("labels/train1.txt",), textures),
    Layout("Caltech-101", ("101_ObjectCategories", "BACKGROUND_Google"), caltech),
    Layout("Places365", ("places365_train_standard.txt",), places),
    Layout("CORe50", ("s10/o1", "s3/o1/C_03_01_*"), core50),
)


def list_published(root: Path, reading: Reading) -> Listing[SourceSplit] | None:
    layout = next((one for one in LAYOUTS if any(any(root.glob(marker)) for marker in one.markers)), None)
    if layout is None or (root / TRAIN).is_dir():  # its owner has sorted the images into splits since
        return None
    try:
        names, records = layout.read(root, reading)
        if unknown := {record.label for record in records} - set(names):
            raise KeyError(unknown.pop())
    except UserError:
        raise
    except Exception as error:  # a missing file, or whatever a parser makes of a damaged one
        raise UserError(
            f"{root} looks like {layout.name}, but its files are incomplete or damaged ({described(error)}). "
            "Unpack all of its archives there again, or list the images in a manifest."
        ) from None
    return list_files(root, records, reading, {"kind": layout.name}, names)
