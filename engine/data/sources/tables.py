"""Reading a file that lists images: CSV, JSON or Parquet with headings, or plain lines of a path and a label."""

import csv
import json
import re
from dataclasses import dataclass, field
from pathlib import Path

from ...errors import UserError
from ..splits import SPLIT_HEADINGS
from ..text import heading, read_lines, tidy
from .parquet import read_plain_columns
from .walking import has_image_suffix

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".json")
# Hugging Face's names. Such a file holds for the images beside and below it.
METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
# The headings that a column may have, best first.
PATH_HEADINGS = (
    *("path", "filepath", "imagepath", "filename", "file", "image", "filepaths", "imgpath", "img"),
    *("imagefile", "photo", "picture", "imagename", "imgname", "imageid", "imgid", "fname", "idcode", "id"),
)
LABEL_HEADINGS = ("label", "class", "classname", "labels", "category", "target", "classid", "labelid", "categoryid")
TITLE_LINES = 20
DELIMITERS = ",;\t|"
SEPARATORS = " \t,;\"'"
NO_VALUE = re.compile(r"|nan|<?n/?a>?|null|-?inf(inity)?|#.+", re.IGNORECASE)
SUFFIX = re.compile(r"\.\w+(?=[\s,;\"']|$)")


@dataclass
class Table:
    file: Path
    lines: list[int]  # the line number of each row
    paths: list[str]
    labels: list[str] | None
    others: dict[str, list[str]] = field(default_factory=dict)  # the other columns, by heading
    has_header: bool = True
    problems: list[str] = field(default_factory=list)

    def guess_labels(self) -> None:
        """Take a column such as `breed` for the labels, if there is no other that could be meant."""
        names = [name for name in self.others if heading(name) not in SPLIT_HEADINGS]
        if self.labels is None and len(names) == 1 and self.has_few_values(names[0]):
            self.labels = class_names(self.others.pop(names[0]))

    def has_few_values(self, column: str) -> bool:
        return 1 < len(set(self.others[column])) <= len(self.lines) / 2


def is_metadata(file: Path) -> bool:
    return file.name.lower() in METADATA


def read_table(file: Path) -> Table:
    if file.suffix.lower() == ".parquet":
        columns = read_plain_columns(file)
        return from_rows(file, list(columns), list(enumerate(map(as_cells, zip(*columns.values(), strict=True)), 1)))
    lines = read_lines(file)
    if file.suffix.lower() in (".jsonl", ".json"):
        return from_objects(file, json_rows(file, lines))
    try:
        if not (found := find_header(lines) or find_header_above_images(lines)):
            return read_list(file, lines)
        start, delimiter, header = found
        reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
        return from_rows(file, header, [(start + reader.line_num, list(map(str.strip, cells))) for cells in reader])
    except csv.Error as error:
        raise UserError(f"{file} is not valid CSV: {error}.") from None


def find_header(lines: list[str]) -> tuple[int, str, list[str]] | None:
    """Spreadsheets put titles above the header, and separate cells by the custom of their locale."""
    found = []
    for number, line in enumerate(lines[:TITLE_LINES], start=1):
        for delimiter in DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if position(cells, PATH_HEADINGS) is not None:
                found.append((number, delimiter, cells))
    return min(found, key=lambda one: (position(one[2], LABEL_HEADINGS) is None, len(one[2]) == 1), default=None)


def find_header_above_images(lines: list[str]) -> tuple[int, str, list[str]] | None:
    """For headings of the user's own, such as `species,photo`."""
    for delimiter in DELIMITERS:
        rows = list(csv.reader(lines[: TITLE_LINES + 1], delimiter=delimiter, skipinitialspace=True))
        first = next((number for number, cells in enumerate(rows) if image_column(cells) is not None), 0)
        if first and len(header := rows[first - 1]) == len(rows[first]) > 1 and all(header[1:]):
            return first, delimiter, header
    return None


def image_column(cells: list[str]) -> int | None:
    return next((column for column, cell in enumerate(cells) if has_image_suffix(cell.strip())), None)


def position(header: list[str], names: tuple[str, ...]) -> int | None:
    headings = [heading(cell) for cell in header]
    return next((headings.index(name) for name in names if name in headings), None)


def from_rows(file: Path, header: list[str], rows: list[tuple[int, list[str]]]) -> Table:
    path, label = position(header, PATH_HEADINGS), position(header, LABEL_HEADINGS)
    if path is None and rows:
        path = image_column(rows[0][1][: len(header)])
    if path is None:
        raise needs_header(file)
    header = [name.strip() for name in header]
    rows = [(line, cells) for line, cells in rows if any(cells) and cells != header]
    columns = [[cells[column] if column < len(cells) else "" for _, cells in rows] for column in range(len(header))]
    others = {name: columns[column] for column, name in enumerate(header) if column not in (path, label)}
    labels = None if label is None else class_names(columns[label])
    problems = [
        f"line {line} has more cells than the header; quote a cell that holds the separator"
        for line, cells in rows
        if any(cells[len(header) :])
    ]
    return Table(file, [line for line, _ in rows], columns[path], labels, others, problems=problems)


def needs_header(file: Path) -> UserError:
    return UserError(f"{file} needs a header row with the columns path, label and, optionally, split.")


def lists_absent_images(table: Table) -> UserError:
    return UserError(
        f"None of the images that {table.file} lists are there, such as '{table.paths[0]}'. Unpack them, or write "
        "their paths relative to its folder."
    )


def class_names(cells: list[str]) -> list[str]:
    """Among whole numbers, 3.0 and 3e+00 are the label 3, and `nan` is no label."""
    names = {cell: tidy(cell) for cell in set(cells)}
    numbers = {cell: whole_number(name) for cell, name in names.items() if not NO_VALUE.fullmatch(name)}
    if numbers and all(numbers.values()):
        names = {cell: numbers.get(cell, "") for cell in names}
    return [names[cell] for cell in cells]


def whole_number(text: str) -> str:
    """Its plain spelling, or nothing."""
    if re.fullmatch(r"-?\d+([.,]0+)?", text):
        return re.sub("[.,].*", "", text)
    if re.fullmatch(r"-?\d(\.\d+)?[eE]\+0\d", text) and float(text).is_integer():
        return str(int(float(text)))
    return ""


def as_cells(values: tuple[object, ...]) -> list[str]:
    return ["" if value is None else str(value).strip() for value in values]


def json_rows(file: Path, lines: list[str]) -> dict[int, dict[str, object]]:
    """By line. A `.json` file holds a list of rows, or one object from each path to its label."""
    if file.suffix.lower() == ".json":
        try:
            whole = json.loads("".join(lines))
            if isinstance(whole, dict):
                whole = [{"path": path, "label": label} for path, label in whole.items()]
            return {number: {**row} for number, row in enumerate(whole, start=1)}
        except (ValueError, TypeError, RecursionError) as error:
            raise UserError(f"{file} is not a JSON list of rows with a path and a label ({error}).") from None
    rows = {}
    for number, line in enumerate(lines, start=1):
        try:
            if line.strip():
                rows[number] = {**json.loads(line)}
        except (ValueError, TypeError, RecursionError) as error:
            raise UserError(f"Line {number} of {file} is not a JSON object ({error}). Correct it.") from None
    return rows


def from_objects(file: Path, rows: dict[int, dict[str, object]]) -> Table:
    header = list(dict.fromkeys(key for row in rows.values() for key in row))
    table = from_rows(file, header, [(line, as_cells(tuple(map(row.get, header)))) for line, row in rows.items()])
    if (label := position(header, LABEL_HEADINGS)) is not None:
        several = (line for line, row in rows.items() if isinstance(row.get(header[label]), list | dict))
        table.problems += [f"line {line} must give one class, by name or number" for line in several]
    return table


def read_list(file: Path, lines: list[str]) -> Table:
    """Lines of a path and then, optionally, a label. Either may hold spaces."""
    stripped = ((number, line.strip().strip(SEPARATORS)) for number, line in enumerate(lines, start=1))
    rows = [(number, *path_and_label(line)) for number, line in stripped if line and not line.startswith("#")]
    title = next((row for row, (_, path, _) in enumerate(rows[:TITLE_LINES]) if has_image_suffix(path)), 0)
    rows = rows[title:]
    labels = [label for _, _, label in rows]
    table = Table(file, [line for line, _, _ in rows], [path for _, path, _ in rows], None, has_header=False)
    if any(labels):
        table.labels = class_names(labels)
    if unclear := {
        label for label in set(table.labels or ()) if re.search(r"[\t,;]|^\d+\s|\s(train|val|test)$", label)
    }:
        first = next(row for row, label in enumerate(table.labels or ()) if label in unclear)
        table.problems.append(f"line {table.lines[first]} has more than a path and a label. {needs_header(file)}")
    return table


def path_and_label(line: str) -> tuple[str, str]:
    ends = (match.end() for match in SUFFIX.finditer(line) if has_image_suffix(match[0]))
    end = next(ends, None) or len(re.split(r"[\s,;\"]", line, maxsplit=1)[0])
    return line[:end], line[end:].strip().strip(SEPARATORS)
