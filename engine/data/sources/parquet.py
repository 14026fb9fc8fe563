"""Hugging Face-style Parquet: a column of encoded images and a column of labels, in one file or many."""

import io
import json
import os
import tempfile
import weakref
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from ...errors import UserError
from ..dataset import Listing, Reading, digest
from ..decoding import Scan, Source, SourceSplit, scan_file
from ..parallel import threads
from ..splits import (
    TRAIN,
    choose_test,
    group_by_split,
    refuse_split_flags,
    require_whole_series,
    splits_in_columns,
    splits_in_paths,
)
from ..text import TRAIN_WORDS, split_word, tidy
from .files import sample_contents
from .labelled import distinct_names, list_labelled
from .walking import files_ending, has_image_suffix, subfolders

LABEL_COLUMNS = ("label", "fine_label", "labels", "class", "category", "target")
BATCH_ROWS = 256


def find_parquet(root: Path) -> list[Path]:
    """The Parquet files at a path, or as far below it as the Hub puts them: `<configuration>/<split>/0000.parquet`."""
    if root.is_dir() and any(split_word(f.name) in TRAIN_WORDS and is_image_split(f) for f in subfolders(root)):
        return []
    files = files_ending(root, (".parquet",), depth=2) if root.is_dir() else [root]
    return [file for file in files if file.name.lower() != "metadata.parquet" or holds_images(file)]


def is_image_split(folder: Path) -> bool:
    classes = subfolders(folder)
    return bool(classes) and not files_ending(classes[0], (".parquet",))


def holds_images(file: Path) -> bool:
    if file.suffix.lower() != ".parquet":
        return False
    with opened(file) as parquet:
        return any(holds_bytes(field.type) for field in parquet.schema_arrow)


def list_parquet(root: Path, files: list[Path], reading: Reading) -> Listing[SourceSplit]:
    base = root if root.is_dir() else root.parent
    groups = group_by_split(base, files, "Parquet")
    image_column, label_column, names = read_schema(groups[TRAIN][0])
    # Withheld labels are a missing column, or on the Hub -1.
    groups = {split: group for split, group in groups.items() if has_labels(group[0], label_column)}
    labels = {split: [read_labels(file, label_column, names) for file in group] for split, group in groups.items()}
    values = {split: [value for column in columns for value in column] for split, columns in labels.items()}
    held_out = [split for split in groups if split != TRAIN and any(value is not None for value in values[split])]
    test = choose_test(held_out, reading.test_split) if held_out else None
    used = [TRAIN, test] if test else [TRAIN]
    if root.is_dir():
        for split in used:
            require_whole_series(groups[split])
    rows = {split: Rows(base, groups[split], list(map(len, labels[split])), image_column) for split in used}
    provenance = {"kind": "parquet", "label_column": label_column}
    if marks := split_marks(groups[TRAIN], values[TRAIN], label_column, has_test=bool(test)):
        texts = [None if value is None else str(value) for value in values[TRAIN]]
        return list_labelled(rows[TRAIN], texts, marks, reading, provenance, names)
    for split in used:
        for file, column in zip(groups[split], labels[split], strict=True):
            if None in column:
                raise UserError(f"Row {column.index(None)} of {file} has no label. Remove the rows without one.")
    if names is None:
        found = {value for split in used for value in values[split]}
        names = [str(value) for value in sorted(found, key=lambda value: (isinstance(value, str), value))]
    label_of = {name: label for label, name in enumerate(names)}
    numbers = {split: np.array([label_of[str(value)] for value in values[split]], np.int64) for split in used}
    splits = [SourceSplit(np.arange(len(numbers[split])), numbers[split], rows[split]) for split in used]
    given = {"made": False, "name": test}
    return Listing(names, splits[0], splits[1] if test else None, {**provenance, "test_split": given})


def split_marks(files: list[Path], labels: list[Any], label_column: str, has_test: bool) -> list[str] | None:
    """The split of each row of the training files, if some are marked as test rows."""
    each = [read_plain_columns(file) for file in files]
    shared = [name for name in each[0] if name != label_column and all(name in columns for columns in each)]
    columns = {name: [cell for columns in each for cell in columns[name]] for name in shared}
    marks = splits_in_columns(files[0], columns, labels)
    if has_test:
        if marks and (marked := set(marks) - {TRAIN}):
            raise UserError(
                f"All rows of {files[0]} would be trained on, but a column marks some as '{min(marked)}'. Move them "
                "to the test file, or remove the column."
            )
        return None
    if marks is None:
        paths = (cells for cells in columns.values() if cells and has_image_suffix(str(cells[0])))
        found = (splits_in_paths([str(cell).replace("\\", "/") for cell in cells], labels) for cells in paths)
        marks = next(filter(None, found), None)
    if marks is None:
        refuse_split_flags(files[0], columns)
    return marks if marks and set(marks) != {TRAIN} else None


def read_plain_columns(file: Path) -> dict[str, list[Any]]:
    """The columns of text, whole numbers or flags, such as `image.path`. Numbers that have names give those."""
    with opened(file) as parquet:
        declared = declared_names(parquet.schema_arrow)
        fields = pa.schema(parquet.schema_arrow).empty_table().flatten().schema
        kinds = (pa.types.is_string, pa.types.is_large_string, pa.types.is_dictionary, pa.types.is_integer)
        names = [field.name for field in fields if field.type == pa.bool_() or any(kind(field.type) for kind in kinds)]
        columns = parquet.read(names).flatten().to_pydict()
    for name in columns.keys() & declared.keys():
        columns[name] = list(map(dict(enumerate(declared[name])).get, columns[name]))
    return columns


def declared_names(schema: pa.Schema) -> dict[str, list[str]]:
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    return {column: kind["names"] for column, kind in features.items() if "names" in kind}


@contextmanager
def opened(file: Path) -> Iterator[pq.ParquetFile]:
    try:
        # With a buffer, a huge row group is not read into memory whole. Arrow cannot open a path that is not UTF-8.
        with file.open("rb") as stream, pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False) as parquet:
            yield parquet
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{file} cannot be read as Parquet ({error}). Download or copy it again.") from None


def has_labels(file: Path, label_column: str) -> bool:
    """True also for labels under another usual heading, which `read_labels` reports."""
    with opened(file) as parquet:
        return any(name == label_column or name.lower() in LABEL_COLUMNS for name in parquet.schema_arrow.names)


def read_schema(file: Path) -> tuple[str, str, list[str] | None]:
    """The image column, the label column, and the class names if the file declares them."""
    with opened(file) as parquet:
        schema = parquet.schema_arrow
    declared = declared_names(schema)
    images = [field.name for field in schema if holds_bytes(field.type)]
    labels = [column for name in LABEL_COLUMNS for column in schema.names if column.lower() == name] or list(declared)
    images = [column for column in images if column.lower() in ("image", "img")] or images
    if len(images) != 1 or not labels:
        raise UserError(
            f"{file} needs one column of encoded images (`image`) and one of labels (`label`). "
            f"Its columns are: {', '.join(schema.names)}."
        )
    names = declared.get(labels[0])
    return images[0], labels[0], None if names is None else distinct_names(names)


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
    with opened(file) as parquet:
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
        with opened(self.files[file]) as parquet:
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
