"""A run's epochs and results in TensorBoard, Weights & Biases or MLflow, through Accelerate's trackers."""

import json
import os
import tempfile
import threading
import uuid
from concurrent.futures import Future
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from queue import SimpleQueue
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
START_S, FINISH_S = 120, 30  # the longest that a run waits for a tracker
FIRST_PAUSE_S, LONGEST_PAUSE_S = 5, 300  # between attempts to send a point
# By default, MLflow spends four minutes on a request that fails.
MLFLOW_LIMITS = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2", "MLFLOW_HTTP_REQUEST_TIMEOUT": "20"}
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

    def add(self, point: Point, axis: str) -> None:
        self.send(point, axis, self.record[axis] + 1)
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
        for variable, limit in MLFLOW_LIMITS.items():
            os.environ.setdefault(variable, limit)
        self.backend = MLflowTracker(PROJECT, run_id=earlier_id, run_name=str(self.run))
        # A sweep's runs start together, and would each create the store's tables and the experiment.
        with FileLock(Path(tempfile.gettempdir(), f"onward-mlflow-{os.getuid()}.lock")):
            self.backend.start()
        return self.backend.tracker.info.run_id


TRACKERS = {"tensorboard": TensorBoard, "wandb": WandB, "mlflow": MLflow}


class Courier(threading.Thread):
    """Makes every call to one tracker, so that a slow or absent server holds up no step, and so no other rank."""

    def __init__(self, tracker: Tracker, recipe: Recipe) -> None:
        super().__init__(name=f"onward-{tracker.name}", daemon=True)
        self.tracker, self.recipe = tracker, recipe
        self.queued = {axis: tracker.record[axis] for axis in ("epoch", "task")}
        self.outbox: SimpleQueue[tuple[Point, str] | None] = SimpleQueue()
        self.opened: Future[None] = Future()
        self.closing = threading.Event()

    def catch_up(self, state: RunState) -> None:
        for axis, rows, point_of in ("epoch", state.metrics, epoch_point), ("task", state.results, task_point):
            for row in rows[self.queued[axis] :]:
                self.outbox.put((point_of(row), axis))
                self.queued[axis] += 1

    def close(self) -> None:
        self.outbox.put(None)
        self.closing.set()
        self.join(FINISH_S)
        if missed := sum(count - self.tracker.record[axis] for axis, count in self.queued.items()):
            log.warning("%s has missed %d point(s). The run folder has them all.", self.tracker.name, missed)

    def run(self) -> None:
        # Each library has its own exceptions for a missing login, server or store.
        try:
            self.tracker.start(self.recipe)
        except Exception as error:
            self.opened.set_exception(error)
            return
        self.opened.set_result(None)
        while (parcel := self.outbox.get()) and self.deliver(*parcel):
            pass
        try:
            self.tracker.backend.finish()
        except Exception as error:
            log.warning("%s could not close its run: %s", self.tracker.name, error)

    def deliver(self, point: Point, axis: str) -> bool:
        """Try again and again, at growing intervals, and one last time when the run has ended."""
        pause_s = FIRST_PAUSE_S
        while True:
            is_last_attempt = self.closing.is_set()
            try:
                self.tracker.add(point, axis)
                return True
            except Exception as error:
                if is_last_attempt:
                    return False
                log.warning("%s failed, and is tried again in %d s: %s", self.tracker.name, pause_s, error)
            self.closing.wait(pause_s)
            pause_s = min(2 * pause_s, LONGEST_PAUSE_S)


class Trackers(ExitStack):
    """Those that a recipe names, on rank 0, for the length of a `with` block."""

    def __init__(self) -> None:
        super().__init__()
        self.couriers: list[Courier] = []

    def start(self, recipe: Recipe, run: Path) -> None:
        if recipe.trackers:
            ranks.on_first(lambda: self.start_each(recipe, run))

    def start_each(self, recipe: Recipe, run: Path) -> None:
        for name in dict.fromkeys(recipe.trackers):
            try:
                courier = Courier(TRACKERS[name](name, run), recipe)
                courier.start()
                courier.opened.result(START_S)
            except Exception as error:
                cause = str(error) or f"it gave no answer in {START_S} s"
                raise UserError(f"{name} did not start: {cause}\nSet it up, or take it out of `trackers`.") from None
            self.couriers.append(courier)
            self.callback(courier.close)

    def catch_up(self, state: RunState) -> None:
        for courier in self.couriers:
            courier.catch_up(state)
