"""The table as a paper prints it: a line for each method, a group of columns for each setting, the best in bold."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from .labels import method_name, partition, setting_names, varying_keys
from .splits import is_validation, split_choice
from .table import LOWER_IS_BETTER, UNRANKED, Column, Row, Table, natural_order, scoring_note

SETTINGS_PER_BLOCK = 4
COLUMNS_PER_BLOCK = 10  # of figures. More would have to be set too small to read


class Cell(NamedTuple):
    text: str
    column: Column
    is_best: bool = False


@dataclass(frozen=True)
class Setting:
    name: str
    rows: list[Row]
    columns: list[Column]

    def cells(self, row: Row | None) -> list[Cell]:
        if row is None:
            return [Cell("", column) for column in self.columns]
        return [Cell(row.figure(column), column, self.is_best(row, column)) for column in self.columns]

    def is_best(self, row: Row, column: Column) -> bool:
        """Among at least two. Means that print the same are tied."""
        metric = column.metric
        if column.kind != "ours" or metric in UNRANKED or metric not in row.group.figures:
            return False
        rivals = [other for other in self.rows if other.contest == row.contest and metric in other.group.figures]
        means = {other: round(other.group.figures[metric].mean, 2) for other in rivals}
        return len(means) > 1 and means[row] == (min if metric in LOWER_IS_BETTER else max)(means.values())


@dataclass(frozen=True)
class Line:
    rows: list[Row]  # one method, in those of the block's settings in which it ran
    cells: list[Cell]

    @property
    def texts(self) -> list[str]:
        """Under `TEXT_HEADINGS`."""
        counts = [row.count for row in self.rows]
        score = max(row.score for row in self.rows)  # an unfinished row has none
        name = self.rows[0].variant + max(row.mark for row in self.rows)
        return [name, score, " / ".join(counts) if len(set(counts)) > 1 else counts[0]]


@dataclass(frozen=True)
class Block:
    """One table. All of its settings were scored on the same kind of split."""

    settings: list[Setting]

    @property
    def rows(self) -> list[Row]:
        return [row for setting in self.settings for row in setting.rows]

    @property
    def lines(self) -> list[Line]:
        lines = []
        for rows in partition(self.rows, lambda row: row.variant):
            ran = (next((row for row in rows if row in setting.rows), None) for setting in self.settings)
            cells = [cell for setting, row in zip(self.settings, ran, strict=True) for cell in setting.cells(row)]
            lines.append(Line(rows, cells))
        return sorted(lines, key=lambda line: (method_name(line.rows[0].group), natural_order(line.rows[0].variant)))

    @property
    def notes(self) -> list[str]:
        notes = [scoring_note(self.rows)]
        for line in self.lines:
            keys = varying_keys([row.group for row in line.rows])
            if others := [key for key in keys if not key.startswith(("scenario.", "data."))]:
                notes.append(f"Between these settings, {line.rows[0].variant} also differs in {', '.join(others)}.")
        return notes


def blocks_of(table: Table) -> Iterator[Block]:
    """Runs that were scored on different splits never share a block, and so never a line."""
    for rows in partition(table.rows, lambda row: (is_validation(row.group.first), split_choice(row.group.first))):
        names, block = setting_names([row.group for row in rows]), list[Setting]()
        ordered = sorted(rows, key=lambda row: natural_order(names[row.group]))
        for same in partition(ordered, lambda row: row.group.scenario):
            columns = [c for c in table.columns if c.kind == "ours" or any(row.figure(c) for row in same)]
            width = len(columns) + sum(len(setting.columns) for setting in block)
            if block and (len(block) == SETTINGS_PER_BLOCK or width > COLUMNS_PER_BLOCK):
                yield Block(block)
                block = []
            block.append(Setting(names[same[0].group], same, columns))
        yield Block(block)
