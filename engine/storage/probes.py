"""The task-aware accuracies of all 42 probes. They grow with the square of the tasks, so they go into Parquet."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..runtime.files import replacing

TASK_PROBES = "task_probes"  # in a task's result: (tested tasks, probes)


def without_task_probes(results: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{key: value for key, value in result.items() if key != TASK_PROBES} for result in results]


def write_task_probes(path: Path, results: Sequence[dict[str, Any]]) -> None:
    """A row for each model and tested task, and a column for each probe."""
    held = {task: result[TASK_PROBES].numpy() for task, result in enumerate(results) if TASK_PROBES in result}
    if not held:
        return
    names, values = results[-1]["probes"]["by_data_set"][0], np.stack([*held.values()])
    task, tested = np.meshgrid([*held], range(values.shape[1]), indexing="ij")
    columns = dict(zip(names, values.reshape(-1, len(names)).T, strict=True))
    with replacing(path) as file:
        pq.write_table(pa.table({"task": task.ravel(), "tested_task": tested.ravel(), **columns}), file)
