"""Images that are files on a disk, and the ways to find them."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ...errors import UserError
from ..dataset import Listing, digest
from ..decoding import Source, SourceSplit
from ..shards.layout import is_shard_folder
from ..text import TEST_WORDS, bullets, split_word, tidy

logger = logging.getLogger("onward")

CLUTTER = {"__macosx", "__pycache__", "@eadir", "thumbs.db", "desktop.ini", "lost+found", "$recycle.bin"}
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
        self.prefix = "" if root == Path() else f"{root}{os.sep}"
        self.paths = paths

    @cached_property
    def status(self) -> np.ndarray:
        """What `stat` says of each file; zeros for a missing one, which `open` reports."""
        status = np.zeros(len(self.paths), [("inode", "u8"), ("device", "u8"), ("bytes", "i8"), ("modified", "i8")])
        for key, path in enumerate(self.paths):
            try:
                found = os.stat(path)  # noqa: PTH116 (a Path for each of a million files takes seconds)
            except OSError:
                continue
            status[key] = found.st_ino, found.st_dev, found.st_size, found.st_mtime_ns
        return status

    def identities(self) -> Iterator[tuple[int, tuple[int, ...]]]:
        """The key of each file that exists, with a value that all symbolic and hard links to it share."""
        return ((key, self.status[key].item()) for key in np.flatnonzero(self.status["inode"]).tolist())

    def name(self, key: int) -> str:
        return tidy(self.paths[key].removeprefix(self.prefix))

    def open(self, key: int) -> Image.Image:
        if not Path(self.paths[key]).is_file():  # opening a named pipe would wait for ever
            raise FileNotFoundError("missing, a broken link, or not a regular file")
        return Image.open(self.paths[key])

    def fingerprint(self, keys: np.ndarray) -> str:
        names = [self.name(key) for key in keys]
        return digest(names, self.status["bytes"][keys], sample_contents([self.paths[key] for key in keys]))

    def stamp(self, keys: np.ndarray) -> str:
        return digest(self.status["modified"][keys])


def list_files(
    root: Path, train: dict[str, list[str]], test: dict[str, list[str]] | None, provenance: dict[str, Any]
) -> Listing[SourceSplit]:
    """`train` and `test` give the paths of each class."""
    names = sorted({*train, *(test or ())})

    def split(classes: dict[str, list[str]]) -> tuple[Files, SourceSplit]:
        files = Files(root, [path for name in names for path in classes.get(name, ())])
        labels = np.repeat(np.arange(len(names)), [len(classes.get(name, ())) for name in names])
        return files, SourceSplit(np.arange(len(labels)), labels, files)

    train_files, train_split = split(train)
    if test is None:
        refuse_repeats(train_files)
        return Listing(names, train_split, None, provenance)
    test_files, test_split = split(test)
    refuse_overlap(train_files, test_files)
    return Listing(names, train_split, test_split, provenance)


def refuse_overlap(train: Files, test: Files) -> None:
    tested = {identity: key for key, identity in test.identities()}
    pairs = ((tested[identity], key) for key, identity in train.identities() if identity in tested)
    if both := [f"{test.name(test_key)} is {train.name(train_key)}" for test_key, train_key in pairs]:
        raise UserError(f"{len(both)} test images are also training images. Keep each in one split:{bullets(both)}")


def refuse_repeats(files: Files) -> None:
    first: dict[tuple[int, ...], int] = {}
    pairs = ((key, first.setdefault(identity, key)) for key, identity in files.identities())
    if repeats := [f"{files.name(key)} is {files.name(earlier)}" for key, earlier in pairs if key != earlier]:
        raise UserError(
            f"{len(repeats)} images are links to others, so a test split made of them could hold training images. "
            f"Remove the links, or add a test split:{bullets(repeats)}"
        )
