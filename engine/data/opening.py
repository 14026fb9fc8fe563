"""What a `data.root` names."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ..errors import UserError
from ..runtime.files import typed_path
from .classes import assemble
from .dataset import Dataset, Listing, Reading
from .decoding import SourceSplit
from .depth import scaled
from .shards.layout import is_shard_folder
from .shards.reading import list_shards
from .sources.builtin import BUILT_IN
from .sources.folder import list_folder
from .sources.manifest import MANIFEST_SUFFIXES, list_manifest
from .sources.parquet import find_parquet, list_parquet
from .sources.splits import choose_test


def open_dataset(
    root: str | Path,
    classes: str | Path | int | None = None,
    *,
    class_level: int | None = None,
    bit_depth: int | None = None,
    test_split: str | None = None,
    allow_test_copies: bool = False,
    optional_training: Collection[str] = (),
) -> Dataset:
    """List and hash a data set's samples.

    Args:
        root: a shard folder, or any source that docs/data.md lists.
        classes: a named list, a file, a count (the first n) or None for all.
        class_level: which level of nested folders names the classes, counted from 1 below the split.
        bit_depth: how many bits of 16-bit images hold data. By default, as many as the training images use.
        test_split: which of the source's splits is tested on. By default, validation is preferred to test.
        allow_test_copies: accept that over 5% of the test images are copies of training images.
        optional_training: the classes that may have no training images.
    """
    reading = Reading(class_level, bit_depth, test_split, allow_test_copies, optional_training)
    with unreadable_as_user_error():
        if not names_shards(root):
            return open_listing(list_source(root, reading), classes, reading)
        if class_level is not None or bit_depth is not None:
            key = "bit_depth" if class_level is None else "class_level"
            raise UserError(f"`data.{key}` cannot change the shards in {root}. Give it to `onward convert` instead.")
        listing = list_shards(typed_path(root))
        require_test_split(listing, test_split)
        return assemble(listing, classes, reading)


def open_listing(
    listing: Listing[SourceSplit], classes: str | Path | int | None, reading: Reading
) -> Dataset[SourceSplit]:
    """Refuses an option that the source gave no use for."""
    root, kind = listing.provenance["root"], listing.provenance["kind"]
    if reading.class_level is not None and "class_level" not in listing.provenance:
        raise UserError(
            f"Remove `data.class_level` or `--class-level`: the classes of {root} ({kind}) do not come from folders."
        )
    if reading.bit_depth is not None and not 8 <= reading.bit_depth <= 16:
        raise UserError(f"`data.bit_depth` or `--bit-depth` must be from 8 to 16, not {reading.bit_depth}.")
    require_test_split(listing, reading.test_split)
    dataset = scaled(assemble(listing, classes, reading), reading.bit_depth)
    if reading.bit_depth is not None and "bit_depth" not in dataset.provenance:
        raise UserError(f"Remove `data.bit_depth` or `--bit-depth`: {root} has no 16-bit images.")
    return dataset


def require_test_split(listing: Listing, wanted: str | None) -> None:
    """For a source that has no choice of test splits."""
    name = None if listing.test is None else listing.provenance["test_split"].get("name")
    choose_test([name] if name else [], wanted)


def is_built_in(root: str | Path) -> bool:
    return isinstance(root, str) and root in BUILT_IN  # a folder of that name is `./cifar10`


def names_shards(root: str | Path) -> bool:
    return not is_built_in(root) and is_shard_folder(typed_path(root))


def list_source(root: str | Path, reading: Reading) -> Listing[SourceSplit]:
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
