"""What the table says, in whichever format."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

from ...errors import UserError, suggestion
from .groups import Group, group_runs
from .labels import data_names, label_groups, method_name, partition, variant_names
from .paired import CONFIDENCE, Difference, paired_differences
from .papers import Published, is_download, published_for
from .runs import read_runs
from .splits import is_validation, scored_on

METRICS = {
    "aia": "AIA",
    "last": "Last",
    "aa_old": "AA_old",
    "aa_new": "AA_new",
    "forgetting": "Forgetting",
    "average_forgetting": "Avg. forgetting",
    "bwt": "BWT",
    "fwt": "FWT",
    "task_il": "Task-IL",
    "top5": "Top-5",
    "nme_aia": "NME AIA",
    "nme_last": "NME last",
    "best_knn_last": "Best k-NN",
    "nmc_old_means": "NMC",
    "holding_95_percent": "Eigenvalues for 95%",
    "forward_transfer": "Forward transfer",
    "task_exclusion_difference": "Task exclusion",
    "parameters": "Params (M)",
    "memory_mb": "Memory (MB)",
}
SIZES = "parameters", "memory_mb"
AUGMENTATION_MARK = "(aug.)"
LOWER_IS_BETTER = {"forgetting", "average_forgetting"}
UNRANKED = {"holding_95_percent", "task_exclusion_difference", *SIZES}
SCORES = {"nme": "NME", "knn": "k-NN"}
TEXT_HEADINGS = "Method", "Score", "Runs"  # the other columns hold figures


class Column(NamedTuple):
    metric: str
    kind: Literal["ours", "difference", "paper"]

    @property
    def heading(self) -> str:
        return {"ours": "{}", "difference": "{} diff.", "paper": "Paper {}"}[self.kind].format(METRICS[self.metric])


@dataclass(frozen=True, eq=False)
class Row:
    label: str
    variant: str  # the label without the data and the scenario
    group: Group
    published: dict[str, Published]
    differences: dict[str, Difference] = field(default_factory=dict)  # from the baseline
    mark: str = ""  # follows its name

    @property
    def score(self) -> str:
        name = self.group.averaged[0].summary.get("accuracy_of", "") if self.group.averaged else ""
        return SCORES.get(name, name)

    @property
    def contest(self) -> tuple[str, bool]:
        """Equal for rows that can be compared. k-NN is scored on all classes, and a classifier on those seen so far."""
        return self.group.scenario, self.score == "k-NN"

    @property
    def count(self) -> str:
        others = {"unfinished": self.group.unfinished, "repeated": self.group.repeated}
        marks = ", ".join(f"+{len(runs)} {name}" for name, runs in others.items() if runs)
        return f"{len(self.group.averaged)} ({marks})" if marks else str(len(self.group.averaged))

    def figure(self, column: Column) -> str:
        if column.kind == "paper":
            entry = self.published.get(column.metric)
            return entry.figure + "*" * entry.second_hand if entry else ""
        if column.kind == "ours" and column.metric in SIZES and column.metric in self.group.figures:
            return f"{self.group.figures[column.metric].mean:.2f}"
        return str((self.group.figures if column.kind == "ours" else self.differences).get(column.metric, ""))


@dataclass(frozen=True)
class Table:
    """A row for each experiment."""

    rows: list[Row]
    problems: list[str]
    metrics: Sequence[str] = ()  # those that the user chose
    baseline: str | None = None

    @cached_property
    def columns(self) -> list[Column]:
        published = {metric for row in self.rows for metric in row.published}
        usual = {"aia", "last", *published}
        if any("best_knn_last" in row.group.figures for row in self.rows):
            usual.add("best_knn_last")
        usual |= {size for size in SIZES if any(size in row.group.figures for row in self.rows)}
        columns = []
        for metric in dict.fromkeys(self.metrics) or [metric for metric in METRICS if metric in usual]:
            beside = Column(metric, "difference"), Column(metric, "paper")
            columns += [Column(metric, "ours"), *(c for c in beside if any(row.figure(c) for row in self.rows))]
        return columns

    @property
    def headings(self) -> list[str]:
        return [*TEXT_HEADINGS, *(column.heading for column in self.columns)]

    def cells(self, row: Row) -> list[str]:
        score = row.score + " (validation)" * is_validation(row.group.first)
        return [row.label + row.mark, score, row.count, *map(row.figure, self.columns)]

    @property
    def notes(self) -> list[str]:
        notes = ["Accuracy in percent: mean ± sample standard deviation over seeds."]
        if Column("best_knn_last", "ours") in self.columns:
            notes.append("Best k-NN is the best of 42 probes after the last task, chosen on the test data.")
        if Column("memory_mb", "ours") in self.columns:
            notes.append("Memory is the last model, the method's other state, and its exemplars as 8-bit inputs.")
        if any(row.mark for row in self.rows):
            notes.append(f"{AUGMENTATION_MARK} marks augmentation other than that of most rows in the same setting.")
        if self.baseline is not None:
            notes.append(
                f"Diff. is the mean difference from {self.baseline} over the seeds that both have, with its "
                f"{CONFIDENCE:.0%} confidence interval (Student's t)."
            )
            for row in self.rows:
                seeds = max((difference.seeds for difference in row.differences.values()), default=0)
                if row.variant != self.baseline and seeds < len(row.group.averaged):
                    notes.append(f"{row.label} has {seeds} seed(s) in common with a comparable run of the baseline.")
        shown = {column.metric for column in self.columns}
        entries = [entry for row in self.rows for entry in row.published.values() if entry.metric in shown]
        for metric, source, second_hand in dict.fromkeys((e.metric, e.source, e.second_hand) for e in entries):
            notes.append(f"Paper {METRICS[metric]}{' marked * is second-hand' * second_hand}: {source}.")
        if any(shown & row.published.keys() and not is_download(row.group.first) for row in self.rows):
            notes.append("The paper's data was recognised by its class names and sizes; the pixels may differ.")
        for row in self.rows:
            for run in row.group.unfinished:
                notes.append(f"Not averaged: {run.path} is unfinished, with {len(run.summary['tasks'])} task(s) done.")
            notes += [f"Not averaged: {run.path} repeats seed {run.seed}." for run in row.group.repeated]
        return notes + self.problems


def scoring_note(rows: list[Row]) -> str:
    data = data_names([row.group for row in rows])
    splits = partition(rows, lambda row: scored_on(row.group.first))
    if len(splits) == 1:
        return f"Scored on {scored_on(rows[0].group.first)}."
    each = [(scored_on(same[0].group.first), dict.fromkeys(data[row.group] for row in same)) for same in splits]
    return f"Scored on {'; and on '.join(split + ' for ' + ', '.join(names) for split, names in each)}."


def tabulate(arguments: Sequence[str], metrics: Sequence[str] = (), baseline: str | None = None) -> Table:
    """Rows that face the same tasks stand together, in the order of their labels."""
    if unknown := [metric for metric in metrics if metric not in METRICS]:
        raise UserError(f"--metrics: there is no '{unknown[0]}'. Choose among {', '.join(METRICS)}.")
    problems: list[str] = []
    groups = group_runs(read_runs(arguments, problems))
    labels, variants, data = label_groups(groups), variant_names(groups), data_names(groups)
    groups.sort(key=lambda group: (data[group], method_name(group), natural_order(labels[group])))
    ordered = [group for same in partition(groups, lambda group: group.scenario) for group in same]
    rows = [Row(labels[group], variants[group], group, published_for(group.first)) for group in ordered]
    unusual = {row for same in partition(rows, lambda row: row.contest) for row in augmented_otherwise(same)}
    rows = [replace(row, mark=f" {AUGMENTATION_MARK}") if row in unusual else row for row in rows]
    return Table(rows if baseline is None else compared_with(baseline, rows), problems, metrics, baseline)


def augmented_otherwise(rows: list[Row]) -> list[Row]:
    """Of one setting. Where no augmentation has a majority, that is all of them."""
    uses = Counter(row.group.first.augmentation for row in rows)
    return [row for row in rows if 2 * uses[row.group.first.augmentation] <= len(rows)]


def compared_with(baseline: str, rows: list[Row]) -> list[Row]:
    """Each row is compared with the baseline's runs in its own setting."""
    baselines = {row.contest: row.group for row in rows if row.variant == baseline}
    if not baselines:
        names = dict.fromkeys(row.variant for row in rows)
        raise UserError(
            f"--baseline: there is no method '{baseline}' among {', '.join(map(repr, names))}. "
            f"{suggestion(baseline, names)}"
        )
    return [
        replace(row, differences=paired_differences(row.group, baselines[row.contest]))
        if row.variant != baseline and row.contest in baselines
        else row
        for row in rows
    ]


def natural_order(label: str) -> list[str | float]:
    """Sorts epochs=20 before epochs=100."""
    parts = re.split(r"([0-9]+(?:\.[0-9]+)?(?:e-?[0-9]+)?)", label)
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]
