"""The files of a shard folder, apart from FFCV's own. docs/shards.md is the specification."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ...errors import UserError
from ..text import bullets

FORMAT = "onward-shards"
FORMAT_VERSION = 1

MANIFEST = "shards.json"
INDEX = "index.parquet"
BETONS = {"train": "train.beton", "test": "test.beton"}
FILES = {MANIFEST, INDEX, *BETONS.values()}

INDEX_SCHEMA = pa.schema(
    {
        "split": pa.string(),
        "name": pa.string(),
        "label": pa.int64(),
        "height": pa.int32(),
        "width": pa.int32(),
        "jpeg": pa.bool_(),
        "offset": pa.uint64(),
        "bytes": pa.uint64(),
        "crc32": pa.uint32(),
        "xxh3": pa.uint64(),
        "skipped": pa.string(),
    }
)
LONGEST_SIDE = 8192


@dataclass(frozen=True)
class Encoding:
    """How images are stored. The defaults for large ones are those of FFCV's ResNet-18 recipe."""

    max_side: int = 400  # an image with a longer side is shrunk to it
    jpeg_quality: int = 90
    lossless_side: int = 128  # an image with no more pixels than this square is stored raw

    def __post_init__(self) -> None:
        limits = {"max_side": (1, LONGEST_SIDE), "jpeg_quality": (1, 100), "lossless_side": (0, LONGEST_SIDE)}
        for name, value in asdict(self).items():
            low, high = limits[name]
            if not low <= value <= high:
                raise UserError(f"--{name.replace('_', '-')} must be from {low} to {high}, not {value}.")


def is_shard_folder(folder: Path) -> bool:
    """True also for a copy that lacks the manifest, but not for an image folder with its owner's FFCV files in it."""
    if (folder / MANIFEST).exists():
        return True
    return (folder / BETONS["train"]).exists() and not any(path.is_dir() for path in folder.iterdir())


def damaged(path: Path, cause: str, images: Iterable[str] = ()) -> UserError:
    return UserError(
        f"The shard file {path} is damaged: {cause}. Copy the folder again, or run `onward convert --overwrite`."
        + bullets(images)
    )


def checksum(manifest: dict[str, Any]) -> str:
    """Covers the values that version 1 defines, so that a later release may add others."""
    values = [manifest[key] for key in ("class_names", "encoding", "source", "skipped", "file_bytes", "index_sha256")]
    return hashlib.sha256(json.dumps(values, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def write_manifest(folder: Path, contents: dict[str, Any]) -> None:
    manifest = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        **contents,
        "file_bytes": {name: (folder / name).stat().st_size for name in (*BETONS.values(), INDEX)},
        "index_sha256": hashlib.sha256((folder / INDEX).read_bytes()).hexdigest(),
    }
    manifest["checksum"] = checksum(manifest)
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def read_manifest(folder: Path) -> dict[str, Any]:
    """The manifest of a folder whose files are all there at their full length."""
    path = folder / MANIFEST
    if not path.is_file():
        raise UserError(f"{folder} has no {MANIFEST}: it is an incomplete copy, or `onward convert` did not make it.")
    try:
        manifest = json.loads(path.read_bytes())
        if manifest["format"] != FORMAT:
            raise UserError(f"{path} was not written by `onward convert`.")
        if manifest["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"{folder} has shard format {manifest['format_version']}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade Onward, or convert the data again."
            )
        if manifest["checksum"] != checksum(manifest):
            raise damaged(path, "its values do not match its checksum")
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(path, f"it cannot be parsed ({error})") from None
    for name, expected in manifest["file_bytes"].items():
        if not (folder / name).is_file():
            raise damaged(folder / name, "it is missing")
        if (found := (folder / name).stat().st_size) != expected:
            raise damaged(folder / name, f"it has {found:,} bytes and should have {expected:,}")
    return manifest


def read_index(folder: Path, manifest: dict[str, Any]) -> pa.Table:
    contents = (folder / INDEX).read_bytes()
    if hashlib.sha256(contents).hexdigest() != manifest["index_sha256"]:
        raise damaged(folder / INDEX, "it does not match its checksum")
    return pq.ParquetFile(pa.BufferReader(contents)).read()
