"""Which rows are plotted together, and their charts."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import ceil

from .charts import COLOURS, Kind, as_pdf
from .curves import Curve, mean_curves
from .labels import data_names, partition, setting_names
from .runs import as_typed
from .table import Row, Table, natural_order

KINDS = {
    "accuracy": Kind("Accuracy", "after each task, %", "Accuracy (%)"),
    "forgetting": Kind("Forgetting", "the first task's fall in accuracy, points", "Forgetting of task 1 (points)"),
    "epochs.loss": Kind("Loss", "the weighted total", "Loss", by_epoch=True),
    "epochs.images_per_s": Kind("Throughput", "training images per second", by_epoch=True, spans=(0,)),
    "epochs.online_knn": Kind("Online k-NN", "during training, %", "k-NN accuracy (%)", by_epoch=True),
    "epochs.online_accuracy": Kind("Online accuracy", "during training, %", "Accuracy (%)", by_epoch=True),
    "epochs.spread": Kind("Spread", "of the unit features; 0 is a collapse", by_epoch=True, spans=(0,)),
    "epochs.effective_rank": Kind("Effective rank", "of the unit features; 1 is a collapse", by_epoch=True, spans=(0,)),
    "spectrum": Kind("Spectrum", "the last model's features, % of variance", "Variance (%)", "Eigenvalue", log=True),
}
LONGEST_STEM = 60

Chart = tuple[Kind, dict[int, Curve]]  # by each row's place in `COLOURS`


@dataclass(frozen=True)
class Panel:
    """As many rows as have a colour each."""

    title: str
    setting: str
    scenario: str
    rows: dict[int, Row]  # by their places in `COLOURS`
    charts: list[Chart]


def panels_of(table: Table, problems: list[str]) -> Iterator[Panel]:
    groups = [row.group for row in table.rows]
    data, settings = data_names(groups), setting_names(groups)
    variants = sorted({row.variant for row in table.rows}, key=natural_order)
    for rows in partition((row for row in table.rows if row.group.averaged), lambda row: row.contest):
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
            # Where there are colours enough, a method keeps its own in every setting.
            placed = {variants.index(row.variant): row for row in share}
            placed = placed if len(variants) <= len(COLOURS) else dict(enumerate(share))
            charts = [*charts_of(placed, (min(reached), max(reached)), problems)]
            yield Panel(numbered, settings[rows[0].group], scenario, placed, charts)


def charts_of(rows: dict[int, Row], accuracies: tuple[float, float], problems: list[str]) -> Iterator[Chart]:
    """`accuracies` are the least and the greatest in the setting, whose panels share an axis."""
    curves = {place: mean_curves(row.group, problems) for place, row in rows.items()}
    terms = dict.fromkeys(name for each in curves.values() for name in each if name not in KINDS)
    kinds = KINDS | {t: Kind(t.removeprefix("epochs."), "unweighted", by_epoch=True, is_term=True) for t in terms}
    kinds["accuracy"] = replace(kinds["accuracy"], spans=accuracies)
    for name, kind in kinds.items():
        if lines := {place: each[name] for place, each in curves.items() if name in each}:
            yield kind, lines


def pdf_plots(panels: list[Panel]) -> dict[str, bytes]:
    """By file name, such as `accuracy-b50-inc10.pdf`."""
    files = {}
    for panel in panels:
        for kind, curves in panel.charts:
            if kind.y_label:
                stem = "-".join(re.findall("[a-z0-9]+", f"{kind.title} {panel.setting}".lower()))
                stem = stem if len(stem) <= LONGEST_STEM else f"{stem[:20]}-{stem[20 - LONGEST_STEM :]}"
                names = (f"{stem}{f'-{number}' * (number > 1)}.pdf" for number in range(1, len(panels) + 1))
                name = next(name for name in names if name not in files)
                files[name] = as_pdf(kind, curves, {place: row.variant for place, row in panel.rows.items()})
    return files
