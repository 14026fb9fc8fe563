"""Which kind of data set a name or a path is."""

from dataclasses import replace
from pathlib import Path

from ...errors import UserError
from ..dataset import Listing, Reading
from ..decoding import SourceSplit
from ..text import bullets, local_path
from .arrays import list_npz
from .builtin import NAMES, fetch, is_built_in, list_local_copy
from .imagenet import KAGGLE_IMAGES
from .manifest import list_manifest
from .parquet import find_parquet, list_parquet
from .published import layout_of, list_published
from .tables import TABLE_SUFFIXES, is_metadata
from .unpacked import list_unpacked
from .walking import FEW_FOLDERS, files_ending, has_image_suffix, subfolders, unwrapped, walk
from .webdataset import find_tars, list_tars


def list_source(root: str | Path, reading: Reading) -> Listing[SourceSplit]:
    found = fetch(str(root)) if is_built_in(root) else local_path(root)
    if isinstance(found, Path):
        if not found.exists():
            raise UserError(
                f"There is no data at '{root}'. Give a folder, a manifest, hf:OWNER/NAME or one of: {', '.join(NAMES)}."
            )
        found = list_folder(found, reading) if found.is_dir() else list_file(found, reading)
    return replace(found, provenance={"root": str(root), "encoding": None, **found.provenance})


def list_file(file: Path, reading: Reading) -> Listing[SourceSplit]:
    suffix = file.suffix.lower()
    if suffix in TABLE_SUFFIXES or (is_metadata(file) and not find_parquet(file)):
        return list_manifest(file, reading)
    if suffix == ".parquet":
        return list_parquet(file, [file], reading)
    if suffix == ".npz":
        return list_npz([file], reading)
    if find_tars(file):
        return list_tars(file, [file], reading)
    raise UserError(
        f"{file} is not a folder, a manifest, a .parquet or .npz file, or a WebDataset. Unpack it, or save it as CSV."
    )


def list_folder(root: Path, reading: Reading) -> Listing[SourceSplit]:
    if files := find_parquet(root):
        return list_parquet(root, files, reading)
    if local_copy := list_local_copy(root):
        return local_copy
    for folder in unwrapped(root):
        if (folder / KAGGLE_IMAGES).is_dir():
            return list_unpacked(folder / KAGGLE_IMAGES, reading)
        if reading.class_level is None and (layout := layout_of(folder)):
            return list_published(folder, layout, reading)
    if reading.class_level is None:
        refuse_published_among_others(folder)
    if files := find_tars(root):
        return list_tars(root, files, reading)
    if (files := files_ending(root, (".npz",))) and not any(map(has_image_suffix, walk(root))):
        return list_npz(files, reading)
    return list_unpacked(root, reading)


def refuse_published_among_others(root: Path) -> None:
    """Its folder would be taken for a class, and its own split ignored."""
    inner = subfolders(root)
    found = [f"{folder} ({layout.name})" for folder in inner[:FEW_FOLDERS] if (layout := layout_of(folder))]
    if found and not (root / "train").is_dir():
        raise UserError(f"{root} holds more than one data set's folder. Give the one that you mean:{bullets(found)}")
