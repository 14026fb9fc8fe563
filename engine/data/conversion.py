"""Any source to a shard folder, without ever losing what was there."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..errors import UserError
from .dataset import Dataset, Listing, Reading
from .decoding import SourceSplit
from .opening import names_shards, open_dataset, open_listing, unreadable_as_user_error
from .shards.layout import FILES, INDEX, MANIFEST, Encoding, read_index, read_manifest
from .shards.publishing import publish, staging
from .sources.indexable import Indexable, list_indexable
from .sources.recognising import list_source
from .text import local_path

logger = logging.getLogger("onward")


def convert(
    source: str | Path | Indexable,
    out: str | Path,
    *,
    test: Indexable | None = None,
    class_names: Sequence[str] | None = None,
    classes: str | Path | int | None = None,
    class_level: int | None = None,
    bit_depth: int | None = None,
    test_split: str | None = None,
    allow_test_copies: bool = False,
    encoding: Encoding = Encoding(),  # noqa: B008 (it is frozen)
    skip_bad: bool = False,
    overwrite: bool = False,
) -> Dataset:
    """Write a data set to the folder `out` as FFCV shards, and open them. If they are there already, only check them.

    `source` is anything that `open_dataset` takes, or a map-style data set of (image, label) items. Only the latter
    takes `test`, a second such data set, and `class_names`, the name of each label. An image is a Pillow image, a
    path, encoded bytes, a uint8 array (height, width, channels) or a uint8 tensor (channels, height, width).
    The other keywords are the options of `onward convert`.
    """
    reading = Reading(class_level, bit_depth, test_split, allow_test_copies)
    out = local_path(out).resolve()
    try:
        check_destination(out)
        from .shards.writing import write_shards  # a missing FFCV should be reported before any work

        with unreadable_as_user_error():
            dataset = open_listing(list_any(source, test, class_names, reading), classes, reading)
        with staging(out) as staged:
            existing = read_manifest(out) if check_destination(out) and not overwrite else None
            if existing:
                require_same_request(out, existing, dataset, encoding)
                open_dataset(out, allow_test_copies=True).verify()
            if existing and is_up_to_date(existing, dataset, skip_bad):
                logger.info(f"{out} is up to date.")
            else:
                write_shards(staged, dataset, encoding, skip_bad)
                # Release 0.1's fingerprint misses some edits, but its index does not.
                if existing and not has_same_images(out, staged):
                    raise holds_other_shards(out, "the images have changed")
                publish(staged, out)
    except OSError as error:
        raise UserError(f"Cannot write the shards to {out}: {error}. Nothing there was changed.") from None
    return open_dataset(out, allow_test_copies=allow_test_copies)


def list_any(
    source: str | Path | Indexable, test: Indexable | None, class_names: Sequence[str] | None, reading: Reading
) -> Listing[SourceSplit]:
    if not isinstance(source, str | Path):
        return list_indexable(source, test, class_names)
    if test is not None or class_names is not None:
        raise UserError(f"`test` and `class_names` go with a map-style data set, not with '{source}'.")
    if names_shards(source):
        raise UserError(f"{source} holds shards already. Train on it, or convert the original images.")
    return list_source(source, reading)


def check_destination(out: Path) -> bool:
    """Whether `out` holds shards. Raises if it holds anything else, which even `overwrite` must not delete."""
    if not out.exists():
        return False
    if not out.is_dir():
        raise UserError(f"{out} is a file. Give a new folder for the shards.")
    if out.is_mount() or out == Path.cwd():
        raise UserError(f"{out} cannot be replaced in one step. Give a folder inside it, such as {out / 'shards'}.")
    names = {path.name for path in out.iterdir() if not path.name.startswith((".DS_Store", "._"))}
    if foreign := (names - FILES if MANIFEST in names or {INDEX} < names else names):
        raise UserError(f"{out} holds other things than shards, such as '{min(foreign)}'. Give a new or empty folder.")
    return bool(names)


def require_same_request(out: Path, existing: dict[str, Any], dataset: Dataset, encoding: Encoding) -> None:
    if existing["class_names"] != dataset.class_names:
        raise holds_other_shards(out, "they have other classes")
    if existing["encoding"] != asdict(encoding):
        raise holds_other_shards(out, f"their encoding is {existing['encoding']}")
    if existing["source"]["fingerprint"] not in (
        dataset.provenance["fingerprint"],
        dataset.provenance["fingerprint_v1"],
    ):
        raise holds_other_shards(out, f"they were made of other images, from {existing['source']['root']}")


def is_up_to_date(existing: dict[str, Any], dataset: Dataset, skip_bad: bool) -> bool:
    same_content = existing["source"]["fingerprint"] == dataset.provenance["fingerprint"]
    return same_content and (skip_bad or not existing["skipped"])


def has_same_images(*folders: Path) -> bool:
    one, other = (read_index(folder, read_manifest(folder)).select(["split", "label", "crc32"]) for folder in folders)
    return one.equals(other)


def holds_other_shards(out: Path, difference: str) -> UserError:
    return UserError(f"{out} holds other shards: {difference}. Give a new folder, or replace them with --overwrite.")
