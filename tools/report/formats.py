"""The table as plain text, Markdown, LaTeX and CSV. In each, a name is escaped so that it stays text."""

import csv
import io
import re
from collections.abc import Callable, Iterable

from .layout import Block, Cell, blocks_of
from .splits import scored_on
from .table import METRICS, TEXT_HEADINGS, Table, scoring_note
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


def aligned(lines: list[list[str]]) -> list[list[str]]:
    """Each column padded to one width."""
    widths = [max(map(width, column)) for column in zip(*lines, strict=True)]
    return [[cell + " " * (full - width(cell)) for cell, full in zip(line, widths, strict=True)] for line in lines]


def as_text(table: Table) -> str:
    """A row for each experiment, as a terminal is too narrow for settings side by side."""

    def escape(text: str) -> str:
        return printable(text).replace(" ± ", " +- ")  # any terminal and any log can show that

    lines = [[*map(escape, cells)] for cells in (table.headings, *map(table.cells, table.rows))]
    rows = ["   ".join(line).rstrip() for line in aligned(lines)]
    return "\n".join([*rows, "", *map(escape, [scoring_note(table.rows), *table.notes]), ""])


def body(block: Block, escape: Callable[[str], str], figure: Callable[[Cell], str]) -> list[list[str]]:
    return [[*map(escape, line.texts), *map(figure, line.cells)] for line in block.lines]


def as_markdown(table: Table) -> str:
    def escape(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$@]|:(?=//)|(?<=www)\.", r"\\\g<0>", printable(text))

    def figure(cell: Cell) -> str:
        return f"**{escape(cell.text)}**" if cell.is_best else escape(cell.text)

    lines = []
    for block in blocks_of(table):
        # Markdown has no heading that spans columns.
        named = [f"{setting.name}: {column.heading}" for setting in block.settings for column in setting.columns]
        headings, *rows = aligned([[*TEXT_HEADINGS, *map(escape, named)], *body(block, escape, figure)])
        rule = ["-" * (len(cell) - 1) + "-:"[place >= len(TEXT_HEADINGS)] for place, cell in enumerate(headings)]
        lines += [f"| {' | '.join(line)} |" for line in (headings, rule, *rows)]
        lines += ["", " ".join(map(escape, block.notes)), ""]
    return "\n".join([*lines, *(f"- {escape(note)}" for note in table.notes), ""])


def in_latex(text: str) -> str:
    return re.sub("-(?=-)", "-{}", printable(text).translate(str.maketrans(LATEX)))


def latex_figure(cell: Cell) -> str:
    mean, _, spread = in_latex(cell.text).replace("-", "$-$").partition(" ")
    mean = rf"\textbf{{{mean}}}" if cell.is_best else mean
    return rf"{mean} {{\scriptsize {spread}}}" if spread else mean


def latex_tabular(block: Block) -> list[str]:
    spans, rules, last = [""] * len(TEXT_HEADINGS), "", len(TEXT_HEADINGS)
    for setting in block.settings:
        spans.append(rf"\multicolumn{{{len(setting.columns)}}}{{c}}{{{in_latex(setting.name)}}}")
        rules += rf"\cmidrule(lr){{{last + 1}-{last + len(setting.columns)}}}"
        last += len(setting.columns)
    named = [in_latex(column.heading) for setting in block.settings for column in setting.columns]
    lines = aligned([[*TEXT_HEADINGS, *named], *body(block, in_latex, latex_figure)])
    top, headings, *rows = (" & ".join(line) + r" \\" for line in (spans, *lines))
    return [
        r"\noindent\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",  # shrinks to fit
        r"\setlength{\tabcolsep}{4pt}%",
        rf"\begin{{tabular}}{{{'l' * len(TEXT_HEADINGS)}{'c' * len(named)}}}",
        *(r"\toprule", top, rules, headings, r"\midrule", *rows, r"\bottomrule"),
        r"\end{tabular}}\par\smallskip",
    ]


def as_latex(table: Table) -> str:
    def small(notes: list[str]) -> list[str]:
        return [rf"{{\footnotesize\frenchspacing\noindent {in_latex(note)}\par}}" for note in notes]

    lines = [r"% Needs \usepackage{booktabs,graphicx}."]
    for block in blocks_of(table):
        lines += [*latex_tabular(block), *small(block.notes), r"\medskip"]
    return "\n".join([*lines, *small(table.notes), ""])


def groups_as_csv(table: Table) -> str:
    metrics = [m for m in METRICS if any(m in row.group.figures for row in table.rows)]
    published = [m for m in METRICS if any(m in row.published for row in table.rows)]
    compared = [m for m in METRICS if any(m in row.differences for row in table.rows)]
    headings = ["method", "score", "runs", "unfinished", "seeds"]
    headings += [f"{metric}_{part}" for metric in metrics for part in ("mean", "std")]
    headings += [f"paper_{metric}_{part}" for metric in published for part in ("mean", "std", "source")]
    headings += [f"{metric}_diff_{part}" for metric in compared for part in ("mean", "low", "high", "seeds")]
    lines: list[list] = [[*headings, "scored_on"]]
    for row in table.rows:
        group = row.group
        seeds = " ".join(str(run.seed) for run in group.averaged)
        line = [row.label, row.score, len(group.averaged), len(group.unfinished), seeds]
        line += [part for metric in metrics for part in group.figures.get(metric, (None, None))]
        for entry in map(row.published.get, published):
            mean, _, std = entry.figure.partition(" ± ") if entry else ("", "", "")
            line += [mean, std, entry and entry.source + " (second-hand)" * entry.second_hand]
        for gain in map(row.differences.get, compared):
            line += [gain.mean, *(gain.interval or (None, None)), gain.seeds] if gain else [None] * 4
        lines.append([*line, scored_on(group.first)])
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
