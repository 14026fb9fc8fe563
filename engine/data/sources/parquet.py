"""Hugging Face-style Parquet: a column of encoded images and a column of labels, in one file or many."""

import io
import json
import logging
import os
import tempfile
import weakref
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate, chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from ...errors import UserError
from ..dataset import Listing, digest
from ..decoding import Scan, Source, SourceSplit, scan_file
from ..parallel import threads
from ..text import TEST_WORDS, TRAIN_WORDS, bullets, split_word, tidy
from .files import entries, preferred_test, sample_contents, subfolders

logger = logging.getLogger("onward")

LABEL_COLUMNS = ("label", "fine_label", "labels", "class", "category", "target")
BATCH_ROWS = 256


def find_parquet(root: Path, depth: int = 2) -> list[Path]:
    """The Parquet files at a path, or as far below it as the Hub puts them: `<configuration>/<split>/0000.parquet`."""
    if not root.is_dir():
        return [root] if root.suffix.lower() == ".parquet" else []
    folders = subfolders(root)
    if any(split_word(folder.name) in TRAIN_WORDS and is_image_split(folder) for folder in folders):
        return []
    files = [Path(entry) for entry in entries(root) if entry.name.lower().endswith(".parquet") and entry.is_file()]
    # Many folders are classes, and listing them all is slow.
    below = folders if depth and len(folders) <= 16 else []
    return files + [file for folder in below for file in find_parquet(folder, depth - 1)]


def is_image_split(folder: Path) -> bool:
    classes = subfolders(folder)
    return bool(classes) and not find_parquet(classes[0], 0)


def list_parquet(root: Path, files: list[Path]) -> Listing[SourceSplit]:
    base = root if root.is_dir() else root.parent
    groups = group_by_split(base, files)
    image_column, label_column, names = read_schema(groups["train"][0])
    for file in groups["train"]:
        refuse_test_rows(file)
    # Withheld labels are a missing column, or on the Hub -1.
    groups = {split: group for split, group in groups.items() if has_labels(group[0], label_column)}
    labels = {split: [read_labels(file, label_column, names) for file in group] for split, group in groups.items()}
    values = {split: [value for column in columns for value in column] for split, columns in labels.items()}
    labelled = [split for split in groups if split != "train" and any(value is not None for value in values[split])]
    test = preferred_test(labelled)
    used = ["train", test] if test else ["train"]
    for split in used:
        for file, column in zip(groups[split], labels[split], strict=True):
            if None in column:
                raise UserError(f"Row {column.index(None)} of {file} has no label. Remove the rows without one.")
    if names is None:
        found = {value for split in used for value in values[split]}
        names = [str(value) for value in sorted(found, key=lambda value: (isinstance(value, str), value))]
    label_of = {name: label for label, name in enumerate(names)}
    splits = [
        SourceSplit(
            np.arange(len(values[split])),
            np.array([label_of[str(value)] for value in values[split]], np.int64),
            Rows(base, groups[split], [len(column) for column in labels[split]], image_column),
        )
        for split in used
    ]
    provenance = {"kind": "parquet", "label_column": label_column, "test_split": {"made": False, "name": test}}
    return Listing(names, splits[0], splits[1] if test else None, provenance)


def group_by_split(base: Path, files: list[Path]) -> dict[str, list[Path]]:
    """A file's split is in its name or else its folder's. Files that name no split at all are one training split."""
    groups = defaultdict(list)
    for file in files:
        word = next(filter(None, map(split_word, reversed(file.relative_to(base).parts))), "")
        groups["train" if word in TRAIN_WORDS else word].append(file)
    if len(groups) == 1 and "" in groups:
        groups["train"] = groups.pop("")
    if others := groups.pop("", None):
        logger.warning(f"Leaving out Parquet files that name no split:{bullets(others)}")
    if "train" not in groups:
        raise UserError(f"{base} has no training split: no Parquet file or folder has 'train' in its name.")
    if len(folders := sorted({file.parent for file in groups["train"]})) > 1:
        raise UserError(f"{base} holds several data sets. Give the folder of one:{bullets(folders)}")
    return groups


@contextmanager
def reading(file: Path) -> Iterator[pq.ParquetFile]:
    try:
        # With a buffer, a huge row group is not read into memory whole.
        with pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as parquet:
            yield parquet
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{file} cannot be read as Parquet ({error}). Download or copy it again.") from None


def has_labels(file: Path, label_column: str) -> bool:
    """True also for labels under another usual heading, which `read_labels` reports."""
    with reading(file) as parquet:
        return any(name == label_column or name.lower() in LABEL_COLUMNS for name in parquet.schema_arrow.names)


def refuse_test_rows(file: Path) -> None:
    with reading(file) as parquet:
        for column in (name for name in parquet.schema_arrow.names if name.lower() == "split"):
            for value in parquet.read([column])[column].unique().to_pylist():
                if split_word(str(value)) in TEST_WORDS:
                    raise UserError(
                        f"All rows of {file} would be trained on, but some have '{value}' in its column `{column}`. "
                        "Save each split to its own file, as train.parquet and test.parquet."
                    )


def read_schema(file: Path) -> tuple[str, str, list[str] | None]:
    """The image column, the label column, and the class names if the file declares them."""
    with reading(file) as parquet:
        schema = parquet.schema_arrow
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    declared = {column: kind["names"] for column, kind in features.items() if "names" in kind}
    images = [field.name for field in schema if holds_bytes(field.type)]
    labels = [column for name in LABEL_COLUMNS for column in schema.names if column.lower() == name] or list(declared)
    images = [column for column in images if column.lower() in ("image", "img")] or images
    if len(images) != 1 or not labels:
        raise UserError(
            f"{file} needs one column of encoded images (`image`) and one of labels (`label`). "
            f"Its columns are: {', '.join(schema.names)}."
        )
    names = declared.get(labels[0])
    if names is not None:
        names = [tidy(name) for name in names]
        # ImageNet has two classes called "crane". They must not become one.
        counts = Counter(names)
        names = [f"{name} ({label})" if counts[name] > 1 else name for label, name in enumerate(names)]
    return images[0], labels[0], names


def holds_bytes(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)


def read_labels(file: Path, column: str, train_names: list[str] | None) -> list[str | int | None]:
    """Each row's class: its name if it has one, else its number; None if it has no label."""
    _, own_column, names = read_schema(file)
    if own_column != column or (names and set(names) - set(train_names or ())):
        raise UserError(f"{file} has other label columns or class names than the first training file.")
    names = names or train_names
    known = set(names or ())
    with reading(file) as parquet:
        values = parquet.read([column])[column].to_pylist()

    def meaning(value: object) -> str | int | None:
        if value is None or value == -1:
            return None
        if isinstance(value, str) and (names is None or tidy(value) in known):
            return tidy(value)
        if isinstance(value, int) and (names is None or 0 <= value < len(names)):
            return names[value] if names else value
        raise UserError(f"{file} has the label {value!r} in `{column}`. Each image needs one class, by name or number.")

    return [meaning(value) for value in values]


class Rows(Source):
    """Parquet can only be read in order, so the chosen images are first copied, still encoded, to a scratch file."""

    def __init__(self, base: Path, files: list[Path], row_counts: list[int], column: str) -> None:
        super().__init__(sum(row_counts))
        self.files, self.column = files, column
        self.file_names = [tidy(str(file.relative_to(base))) for file in files]
        self.first_keys = [0, *accumulate(row_counts)]
        self.spans = np.full((self.first_keys[-1], 2), -1, np.int64)  # length and offset in the scratch file
        self.scratch: io.BufferedRandom | None = None

    def name(self, key: int) -> str:
        file = bisect_right(self.first_keys, key) - 1
        return f"{self.file_names[file]} row {key - self.first_keys[file]}"

    def prepare(self, keys: np.ndarray, scratch: Path | None = None) -> None:
        wanted = np.zeros(len(self.spans), bool)
        wanted[keys] = self.spans[keys, 0] < 0
        try:
            if self.scratch is None:
                self.scratch = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
                weakref.finalize(self, self.scratch.close)
            for key, encoded in chain.from_iterable(self._encoded(file, wanted) for file in range(len(self.files))):
                self.spans[key] = len(encoded), self.scratch.tell()
                self.scratch.write(encoded)
            self.scratch.flush()
        except OSError as error:
            place = scratch or f"{tempfile.gettempdir()} (TMPDIR)"
            raise UserError(f"Cannot unpack the Parquet images into {place}: {error}. Make room there.") from None

    def scan(self, keys: list[int]) -> Iterable[Scan]:
        wanted = np.zeros(len(self.spans), bool)
        wanted[keys] = True

        def scan_one(file: int) -> list[Scan]:
            return [scan_file(encoded) for _, encoded in self._encoded(file, wanted)]

        return chain.from_iterable(threads().map(scan_one, range(len(self.files))))

    def _encoded(self, file: int, wanted: np.ndarray) -> Iterator[tuple[int, bytes]]:
        key, end = self.first_keys[file : file + 2]
        if not wanted[key:end].any():
            return
        with reading(self.files[file]) as parquet:
            for batch in parquet.iter_batches(BATCH_ROWS, columns=[self.column], use_threads=False):
                rows = np.flatnonzero(wanted[key : key + len(batch)])
                cells = batch[self.column].take(rows)
                if pa.types.is_struct(cells.type):
                    cells = cells.flatten()[cells.type.get_field_index("bytes")]
                for row, encoded in zip(rows.tolist(), cells.to_pylist(), strict=True):
                    yield key + row, encoded or b""
                key += len(batch)

    def open(self, key: int) -> Image.Image:
        assert self.scratch is not None
        length, offset = self.spans[key].tolist()
        if not length:
            raise ValueError("the row holds no image bytes")
        return Image.open(io.BytesIO(os.pread(self.scratch.fileno(), length, offset)))

    def fingerprint_v1(self, keys: np.ndarray) -> str:
        return digest(keys, [file.stat().st_size for file in self.files], sample_contents(self.files))
