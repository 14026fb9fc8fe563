"""What is plotted of a group: each run's curves and matrices, and their mean over the seeds."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ...errors import UserError
from .groups import Group
from .runs import Run, reading

POINTS = 140  # of a curve over epochs; more would not show
NOT_PLOTTED = {"task", "phase", "epoch", "lr"}

Points = tuple[np.ndarray, np.ndarray]  # x, y


@dataclass(frozen=True)
class Curve:
    x: np.ndarray
    mean: np.ndarray
    std: np.ndarray  # 0 for one run


def mean_curves(group: Group, problems: list[str]) -> dict[str, Curve]:
    """By name. Those from `metrics.parquet` are named `epochs.<column>`."""
    found = defaultdict(list)
    for run in group.averaged:
        curves = dict(task_curves(run))
        try:
            with reading(run.path / "metrics.parquet"):
                curves |= epoch_curves(run)
        except UserError as error:
            problems.append(f"Left out of the plots: {error}.")
        for name, points in curves.items():
            found[name].append(points)
    return {name: mean_curve(each) for name, each in found.items()}


def mean_curve(each: list[Points]) -> Curve:
    x, position = np.unique(np.concatenate([x for x, _ in each]), return_inverse=True)
    y, runs = np.concatenate([y for _, y in each]), np.bincount(position)
    mean = np.bincount(position, y) / runs
    return Curve(x, mean, np.sqrt(np.bincount(position, (y - mean[position]) ** 2) / np.maximum(runs - 1, 1)))


def task_curves(run: Run) -> Iterator[tuple[str, Points]]:
    def counted(values: list[float]) -> Points:
        return np.arange(len(values)) + 1.0, np.array(values)

    yield "accuracy", counted(run.summary["accuracy"])
    skipped = run.keys["scenario.skip"]
    first_task = [row[skipped] for row in run.summary["accuracy_matrix"] if skipped < len(row)]
    if len(first_task) > 1:
        yield "forgetting", counted([first_task[0] - accuracy for accuracy in first_task])
    spectrum = run.analyses["tasks"][-1].get("spectrum")
    if spectrum and (total := sum(spectrum["eigenvalues"])) > 0:
        # The floor keeps a dead feature from stretching the logarithmic axis.
        yield "spectrum", counted([max(100 * value / total, 1e-6) for value in spectrum["eigenvalues"]])


def epoch_curves(run: Run) -> dict[str, Points]:
    """Of each task's first phase, as the later ones train other losses. Task i spans x from i - 1/2 to i + 1/2."""
    with (run.path / "metrics.parquet").open("rb") as file:
        table = pq.ParquetFile(file).read(use_threads=False)
    if not table.num_columns:  # a method that trains nothing
        return {}
    if not (table.num_rows and set(table.column_names) >= NOT_PLOTTED):
        raise ValueError("it holds no epochs")
    phases = np.array(table["phase"].to_pylist())
    rows = np.flatnonzero(phases == phases[0])
    task, epoch = (table[name].to_numpy()[rows] for name in ("task", "epoch"))
    epochs = np.bincount(task)[task]
    bins = np.minimum(epochs, max(1, POINTS // len(run.summary["tasks"])))
    x = task + 0.5 + (epoch * bins // epochs + 0.5) / bins
    curves = {}
    for field in table.schema:
        if field.name not in NOT_PLOTTED and pa.types.is_floating(field.type):
            y = table[field.name].to_numpy()[rows]
            if (present := np.isfinite(y)).any():
                binned = mean_curve([(x[present], y[present])])
                curves[f"epochs.{field.name}"] = binned.x, binned.mean
    return curves


def mean_matrix(matrices: list[list[list[float]]]) -> list[list[float]]:
    """Rows may be ragged."""
    means = []
    for rows in zip_longest(*matrices, fillvalue=()):
        cells = [[value for value in cell if value is not None] for cell in zip_longest(*rows)]
        means.append([sum(cell) / len(cell) for cell in cells])
    return means


def accuracy_matrix(group: Group) -> list[list[float]]:
    return mean_matrix([run.summary["accuracy_matrix"] for run in group.averaged])


def cka_matrices(group: Group) -> list[list[list[float]]]:
    """In percent, with the diagonal, for each run that has been analysed."""
    analysed = [run.analyses["tasks"] for run in group.averaged if run.analyses["tasks"][-1].get("cka")]
    return [[[100 * cka for cka in (*task.get("cka", ()), 1)] for task in tasks] for tasks in analysed]
