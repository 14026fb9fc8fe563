"""What is left to do of a sweep. Every run is checked here, before any trains."""

from collections import Counter
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal

from ...data import open_dataset
from ...data.scenario import plan_tasks
from ...errors import UserError
from ...storage.run_folder import RunFolder
from ...storage.trackers import require_trackers
from ...workflows.experiment import Experiment
from ...workflows.first_task import FirstTask, identity
from .forks import in_a_fork
from .grid import Run

SMALL_IMAGE_SIZE = 64


@dataclass(frozen=True)
class Status:
    state: Literal["new", "unfinished", "finished"]
    first_task: str  # its identity


@dataclass(frozen=True)
class Job:
    """One process's work: a run, or a first task that runs share. Plain values, so that it can travel to a node."""

    name: str
    recipe: dict[str, Any]
    code: str | None  # as in `Run`
    log: Path
    first_task: Path | None
    is_run: bool = True

    @property
    def is_small(self) -> bool:
        return self.recipe["data"]["image_size"] <= SMALL_IMAGE_SIZE

    def waits_for(self, other: "Job") -> bool:
        return self.is_run and not other.is_run and other.first_task == self.first_task


def check(runs: list[Run]) -> list[Status]:
    return in_a_fork(partial(statuses, runs))


def statuses(runs: list[Run]) -> list[Status]:
    opened, built, found = cache(open_dataset), set(), []
    for run in runs:
        recipe, data = run.recipe, run.recipe.data
        try:
            tasks = plan_tasks(recipe, [opened(root, data.classes) for root in data.roots])
            earlier = RunFolder(str(recipe.out)).earlier_run(recipe, tasks.provenance["fingerprint"])
            finished = earlier and earlier["finished"]
            if not finished and run.variant not in built:  # no seed changes whether a method can be built
                require_trackers(recipe)
                Experiment(recipe, tasks)
                built.add(run.variant)
        except UserError as error:
            raise UserError(f"{run.name}: {error}") from None
        found.append(Status("finished" if finished else "unfinished" if earlier else "new", identity(recipe, tasks)))
    return found


def first_task_folder(folder: Path, status: Status) -> Path:
    return folder / ".first-tasks" / status.first_task


def plan_jobs(folder: Path, runs: list[Run], found: list[Status], sharing: bool) -> list[Job]:
    """First tasks lead, as runs wait for them."""
    new = Counter(status.first_task for status in found if status.state == "new")
    first_tasks: dict[Path, Job] = {}
    jobs = []
    for run, status in zip(runs, found, strict=True):
        if status.state == "finished":
            continue
        recipe, path = run.recipe.model_dump(mode="json"), first_task_folder(folder, status)
        shares = sharing and (new[status.first_task] > 1 or path.exists())
        if shares and not FirstTask(path).trained:
            log = folder / "logs" / f"first-task-{status.first_task}.log"
            first_task = Job(f"first task {status.first_task}", recipe, run.code, log, path, is_run=False)
            first_tasks.setdefault(path, first_task)
        log = folder / "logs" / f"{run.name.replace('/', ',')}.log"
        jobs.append(Job(run.name, recipe, run.code, log, path if shares else None))
    return [*first_tasks.values(), *jobs]
