"""Well-known data sets as they unpack. Each is a row of `LAYOUTS`: the files that give it away, and its reader."""

import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ...errors import UserError, described
from ..dataset import Listing, Reading
from ..decoding import SourceSplit
from ..splits import TRAIN, choose_test
from ..text import read_lines, tidy
from .files import Record, list_files
from .walking import images_below, subfolders

# The class names in label order, and the images.
Contents = tuple[list[str], list[Record]]
CORE50_TEST_SESSIONS = ("s3", "s7", "s10")


def first(root: Path, *places: str) -> Path:
    for place in places:
        if (root / place).exists():
            return root / place
    raise FileNotFoundError(f"there is no {' or '.join(places)}")


@dataclass(frozen=True)
class Torchvision:
    """One of torchvision's readers. They insist on their own folder names, so they are shown a folder of links."""

    kind: str  # the class in torchvision.datasets
    links: dict[str, tuple[str, ...]]  # each path that it reads, and where downloads have that
    splits: dict[str, tuple[str, str]]  # by test split, the default first: its names for the training and test images

    def __call__(self, root: Path, reading: Reading) -> Contents:
        from torchvision import datasets

        # Its checksums would refuse a copy that was trimmed, or saved again with other line ends.
        reader = type(self.kind, (getattr(datasets, self.kind),), {"_check_integrity": lambda *_: True})
        test = str(choose_test(self.splits, reading.test_split or next(iter(self.splits))))
        with tempfile.TemporaryDirectory() as scratch:
            targets = {f"{scratch}/{link}": first(root, *places) for link, places in self.links.items()}
            for link, target in targets.items():
                Path(link).parent.mkdir(parents=True, exist_ok=True)
                Path(link).symlink_to(target.absolute())
            parts = [reader(scratch, split, loader=str) for split in self.splits[test]]
        labels = getattr(parts[0], "class_to_idx", None) or {name: n for n, name in enumerate(parts[0].classes)}
        names = {label: re.sub(r"^/\w/", "", tidy(name)) for name, label in labels.items()}  # Places365's `/a/abbey`
        linked = re.compile("|".join(map(re.escape, targets)))
        records = [
            Record(linked.sub(lambda link: str(targets[link[0]]), path), names[label], split)
            for split, part in zip((TRAIN, test), parts, strict=True)
            for path, label in part
        ]
        listed = {record.label for record in records}
        return [name for _, name in sorted(names.items()) if name in listed], records


def lines(file: Path) -> list[str]:
    return [line.strip() for line in read_lines(file) if line.strip() and not line.startswith("#")]


def pairs(file: Path) -> dict[str, str]:
    """Lines of a word, a space and the rest."""
    return dict(line.split(maxsplit=1) for line in lines(file))


def cub(root: Path, _: Reading) -> Contents:
    names, labels = pairs(root / "classes.txt"), pairs(root / "image_class_labels.txt")
    splits = {image: {"1": TRAIN, "0": "test"}[flag] for image, flag in pairs(root / "train_test_split.txt").items()}
    records = [
        Record(f"{root}/images/{path}", names[labels[image]], splits[image])
        for image, path in pairs(root / "images.txt").items()
    ]
    return [names[number] for number in sorted(names, key=int)], records


def pets(root: Path, _: Reading) -> Contents:
    """torchvision's reader gives decoded images, and no paths."""
    names, records = dict[int, str](), []
    for split, file in (TRAIN, "trainval.txt"), ("test", "test.txt"):
        for image, number, *_species_and_breed in map(str.split, lines(root / "annotations" / file)):
            name = names.setdefault(int(number), image.rpartition("_")[0].replace("_", " ").title())
            records.append(Record(f"{root}/images/{image}.jpg", name, split))
    return [names[number] for number in sorted(names)], records


def caltech(root: Path, _: Reading) -> Contents:
    """It has no split of its own, and its clutter is not one of the 101 classes."""
    root = first(root, "101_ObjectCategories", ".")
    classes = {tidy(folder.name): folder for folder in subfolders(root) if folder.name != "BACKGROUND_Google"}
    return sorted(classes), [Record(path, name, TRAIN) for name in classes for path in images_below(classes[name], [])]


def core50(root: Path, _: Reading) -> Contents:
    records = [
        Record(path, thing.name, "test" if session.name in CORE50_TEST_SESSIONS else TRAIN)
        for session in subfolders(root)
        for thing in subfolders(session)
        for path in images_below(thing, [])
    ]
    return sorted({str(record.label) for record in records}, key=lambda name: int(name[1:])), records


TWO_SPLITS = {"test": ("train", "test")}
THREE_SPLITS = {**TWO_SPLITS, "val": ("train", "val")}
CARS_TEST = "cars_test_annos_withlabels.mat"

food = Torchvision("Food101", {"food-101/meta": ("meta",), "food-101/images": ("images",)}, TWO_SPLITS)
textures = Torchvision("DTD", {"dtd/dtd/labels": ("labels",), "dtd/dtd/images": ("images",)}, THREE_SPLITS)
aircraft = Torchvision(
    "FGVCAircraft", {"fgvc-aircraft-2013b/data": ("data", ".")}, {**THREE_SPLITS, "test": ("trainval", "test")}
)
flowers = Torchvision(
    "Flowers102",
    {
        "flowers-102/jpg": ("jpg", "102flowers/jpg"),
        "flowers-102/imagelabels.mat": ("imagelabels.mat",),
        "flowers-102/setid.mat": ("setid.mat",),
    },
    THREE_SPLITS,
)
cars = Torchvision(
    "StanfordCars",
    {
        "stanford_cars/devkit": ("devkit", "car_devkit/devkit"),
        "stanford_cars/cars_train": ("cars_train/cars_train", "cars_train"),
        "stanford_cars/cars_test": ("cars_test/cars_test", "cars_test"),
        f"stanford_cars/{CARS_TEST}": (CARS_TEST, f"devkit/{CARS_TEST}", f"car_devkit/devkit/{CARS_TEST}"),
    },
    TWO_SPLITS,
)
places = Torchvision(
    "Places365",
    {
        "data_large_standard": ("data_256", "data_256_standard", "data_large", "data_large_standard"),
        "val_large": ("val_256", "val_large"),
        **{name: (name,) for name in ("categories_places365.txt", "places365_train_standard.txt", "places365_val.txt")},
    },
    {"val": ("train-standard", "val")},
)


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


def layout_of(root: Path) -> Layout | None:
    if (root / TRAIN).is_dir():  # its owner has sorted the images into splits since
        return None
    return next((layout for layout in LAYOUTS if any(any(root.glob(marker)) for marker in layout.markers)), None)


def list_published(root: Path, layout: Layout, reading: Reading) -> Listing[SourceSplit]:
    try:
        names, records = layout.read(root, reading)
    except UserError:
        raise
    except Exception as error:  # a missing file, or whatever a parser makes of a damaged one
        raise UserError(
            f"{root} looks like {layout.name}, but its files are incomplete or damaged ({described(error)}). "
            "Unpack all of its archives there again, or list the images in a manifest."
        ) from None
    return list_files(root, records, reading, {"kind": layout.name}, names)
