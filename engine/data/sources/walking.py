"""Finding images on a disk, and passing over all that is not data."""

import mimetypes
import os
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

from PIL import Image

from ..shards.layout import is_shard_folder
from ..text import tidy

CLUTTER = {"__macosx", "__pycache__", "@eadir", "thumbs.db", "desktop.ini", "lost+found", "$recycle.bin"}
# Files that Onward's other commands write into their folders: a report's, an export's and a run's.
OUTPUT_FILES = {".onward-report": b"", "model.json": b'"recipe"', "summary.json": b'"onward_run_format"'}
# A folder with more folders than this holds classes, and is not searched for other layouts.
FEW_FOLDERS = 16


def entries(folder: str | Path, wanted: Callable[[os.DirEntry[str]], bool] = bool) -> list[os.DirEntry[str]]:
    """What a folder holds, by name, less hidden files, operating systems' clutter and Onward's own output."""
    with os.scandir(folder) as found:
        visible = [
            entry for entry in filter(wanted, found) if entry.name[0] != "." and entry.name.lower() not in CLUTTER
        ]
    kept = (entry for entry in visible if not (entry.is_dir() and is_output(Path(entry))))
    return sorted(kept, key=lambda entry: (tidy(entry.name), entry.name))


def is_output(folder: Path) -> bool:
    if is_shard_folder(folder):
        return True
    if (folder / ".lock").exists() and not any(folder.glob("[!.]*")):  # a run that is just starting
        return True
    return any(
        (folder / name).is_file() and text in (folder / name).read_bytes() for name, text in OUTPUT_FILES.items()
    )


def holds_output(folder: Path) -> bool:
    """True for `runs/` or a sweep's folder, and while a conversion is writing below the folder."""
    return any(
        inner.endswith(".converting") or is_output(Path(inner)) or any(name.endswith(".log") for name in files)
        for inner, _, files in os.walk(folder)
    )


def subfolders(folder: Path) -> list[Path]:
    return [Path(entry) for entry in entries(folder, os.DirEntry.is_dir)]


def files_ending(folder: Path, suffixes: tuple[str, ...], depth: int = 0) -> list[Path]:
    """The files with these suffixes in a folder, and up to `depth` levels below it."""
    found = [Path(entry) for entry in entries(folder, lambda e: e.name.lower().endswith(suffixes) and e.is_file())]
    below = subfolders(folder) if depth else []
    if len(below) <= FEW_FOLDERS:
        found += [file for inner in below for file in files_ending(inner, suffixes, depth - 1)]
    return found


def unwrapped(folder: Path) -> Iterator[Path]:
    """A folder, and then each that is the only one in the last. Archives often unpack into such wrappers."""
    seen = set()
    while (real := folder.resolve()) not in seen:
        seen.add(real)
        yield folder
        if len(inner := [path for path in subfolders(folder) if not is_only_output(path)]) != 1:
            return
        folder = inner[0]


def is_only_output(folder: Path) -> bool:
    return not any(map(has_image_suffix, walk(folder))) and holds_output(folder)


def undoubled(folder: Path) -> Path:
    """`train/train` for `train`, if that is all it holds."""
    inner = subfolders(folder)
    return inner[0] if [path.name.lower() for path in inner] == [folder.name.lower()] else folder


def walk(folder: str | Path, ancestors: frozenset[str] = frozenset()) -> Iterator[str]:
    """Every file below a folder, by name. Follows links, except those that lead back up."""
    ancestors |= {os.path.realpath(folder), os.path.realpath(Path(folder).parent)}
    for entry in entries(folder):
        if not entry.is_dir():
            yield entry.path
        elif not any(Path(ancestor).is_relative_to(os.path.realpath(entry)) for ancestor in ancestors):
            yield from walk(entry.path, ancestors)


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
