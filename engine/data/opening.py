"""What a `data.root` names."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ..errors import UserError
from ..runtime.files import typed_path
from .classes import assemble
from .dataset import Dataset, Listing
from .decoding import SourceSplit
from .shards.layout import is_shard_folder
from .shards.reading import list_shards
from .sources.builtin import BUILT_IN
from .sources.folder import list_folder
from .sources.manifest import MANIFEST_SUFFIXES, list_manifest
from .sources.parquet import find_parquet, list_parquet


def open_dataset(
    root: str | Path,
    classes: str | Path | int | None = None,
    *,
    class_level: int | None = None,
    bit_depth: int | None = None,
    allow_test_copies: bool = False,
) -> Dataset:
    """List a data set's samples, without decoding any.

    `root` is a shard folder, an image folder, a Parquet folder or file, a CSV manifest, or one of `digits`,
    `cifar10`, `cifar100` and `svhn`. `classes` is a named list, a file, a count (the first n) or None for all.
    """
    with unreadable_as_user_error():
        return assemble(list_shards(typed_path(root)) if names_shards(root) else list_source(root), classes)


def is_built_in(root: str | Path) -> bool:
    return isinstance(root, str) and root in BUILT_IN  # a folder of that name is `./cifar10`


def names_shards(root: str | Path) -> bool:
    return not is_built_in(root) and is_shard_folder(typed_path(root))


def list_source(root: str | Path) -> Listing[SourceSplit]:
    path = typed_path(root)
    if is_built_in(root):
        listing = BUILT_IN[str(root)]()
    elif not path.exists():
        raise UserError(f"There is no data at '{root}'. Give a folder, a manifest or one of: {', '.join(BUILT_IN)}.")
    elif path.is_file() and path.suffix.lower() in MANIFEST_SUFFIXES:
        listing = list_manifest(path)
    elif files := find_parquet(path):
        listing = list_parquet(path, files)
    elif path.is_dir():
        listing = list_folder(path)
    else:
        raise UserError(f"{root} is not a folder, a .csv manifest or a .parquet file. Unpack it, or save it as CSV.")
    return replace(listing, provenance={"root": str(root), "encoding": None, **listing.provenance})


@contextmanager
def unreadable_as_user_error() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot read the data: {error}") from None
