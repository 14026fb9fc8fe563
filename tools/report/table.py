"""What the table says, in whichever format."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from .groups import Group, group_runs
from .labels import data_names, label_groups, method_name, partition
from .papers import Published, is_download, published_for
from .runs import read_runs

METRICS = {
    "aia": "AIA",
    "last": "Last",
    "aa_old": "AA_old",
    "aa_new": "AA_new",
    "forgetting": "Forgetting",
    "nme_aia": "NME AIA",
    "nme_last": "NME last",
    "best_knn_last": "Best k-NN",
    "nmc_old_means": "NMC",
    "holding_95_percent": "Eigenvalues for 95%",
    "forward_transfer": "Forward transfer",
    "task_exclusion_difference": "Task exclusion",
}
SCORES = {"nme": "NME", "knn": "k-NN"}
TEXT_COLUMNS = 3  # the others hold figures


@dataclass(frozen=True, eq=False)
class Row:
    label: str
    group: Group
    published: dict[str, Published]

    @property
    def score(self) -> str:
        name = self.group.averaged[0].summary.get("accuracy_of", "") if self.group.averaged else ""
        return SCORES.get(name, name)

    @property
    def count(self) -> str:
        others = {"unfinished": self.group.unfinished, "repeated": self.group.repeated}
        marks = ", ".join(f"+{len(runs)} {name}" for name, runs in others.items() if runs)
        return f"{len(self.group.averaged)} ({marks})" if marks else str(len(self.group.averaged))


@dataclass(frozen=True)
class Table:
    rows: list[Row]
    problems: list[str]

    @cached_property
    def columns(self) -> list[tuple[str, bool]]:
        """Each metric that is shown, and whether the column holds the paper's figure for it."""
        published = {metric for row in self.rows for metric in row.published}
        ours = {"aia", "last", *published}
        if any("best_knn_last" in row.group.figures for row in self.rows):
            ours.add("best_knn_last")
        return [(m, is_paper) for m in METRICS for is_paper in (False, True) if m in (published if is_paper else ours)]

    @property
    def headings(self) -> list[str]:
        return ["Method", "Score", "Runs", *("Paper " * is_paper + METRICS[m] for m, is_paper in self.columns)]

    def cells(self, row: Row) -> list[str]:
        papers = {m: entry.figure + "*" * entry.second_hand for m, entry in row.published.items()}
        figures = [str((papers if is_paper else row.group.figures).get(m, "")) for m, is_paper in self.columns]
        return [row.label, row.score, row.count, *figures]

    @property
    def notes(self) -> list[str]:
        notes = ["Accuracy in percent: mean ± sample standard deviation over seeds."]
        if ("best_knn_last", False) in self.columns:
            notes.append("Best k-NN is the best of 42 probes after the last task, chosen on the test data.")
        entries = [entry for row in self.rows for entry in row.published.values()]
        for metric, source, second_hand in dict.fromkeys((e.metric, e.source, e.second_hand) for e in entries):
            notes.append(f"Paper {METRICS[metric]}{' marked * is second-hand' * second_hand}: {source}.")
        if any(row.published and not is_download(row.group.first) for row in self.rows):
            notes.append("The paper's data was recognised by its class names and sizes; the pixels may differ.")
        for row in self.rows:
            for run in row.group.unfinished:
                notes.append(f"Not averaged: {run.path} is unfinished, with {len(run.summary['tasks'])} task(s) done.")
            notes += [f"Not averaged: {run.path} repeats seed {run.seed}." for run in row.group.repeated]
        return notes + self.problems


def tabulate(arguments: Sequence[str]) -> Table:
    """Rows that face the same tasks stand together, in the order of their labels."""
    problems: list[str] = []
    groups = group_runs(read_runs(arguments, problems))
    labels, data = label_groups(groups), data_names(groups)
    groups.sort(key=lambda group: (data[group], method_name(group), natural_order(labels[group])))
    ordered = [group for same in partition(groups, lambda group: group.scenario) for group in same]
    return Table([Row(labels[group], group, published_for(group.first)) for group in ordered], problems)


def natural_order(label: str) -> list[str | float]:
    """Sorts epochs=20 before epochs=100."""
    parts = re.split(r"([0-9]+(?:\.[0-9]+)?(?:e-?[0-9]+)?)", label)
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]
