"""The HTML page: the table, then plots of the groups that face the same tasks."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import ceil

from jinja2 import Environment, PackageLoader, StrictUndefined

from .charts import COLOURS, Kind, draw
from .curves import accuracy_matrix, cka_matrices, mean_curves, mean_matrix
from .labels import data_names, partition, varying_keys
from .runs import as_typed
from .table import TEXT_COLUMNS, Row, Table
from .text import printable

KINDS = {
    "accuracy": Kind("Accuracy", "after each task, %"),
    "forgetting": Kind("Forgetting", "the first task's fall in accuracy, points"),
    "epochs.loss": Kind("Loss", "the weighted total", by_epoch=True),
    "epochs.images_per_s": Kind("Throughput", "training images per second", by_epoch=True, spans=(0,)),
    "epochs.online_knn": Kind("Online k-NN", "during training, %", by_epoch=True),
    "spectrum": Kind("Spectrum", "the last model's features, % of variance", "Eigenvalue", log=True),
}


@dataclass(frozen=True)
class Panel:
    """As many rows as have a colour each."""

    title: str
    scenario: str
    rows: list[Row]
    accuracies: tuple[float, float]  # the least and the greatest in the scenario, whose panels share an axis

    def charts(self, problems: list[str]) -> list[tuple[Kind, str]]:
        curves = [mean_curves(row.group, problems) for row in self.rows]
        terms = dict.fromkeys(name for each in curves for name in each if name not in KINDS)
        kinds = KINDS | {t: Kind(t.removeprefix("epochs."), "unweighted", by_epoch=True, is_term=True) for t in terms}
        kinds["accuracy"] = replace(kinds["accuracy"], spans=self.accuracies)
        charts = []
        for name, kind in kinds.items():
            if lines := {place: each[name] for place, each in enumerate(curves) if name in each}:
                charts.append((kind, draw(kind, lines)))
        return charts


def panels_of(table: Table) -> Iterator[Panel]:
    data = data_names([row.group for row in table.rows])
    finished = [row for row in table.rows if row.group.averaged]
    # k-NN is scored on all classes and a classifier on those seen so far, so they share no axis.
    for rows in partition(finished, lambda row: (row.group.scenario, row.score == "k-NN")):
        run, parts = rows[0].group.averaged[0], ceil(len(rows) / len(COLOURS))
        classes, tasks = len(run.summary["class_names"]), len(run.summary["tasks"])
        title = f"{data[rows[0].group]}, {classes} classes in {tasks} task{'s' * (tasks > 1)}"
        scenario = " ".join(
            f"{key}={as_typed(value)}" for key, value in run.keys.items() if key.startswith("scenario.")
        )
        reached = [accuracy for row in rows for run in row.group.averaged for accuracy in run.summary["accuracy"]]
        for part in range(parts):
            share = rows[part * len(rows) // parts : (part + 1) * len(rows) // parts]
            numbered = f"{title} ({part + 1} of {parts})" if parts > 1 else title
            yield Panel(numbered, scenario, share, (min(reached), max(reached)))


def as_html(table: Table) -> str:
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    helpers = accuracy_matrix, as_typed, cka_matrices, mean_matrix, varying_keys
    environment.globals |= {helper.__name__: helper for helper in helpers}
    problems: list[str] = []
    panels = [(panel, panel.charts(problems)) for panel in panels_of(table)]
    for problem in problems:
        print(printable(problem), file=sys.stderr)
    return environment.get_template("page.html.jinja").render(
        table=table,
        text_columns=TEXT_COLUMNS,
        panels=panels,
        places={
            row: (number, COLOURS[place])
            for number, (panel, _) in enumerate(panels)
            for place, row in enumerate(panel.rows)
        },
        problems=problems,
    )
