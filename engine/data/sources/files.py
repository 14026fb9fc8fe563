"""Images that are files on a disk, and the ways to find them."""

import logging
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..dataset import NO_CONTENT, Listing, digest
from ..decoding import Scan, Source, SourceSplit, scan_file
from ..parallel import map_on_cores
from ..shards.layout import is_shard_folder
from ..text import TEST_WORDS, split_word, tidy

logger = logging.getLogger("onward")

CLUTTER = {"__macosx", "__pycache__", "@eadir", "thumbs.db", "desktop.ini", "lost+found", "$recycle.bin"}
MAX_FILE_BYTES = 1 << 30  # more than an image within the limit of pixels can take
SAMPLED_FILES = 64
SAMPLED_BYTES = 1 << 16


def entries(folder: str | Path) -> list[os.DirEntry[str]]:
    """What a folder holds, by name, less hidden files, operating systems' clutter and shards converted into it."""
    with os.scandir(folder) as found:
        visible = [entry for entry in found if not entry.name.startswith(".") and entry.name.lower() not in CLUTTER]
    kept = (entry for entry in visible if not (entry.is_dir() and is_shard_folder(Path(entry))))
    return sorted(kept, key=lambda entry: (tidy(entry.name), entry.name))


def subfolders(folder: Path) -> list[Path]:
    return [Path(entry) for entry in entries(folder) if entry.is_dir()]


def walk(folder: str | Path, ancestors: frozenset[str] = frozenset()) -> Iterator[str]:
    """Every file below a folder, by name. Follows links, except those that lead back up."""
    ancestors |= {os.path.realpath(folder), os.path.realpath(Path(folder).parent)}
    for entry in entries(folder):
        if not entry.is_dir():
            yield entry.path
        elif not any(Path(ancestor).is_relative_to(os.path.realpath(entry)) for ancestor in ancestors):
            yield from walk(entry.path, ancestors)


def preferred_test(names: Iterable[str]) -> str | None:
    """Which of a source's labelled held-out splits to test on."""
    ranked = sorted(names, key=lambda name: (TEST_WORDS.index(split_word(name) or ""), len(name)))
    if len(ranked) > 1:
        logger.warning(f"Testing on the split '{ranked[0]}', and leaving out: {', '.join(ranked[1:])}.")
    return ranked[0] if ranked else None


def sample_contents(paths: Sequence[str | Path]) -> str:
    """A hash of the start of a few files: enough to tell apart two data sets with equal names and sizes."""
    starts = []
    for path in map(Path, paths[:: max(1, len(paths) // SAMPLED_FILES)]):
        if path.is_file() and os.access(path, os.R_OK):
            with path.open("rb") as file:
                starts.append(file.read(SAMPLED_BYTES))
    return digest(*starts)


class Files(Source):
    def __init__(self, root: Path, paths: list[str]) -> None:
        super().__init__(len(paths))
        self.prefix = "" if root == Path() else f"{root}{os.sep}"
        self.paths = paths

    def name(self, key: int) -> str:
        return tidy(self.paths[key].removeprefix(self.prefix))

    def open(self, key: int) -> Image.Image:
        if not Path(self.paths[key]).is_file():  # opening a named pipe would wait for ever
            raise FileNotFoundError("missing, a broken link, or not a regular file")
        if self._scans["length"][key] > MAX_FILE_BYTES:
            raise ValueError(f"more than the limit of {MAX_FILE_BYTES:,} bytes")
        return Image.open(self.paths[key])

    def scan(self, keys: list[int]) -> Iterable[Scan]:
        return map_on_cores(lambda key: scan_path(self.paths[key]), keys, "hashing")

    def fingerprint_v1(self, keys: np.ndarray) -> str:
        names = [self.name(key) for key in keys.tolist()]
        return digest(names, self.scans(keys)["length"], sample_contents([self.paths[key] for key in keys.tolist()]))


def scan_path(path: str | Path) -> Scan:
    """A file that cannot be read counts as empty here. Decoding reports it."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a named pipe would wait for ever
    except (OSError, ValueError):
        return scan_file(b"")
    try:
        status = os.fstat(descriptor)
        is_plain = stat.S_ISREG(status.st_mode) and status.st_size <= MAX_FILE_BYTES
        return scan_file(os.read(descriptor, status.st_size)) if is_plain else Scan(NO_CONTENT, status.st_size, False)
    finally:
        os.close(descriptor)


def list_files(
    root: Path, train: dict[str, list[str]], test: dict[str, list[str]] | None, provenance: dict[str, Any]
) -> Listing[SourceSplit]:
    """`train` and `test` give the paths of each class."""
    names = sorted({*train, *(test or ())})

    def split(classes: dict[str, list[str]]) -> SourceSplit:
        files = Files(root, [path for name in names for path in classes.get(name, ())])
        labels = np.repeat(np.arange(len(names)), [len(classes.get(name, ())) for name in names])
        return SourceSplit(np.arange(len(labels)), labels, files)

    return Listing(names, split(train), None if test is None else split(test), provenance)
