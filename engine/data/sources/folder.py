"""Image folders: `train/<class>/` beside `val/` or `test/`, or class folders alone."""

import logging
import mimetypes
from collections import defaultdict
from functools import cache
from pathlib import Path

from PIL import Image

from ...errors import UserError
from ..dataset import Listing
from ..decoding import SourceSplit
from ..text import TEST_WORDS, TRAIN_WORDS, bullets, split_word, tidy
from .builtin import list_local_copy
from .files import list_files, preferred_test, subfolders, walk
from .imagenet import KAGGLE_IMAGES, find_label_file, label_flat_folder

logger = logging.getLogger("onward")

LAYOUT = "An image folder holds train/<class>/ and val/<class>/, or class folders alone; other layouts need a manifest."


def list_folder(root: Path) -> Listing[SourceSplit]:
    if local_copy := list_local_copy(root):
        return local_copy
    if (root / KAGGLE_IMAGES).is_dir():
        root /= KAGGLE_IMAGES
    folders = subfolders(root)
    ignored: list[str] = []
    train_folder = find_train_folder(root, folders)
    train = read_classes(train_folder, ignored)
    test, provenance = None, {"kind": "image folder", "test_split": {}}
    if train_folder != root and (test_folder := find_test_folder(folders)):
        provenance["test_split"] = {"made": False, "name": test_folder.name}
        if is_flat(test_folder):
            test = label_flat_folder(test_folder, images_below(test_folder, ignored), sorted(train))
        else:
            test = read_classes(test_folder, ignored)
    unused = [folder.name for folder in folders if folder != train_folder and split_word(folder.name) not in TEST_WORDS]
    if train_folder != root and unused:
        logger.warning(f"Training on {train_folder}, and leaving out the folders beside it:{bullets(unused)}")
    if ignored:
        logger.warning(f"Ignoring {len(ignored)} files that are not images, such as {ignored[0]}.")
    return list_files(root, train, test, provenance)


def find_train_folder(root: Path, folders: list[Path]) -> Path:
    # "train" and "test tube" are also names of classes: a split is a folder that holds further folders.
    named = [folder for folder in folders if split_word(folder.name)]
    splits = [folder for folder in named if subfolders(folder)]
    training = [folder for folder in splits if split_word(folder.name) in TRAIN_WORDS]
    training = [folder for folder in training if folder.name.lower() in TRAIN_WORDS] or training
    if len(training) > 1:
        raise UserError(f"{root} has several training folders. Merge them, or keep one:{bullets(training)}")
    if training:
        return training[0]
    if splits:
        raise UserError(f"{root} has '{splits[0].name}' but no train folder with classes in it. {LAYOUT}")
    if len(named) == len(folders) or any(folder.name.lower() in TEST_WORDS for folder in named):
        raise UserError(f"Found no class folders in {named[0] if named else root}. {LAYOUT}")
    return root


def find_test_folder(folders: list[Path]) -> Path | None:
    labelled = {}
    for folder in folders:
        if (word := split_word(folder.name)) not in TEST_WORDS:
            continue
        if word in ("test", "testing") and is_flat(folder) and not find_label_file(folder):
            logger.warning(f"Leaving out {folder}: its images have no class folders and no label file.")
        else:
            labelled[folder.name] = folder
    name = preferred_test(labelled)
    return labelled[name] if name else None


def is_flat(folder: Path) -> bool:
    """Whether a split's images lie together, directly in it or in `images/`."""
    return [subfolder.name for subfolder in subfolders(folder)] in ([], ["images"])


def read_classes(folder: Path, ignored: list[str]) -> dict[str, list[str]]:
    classes: dict[str, list[str]] = defaultdict(list)
    for class_folder in subfolders(folder):
        # Taking all that is below it for one class would mix test images into training.
        if nested := [inner for inner in subfolders(class_folder) if inner.name.lower() in TRAIN_WORDS + TEST_WORDS]:
            raise UserError(f"{class_folder} is in the place of a class, but holds '{nested[0].name}'. {LAYOUT}")
        classes[tidy(class_folder.name)] += images_below(class_folder, ignored)
    loose = [path for path in folder.iterdir() if has_image_suffix(path.name) and not path.name.startswith(".")]
    if loose := [path for path in loose if not path.is_dir()]:
        logger.warning(f"Leaving out {len(loose)} images that are in no class folder, such as {min(loose)}.")
    return dict(classes)


def images_below(folder: Path, ignored: list[str]) -> list[str]:
    """A file named like an image must be one. Any other file counts if Pillow recognises it."""
    images: list[str] = []
    for path in walk(folder):
        (images if has_image_suffix(path) or is_image(Path(path)) else ignored).append(path)
    return images


def has_image_suffix(name: str) -> bool:
    return name[name.rfind(".") :].lower() in image_suffixes()


@cache
def image_suffixes() -> set[str]:
    # Python's table adds formats such as HEIC, which should be reported as unreadable and not passed over.
    readable = {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    pictures = {suffix for suffix, kind in mimetypes.MimeTypes().types_map[True].items() if kind.startswith("image/")}
    return (readable | pictures) - {".h5", ".hdf", ".mpg", ".mpeg"}


def is_image(path: Path) -> bool:
    if not path.is_file():
        return path.is_symlink()  # a broken link may have led to images: report it
    try:
        Image.open(path).close()
    except Image.UnidentifiedImageError:
        return False
    except Exception:  # recognised but damaged, which decoding reports
        return True
    return True
