"""A CSV file with a row for each image: `path`, `label` and, optionally, `split`."""

import csv
import os
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from pathlib import Path

from ...errors import UserError
from ..dataset import Listing
from ..decoding import SourceSplit
from ..text import TEST_WORDS, TRAIN_WORDS, bullets, heading, read_lines, split_word, tidy
from .files import list_files, preferred_test

MANIFEST_SUFFIXES = (".csv", ".tsv", ".txt")
# The headings that a column may have, best first.
HEADINGS = {
    "path": ("path", "filepath", "imagepath", "filename", "file", "image"),
    "label": ("label", "class", "classname", "labels", "category"),
    "split": ("split", "set", "subset", "partition"),
}
TITLE_LINES = 20


def list_manifest(file: Path) -> Listing[SourceSplit]:
    splits: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    first_line: dict[str, int] = {}
    problems = []
    for line, row in read_rows(file):
        path = locate(file.parent, row["path"])
        split = split_word(row.get("split", "train"))
        if empty := [column for column, cell in row.items() if not cell]:
            problems.append(f"line {line} has no {empty[0]}")
        elif split is None:
            problems.append(f"line {line}: the split '{row['split']}' is not train, val or test")
        elif first_line.setdefault(path, line) != line:
            problems.append(f"line {line}: {row['path']} is already on line {first_line[path]}")
        else:
            splits["train" if split in TRAIN_WORDS else split][tidy(row["label"])].append(path)
    if problems:
        raise UserError(f"Correct these rows of {file}:{bullets(problems)}")
    if "train" not in splits:
        raise UserError(f"{file} lists no training images.")
    for classes in splits.values():
        for paths in classes.values():
            paths.sort(key=tidy)  # sorting the sheet must not change the data set
    train, test = splits.pop("train"), preferred_test(splits)
    provenance = {"kind": "manifest", "test_split": {"made": False, "name": test}}
    return list_files(file.parent, train, splits[test] if test else None, provenance)


def locate(folder: Path, written: str) -> str:
    """The file that a cell means, though it was written on Windows, or on macOS with its decomposed accents."""
    path = folder / (written := written.replace("\\", "/"))
    if not written.isascii():
        spellings = (path, *(folder / unicodedata.normalize(form, written) for form in ("NFC", "NFD")))
        path = next(filter(Path.exists, spellings), path)
    return os.path.normpath(path)


def read_rows(file: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row that is not blank, with its line number."""
    lines = read_lines(file)
    try:
        header_line, delimiter, header = find_header(file, lines)
        columns = find_columns(header)
        read = partial(csv.reader, lines[header_line:], delimiter=delimiter, skipinitialspace=True)
        if "split" not in columns:
            refuse_unread_splits(file, header, read(), columns.values())
        reader = read()
        for cells in reader:
            line = header_line + reader.line_num
            cells = [cell.strip() for cell in cells] + [""] * (len(header) - len(cells))
            if any(cells[len(header) :]):
                raise UserError(f"Line {line} of {file} has more cells than the header. Quote any '{delimiter}'.")
            if any(cells):
                yield line, {column: cells[position] for column, position in columns.items()}
    except csv.Error as error:
        raise UserError(f"{file} is not valid CSV: {error}.") from None


def refuse_unread_splits(file: Path, header: list[str], rows: Iterable[list[str]], used: Collection[int]) -> None:
    """If the splits stood under another heading, the test rows would be trained on."""
    suspects = {position for position, name in enumerate(header) if split_word(name)}  # such as `is_valid`
    suspects |= {position for row in rows for position, cell in enumerate(row) if cell.strip().lower() in TEST_WORDS}
    if unread := [name for position, name in enumerate(header) if position in suspects and position not in used]:
        raise UserError(
            f"The column '{unread[0]}' of {file} seems to give each row's split. Call it `split`, with the values "
            "train and test, or remove it."
        )


def find_header(file: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """Spreadsheets put titles above the header, and separate cells by the custom of their locale."""
    for number, line in enumerate(lines[:TITLE_LINES], start=1):
        for delimiter in ",;\t":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if {"path", "label"} <= find_columns(cells).keys():
                return number, delimiter, cells
    raise UserError(f"{file} needs a header row with the columns path, label and, optionally, split.")


def find_columns(header: list[str]) -> dict[str, int]:
    headings = [heading(cell) for cell in header]
    found = {column: [headings.index(name) for name in names if name in headings] for column, names in HEADINGS.items()}
    return {column: positions[0] for column, positions in found.items() if positions}
