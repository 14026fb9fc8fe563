"""The table as plain text, Markdown, LaTeX and CSV. In each, a name is escaped so that it stays text."""

import csv
import io
import re
from collections.abc import Callable, Iterable

from .table import METRICS, TEXT_COLUMNS, Table
from .text import printable, width

LATEX = {
    **{special: "\\" + special for special in "#$%&_{}"},
    **{bracket: f"{{{bracket}}}" for bracket in "[]*"},  # else the `\\` before a row takes them as its arguments
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
    "±": r"$\pm$",
}


def aligned(table: Table, escape: Callable[[str], str]) -> list[list[str]]:
    """The headings and the rows, each column padded to one width."""
    lines = [[escape(cell) for cell in cells] for cells in (table.headings, *map(table.cells, table.rows))]
    widths = [max(map(width, column)) for column in zip(*lines, strict=True)]
    return [[cell + " " * (full - width(cell)) for cell, full in zip(line, widths, strict=True)] for line in lines]


def as_text(table: Table) -> str:
    def escape(text: str) -> str:
        return printable(text).replace(" ± ", " +- ")  # any terminal and any log can show that

    rows = ["   ".join(line).rstrip() for line in aligned(table, escape)]
    return "\n".join([*rows, "", *map(escape, table.notes), ""])


def as_markdown(table: Table) -> str:
    def escape(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$@]|:(?=//)|(?<=www)\.", r"\\\g<0>", printable(text))

    headings, *rows = aligned(table, escape)
    rule = ["-" * (len(cell) - 1) + ("-" if column < TEXT_COLUMNS else ":") for column, cell in enumerate(headings)]
    lines = [f"| {' | '.join(line)} |" for line in (headings, rule, *rows)]
    return "\n".join([*lines, "", *(f"- {escape(note)}" for note in table.notes), ""])


def as_latex(table: Table) -> str:
    def escape(text: str) -> str:
        return re.sub("-(?=-)", "-{}", printable(text).translate(str.maketrans(LATEX)))

    headings, *rows = (" & ".join(line) + r" \\" for line in aligned(table, escape))
    columns = "l" * TEXT_COLUMNS + "r" * len(table.columns)
    tabular = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", headings, r"\midrule", *rows, r"\bottomrule"]
    notes = [rf"{{\footnotesize\noindent {escape(note)}\par}}" for note in table.notes]
    shrink_to_fit = r"\noindent\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
    lines = [r"% Needs \usepackage{booktabs,graphicx}.", shrink_to_fit, *tabular, r"\end{tabular}}\par\smallskip"]
    return "\n".join([*lines, *notes, ""])


def groups_as_csv(table: Table) -> str:
    metrics = [m for m in METRICS if any(m in row.group.figures for row in table.rows)]
    published = [metric for metric, is_paper in table.columns if is_paper]
    headings = ["method", "score", "runs", "unfinished", "seeds"]
    headings += [f"{metric}_{part}" for metric in metrics for part in ("mean", "std")]
    headings += [f"paper_{metric}_{part}" for metric in published for part in ("mean", "std", "source")]
    lines: list[list] = [headings]
    for row in table.rows:
        group = row.group
        seeds = " ".join(str(run.seed) for run in group.averaged)
        line = [row.label, row.score, len(group.averaged), len(group.unfinished), seeds]
        line += [part for metric in metrics for part in group.figures.get(metric, (None, None))]
        for entry in map(row.published.get, published):
            mean, _, std = entry.figure.partition(" ± ") if entry else ("", "", "")
            line += [mean, std, entry and entry.source + " (second-hand)" * entry.second_hand]
        lines.append(line)
    return as_csv(lines)


def runs_as_csv(table: Table) -> str:
    runs = [
        ([row.label, str(run.path), run.seed, status], run.figures if run.summary["finished"] else {})
        for row in table.rows
        for run, status in row.group.statuses()
    ]
    metrics = [metric for metric in METRICS if any(metric in figures for _, figures in runs)]
    lines = ([*names, *map(figures.get, metrics)] for names, figures in runs)
    return as_csv([["method", "folder", "seed", "status", *metrics], *lines])


def as_csv(lines: Iterable[list]) -> str:
    def escape(text: str) -> str:
        return re.sub(r"^(?= *[=+\-@])", "'", printable(text))  # a spreadsheet would take these for formulas

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [escape(c) if isinstance(c, str) else c for c in line] for line in lines
    )
    return text.getvalue()
