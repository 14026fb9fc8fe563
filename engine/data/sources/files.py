"""Images that are files on a disk."""

import os
import stat
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from ..dataset import NO_CONTENT, Listing, Reading, digest
from ..decoding import Scan, Source, SourceSplit, scan_file
from ..parallel import map_on_cores
from ..text import tidy
from .labelled import list_labelled

MAX_FILE_BYTES = 1 << 30  # more than an image within the limit of pixels can take
SAMPLED_FILES = 64
SAMPLED_BYTES = 1 << 16


class Record(NamedTuple):
    path: str
    label: str | None
    split: str


def sample_contents(paths: Sequence[str | Path]) -> str:
    """A hash of the start of a few files, as release 0.1 took it."""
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
    root: Path,
    records: Sequence[Record],
    reading: Reading,
    provenance: dict[str, Any],
    class_names: Sequence[str] | None = None,
) -> Listing[SourceSplit]:
    source = Files(root, [record.path for record in records])
    labels, splits = [record.label for record in records], [record.split for record in records]
    return list_labelled(source, labels, splits, reading, provenance, class_names)
