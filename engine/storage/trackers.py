"""A run's epochs and results in TensorBoard, Weights & Biases or MLflow, through Accelerate's trackers."""

import json
import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from accelerate.tracking import GeneralTracker, MLflowTracker, TensorBoardTracker, WandBTracker
from filelock import FileLock

from .. import ranks
from ..errors import UserError
from ..loading.differences import FREE_KEYS, flatten
from ..recipe import Recipe
from ..runtime.files import replacing
from ..runtime.progress import log
from .checkpoint import RunState

PROJECT = "onward"
Point = dict[str, float]


def require_trackers(recipe: Recipe) -> None:
    for name in recipe.trackers:
        if find_spec(name) is None:
            raise UserError(f"trackers: {name} is not installed. Install it, or Onward's [trackers] extra.")


def epoch_point(row: dict[str, Any]) -> Point:
    figures = {f"{row['phase']}/{key}": value for key, value in row.items() if key not in ("task", "phase", "epoch")}
    return figures | {f"{row['phase']}/task": row["task"] + 1}


def task_point(result: dict[str, Any]) -> Point:
    return {f"accuracy/{name}": score["accuracy"] for name, score in result["scores"].items()}


class Tracker:
    """A file in the run folder names the tracker's run and counts the points that it has, so a resume doubles none."""

    def __init__(self, name: str, run: Path) -> None:
        self.name, self.run, self.path = name, run, run / "trackers" / f"{name}.json"
        self.record: dict[str, Any] = {"id": None, "epoch": 0, "task": 0}
        if self.path.exists():
            self.record = json.loads(self.path.read_bytes())
        self.backend: GeneralTracker

    def start(self, recipe: Recipe) -> None:
        earlier = self.record["id"]
        self.record["id"] = self.open(earlier)
        self.remember()
        if earlier is None:
            keys = {key: value for key, value in flatten(recipe.model_dump(mode="json")) if key not in FREE_KEYS}
            self.describe(keys)

    def open(self, earlier_id: str | None) -> str:
        """Start `backend`, and return the id of its run."""
        raise NotImplementedError

    def describe(self, keys: dict[str, Any]) -> None:
        self.backend.store_init_configuration(keys)

    def send(self, point: Point, axis: str, position: int) -> None:
        self.backend.log(point, step=position)

    def catch_up(self, state: RunState) -> None:
        for axis, rows, point_of in ("epoch", state.metrics, epoch_point), ("task", state.results, task_point):
            for row in rows[self.record[axis] :]:
                self.send(point_of(row), axis, self.record[axis] + 1)
                self.record[axis] += 1
                self.remember()

    def remember(self) -> None:
        with replacing(self.path) as file:
            file.write(json.dumps(self.record).encode())


class TensorBoard(Tracker):
    def open(self, earlier_id: str | None) -> str:
        self.backend = TensorBoardTracker(self.name, self.path.parent)
        self.backend.start()
        return self.name

    def describe(self, keys: dict[str, Any]) -> None:
        # As text: its table of hyperparameters takes no lists, and shows up as a further, empty run.
        self.backend.log({"recipe": "\n".join(f"    {key}: {json.dumps(value)}" for key, value in keys.items())}, 0)


class WandB(Tracker):
    def open(self, earlier_id: str | None) -> str:
        import wandb

        project, run_id = wandb.setup().settings.project or PROJECT, earlier_id or uuid.uuid4().hex
        self.backend = WandBTracker(project, id=run_id, resume="allow", name=str(self.run), dir=self.path.parent)
        self.backend.start()
        self.backend.tracker.define_metric("*", step_metric="epoch")
        self.backend.tracker.define_metric("accuracy/*", step_metric="task")
        return run_id

    def send(self, point: Point, axis: str, position: int) -> None:
        self.backend.log(point | {axis: position})  # its own step may only rise, so it cannot count both


class MLflow(Tracker):
    def open(self, earlier_id: str | None) -> str:
        self.backend = MLflowTracker(PROJECT, run_id=earlier_id, run_name=str(self.run))
        # A sweep's runs start together, and would each create the store's tables and the experiment.
        with FileLock(Path(tempfile.gettempdir(), f"onward-mlflow-{os.getuid()}.lock")):
            self.backend.start()
        return self.backend.tracker.info.run_id


TRACKERS = {"tensorboard": TensorBoard, "wandb": WandB, "mlflow": MLflow}


class Trackers(ExitStack):
    """Those that a recipe names, on rank 0, for the length of a `with` block."""

    def __init__(self) -> None:
        super().__init__()
        self.started: list[Tracker] = []

    def start(self, recipe: Recipe, run: Path) -> None:
        if recipe.trackers:
            ranks.on_first(lambda: self.start_each(recipe, run))

    def start_each(self, recipe: Recipe, run: Path) -> None:
        for name in dict.fromkeys(recipe.trackers):
            try:
                tracker = TRACKERS[name](name, run)
                tracker.start(recipe)
            except Exception as error:  # each library has its own for a missing login, server or store
                raise UserError(f"{name} did not start: {error}\nSet it up, or take it out of `trackers`.") from None
            self.started.append(tracker)
            self.callback(self.finish, tracker)

    def catch_up(self, state: RunState) -> None:
        for tracker in self.started:
            with tolerating_faults(tracker):
                tracker.catch_up(state)

    def finish(self, tracker: Tracker) -> None:
        with tolerating_faults(tracker):
            tracker.backend.finish()


@contextmanager
def tolerating_faults(tracker: Tracker) -> Iterator[None]:
    """A tracker's outage must not end a run. What it has missed is sent with the next point."""
    try:
        yield
    except Exception as error:
        log.warning("%s failed, and training goes on: %s", tracker.name, error)
