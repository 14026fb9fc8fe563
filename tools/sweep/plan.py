"""What is left to do of a sweep. Every run is checked here, before any trains."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from ...data import Dataset
from ...data.scenario import open_datasets
from ...errors import UserError
from ...loading.in_vain import refuse
from ...recipe import Recipe
from ...runtime.candidates import INTERLEAVED
from ...storage.placement import refuse_out_inside_data
from ...storage.provenance import Data
from ...storage.run_folder import RunFolder
from ...storage.trackers import require_trackers
from ...workflows.experiment import Experiment
from ...workflows.first_task import FirstTask, identity
from ...workflows.planning import plan_run
from ...workflows.train import data_of
from .forks import in_a_fork
from .grid import Run, in_vain

SMALL_IMAGE_SIZE = 64

State = Literal["new", "unfinished", "finished"]


@dataclass(frozen=True)
class Status:
    state: State
    first_task: str  # its identity
    data: Data


@dataclass(frozen=True)
class Job:
    """One process's work: a run, or a first task that runs share. Plain values, so that it can travel to a node."""

    name: str
    recipe: dict[str, Any]
    code: str | None  # as in `Run`
    log: Path
    first_task: Path | None
    is_run: bool = True
    data: Data | None = None  # as it was when the sweep began

    @property
    def is_small(self) -> bool:
        return self.recipe["data"]["image_size"] <= SMALL_IMAGE_SIZE

    @property
    def process_settings(self) -> list[Any]:
        """What PyTorch and Onward set for a whole process."""
        return [self.recipe["train"][key] for key in ("precision", "compile", "cuda_graph", "candidates")]

    def may_take_turns(self, is_proven: bool) -> bool:
        """Trackers have one run for a process, and other people's networks may draw from its one CUDA generator."""
        recipe, asked = self.recipe, self.recipe["train"]["candidates"]
        is_wanted = is_proven if asked == "auto" else INTERLEAVED in asked
        is_own = ":" not in recipe["method"]["name"] + recipe["model"]["backbone"]
        return is_wanted and self.is_small and is_own and not recipe["trackers"]

    def waits_for(self, other: "Job") -> bool:
        return self.is_run and not other.is_run and other.first_task == self.first_task


def check(runs: list[Run]) -> list[Status]:
    return in_a_fork(partial(statuses, runs))


def statuses(runs: list[Run]) -> list[Status]:
    opened: dict[str, list[Dataset]] = {}
    built, found, judged = set(), [], []

    def open_once(recipe: Recipe) -> list[Dataset]:
        if (source := recipe.data.model_dump_json()) not in opened:
            opened[source] = open_datasets(recipe)
        return opened[source]

    for run in runs:
        recipe = run.recipe
        try:
            tasks, _ = plan_run(recipe, open_once)
            refuse_out_inside_data(recipe, data_of(tasks))
            earlier = RunFolder(str(recipe.out)).earlier_run(recipe, data_of(tasks))
            finished = earlier and earlier["finished"]
            if not finished and run.variant not in built:  # no seed changes whether a method can be built
                require_trackers(recipe)
                Experiment(recipe, tasks)
                built.add(run.variant)
        except UserError as error:
            raise UserError(f"{run.name}: {error}") from None
        state: State = "finished" if finished else "unfinished" if earlier else "new"
        found.append(Status(state, identity(recipe, tasks), data_of(tasks)))
        judged.append(replace(run, verdict=replace(run.verdict, in_vain={}).on(len(tasks.tested))))
    refuse(in_vain(judged))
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
        shares = sharing and not run.recipe.continue_from and (new[status.first_task] > 1 or path.exists())
        if shares and not FirstTask(path).trained:
            log = folder / "logs" / f"first-task-{status.first_task}.log"
            first_task = Job(f"first task {status.first_task}", recipe, run.code, log, path, is_run=False)
            first_tasks.setdefault(path, first_task)
        log = folder / "logs" / f"{run.name.replace('/', ',')}.log"
        jobs.append(Job(run.name, recipe, run.code, log, path if shares else None, data=status.data))
    return [*first_tasks.values(), *jobs]
