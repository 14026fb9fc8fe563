"""`onward.train`: from a recipe to a finished run folder."""

import platform
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from typing import cast

import pyarrow as pa

from .. import ranks
from ..data.scenario import TaskSequence
from ..errors import UserError
from ..evaluation.evaluator import Result, curves, describe
from ..loading.differences import differing_keys
from ..loading.in_vain import Verdict, refuse
from ..loading.recipes import Overrides, RecipeSource, load_and_judge, load_recipe, present_code
from ..recipe import Recipe
from ..runtime.busy_cores import sharing_busy_cores, threads_for_crowded_cores, using_threads
from ..runtime.gpu_faults import is_out_of_gpu_memory
from ..runtime.hardware import Hardware, join_ranks
from ..runtime.progress import log, show_messages
from ..storage.checkpoint import Checkpoints, RunState
from ..storage.models import save_model, whole_weights, write_weights
from ..storage.placement import refuse_out_inside_data
from ..storage.probes import TASK_PROBES, write_task_probes
from ..storage.provenance import Data, data_differences
from ..storage.run_folder import RunFolder
from ..storage.size import size_of
from ..storage.summary import Summary
from ..storage.trackers import Trackers, require_trackers
from .compiling_ahead import compiling_ahead
from .continuation import Continuation, save_final_state
from .experiment import Experiment
from .first_task import FirstTask
from .planning import plan_run
from .rehearsal import refuse_broken_rules
from .trials import LONG_RUN_STEPS, try_candidates


def train(recipe: RecipeSource, overrides: Overrides = ()) -> Summary:
    """Train a recipe, or go on with its unfinished run, and return what `summary.json` holds.

    `recipe` is a path, a shipped recipe's name, or a dict with the keys that a file would have. `overrides` are
    `key=value` strings, or a mapping of dotted keys. `method.name` and `model.backbone` may be classes.
    """
    join_ranks()
    with ranks.errors_told_once():
        resolved, verdict = load_and_judge(recipe, overrides)
        refuse(verdict.in_vain)
        if resolved.code_digest != present_code(resolved) and not names_code_digest(overrides):
            resolved = load_recipe(recipe, with_present_code(overrides))
    return train_resolved(resolved, verdict=verdict)


def train_resolved(
    recipe: Recipe, first_task: FirstTask | None = None, planned_on: Data | None = None, verdict: Verdict | None = None
) -> Summary:
    """`planned_on` is the data that a sweep found when it began. `verdict` is on the keys that the user set."""
    show_messages()
    with ranks.errors_told_once(), explained_memory_errors(), sharing_busy_cores():
        folder = RunFolder(str(recipe.out))
        recipe = folder.as_begun(recipe)
        require_trackers(recipe)
        tasks, continuation = plan_run(recipe)
        if verdict:
            refuse(verdict.on(len(tasks.tested)).in_vain)
        experiment = Experiment(recipe, tasks)
        require_ranks_to_agree(experiment)
        data = data_of(experiment.tasks)
        refuse_out_inside_data(recipe, data)
        if planned_on and (changed := data_differences(planned_on, data)):
            raise UserError(f"the sweep began on other {changed[0]}: undo the change, or sweep into another --out")
        try:
            earlier = ranks.on_first(lambda: folder.claim(recipe, data))
            if not (earlier and earlier["finished"]):
                with using_threads(threads_for(experiment.hardware, earlier)):
                    run_into(folder, experiment, earlier, continuation or first_task)
            elif lost := ranks.on_first(folder.lost_files):
                log.warning("This run has finished, but these files are missing or damaged: %s", ", ".join(lost))
            summary = ranks.on_first(folder.summary)
        finally:
            folder.lock.release()
    names = {"aia": "AIA", "last": "LA", "aa_old": "AA_old", "aa_new": "AA_new", "forgetting": "forgetting"}
    log.info(", ".join(f"{name} {summary.get(key):.2f}" for key, name in names.items() if key in summary))
    log.info("Results are in %s", folder.path)
    return summary


def names_code_digest(overrides: Overrides) -> bool:
    """Only an override asks for edited code to go under an earlier digest. A saved recipe merely records one."""
    return any(item.partition("=")[0].strip() == "code_digest" for item in overrides)


def with_present_code(overrides: Overrides) -> Overrides:
    return {**overrides, "code_digest": None} if isinstance(overrides, Mapping) else [*overrides, "code_digest=null"]


def data_of(tasks: TaskSequence) -> Data:
    return cast(Data, tasks.provenance)


@contextmanager
def explained_memory_errors() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not (is_out_of_gpu_memory(error) or isinstance(error, MemoryError) or "can't allocate memory" in str(error)):
            raise
        raise UserError(
            "the device ran out of memory. Set data.budget_gb=0 to stream the images, use more GPUs, or lower "
            "train.batch_size (which changes the experiment)."
        ) from error


def require_ranks_to_agree(experiment: Experiment) -> None:
    """Each node reads its own command line, recipe file and data."""
    ours = experiment.recipe.model_dump(mode="json"), data_of(experiment.tasks)
    (first_keys, first_data), *others = ranks.from_each(ours)
    for rank, (keys, data) in enumerate(others, 1):
        if differences := [*differing_keys(first_keys, keys)]:
            raise UserError(f"rank 0 has another recipe than rank {rank} ({'; '.join(differences)}): give all the same")
        if differences := data_differences(first_data, data):
            raise UserError(f"rank 0 has other {differences[0]} than rank {rank}: give every node the same files")


def threads_for(hardware: Hardware, earlier: Summary | None) -> int | None:
    """Their number affects rounding, so it is chosen as a run begins, and holds for its resumes."""
    if hardware.device.type == "cpu" and ranks.count() == 1:
        cut = earlier["provenance"]["hardware"].get("threads_cut_to") if earlier else threads_for_crowded_cores()
        if cut:
            log.info("The cores were busy when this run began, so it uses %d thread(s).", cut)
        hardware.threads_cut_to = cut
    return hardware.threads_cut_to


def run_into(
    folder: RunFolder, experiment: Experiment, earlier: Summary | None, origin: Continuation | FirstTask | None
) -> None:
    recipe, stages = experiment.recipe, len(experiment.tasks.stages)
    began_on = earlier["provenance"]["hardware"]["ranks"] if earlier else ranks.count()
    if recipe.train.batch_norm == "per_rank" and began_on != ranks.count():
        raise UserError(f"with train.batch_norm=per_rank the ranks are part of the experiment: go on with {began_on}")
    if not recipe.method.is_shipped and not (earlier or recipe.continue_from):
        refuse_broken_rules(recipe, experiment.tasks)
    steps = recipe.train.epochs * sum(recipe.train.steps_per_epoch(len(s.samples)) for s in experiment.tasks.stages)
    if steps >= LONG_RUN_STEPS and not earlier:
        try_candidates(experiment.hardware)
    ranks.on_first(lambda: folder.begin(recipe, earlier or summarize(experiment, [])))
    setup = "{device}, {ranks} rank(s), {engine}, {precision}".format(**experiment.hardware.describe())
    log.info("%s %d tasks into %s on %s", "Resuming" if earlier else "Training", stages, folder.path, setup)

    def write_task(predictions: pa.Table) -> None:
        state = experiment.state
        save_model(folder, state.task, experiment.method_state, experiment.trainer.trained)
        folder.write_predictions(state.task, predictions)
        folder.write_metrics(state.metrics)
        folder.write_summary(summarize(experiment, state.results))

    def head_start() -> RunState | None:
        if isinstance(origin, Continuation):
            return origin.take_over(folder, experiment)
        return origin.state_for(experiment) if origin else None

    def finish() -> None:
        write_weights(folder.last_model, whole_weights(experiment.method))
        write_task_probes(folder.path / "probes.parquet", experiment.state.results)
        save_final_state(folder, experiment)
        folder.finish(summarize(experiment, experiment.state.results, finished=True))

    checkpoints = Checkpoints(folder.checkpoints, 60 * recipe.train.checkpoint_minutes, head_start)
    with (
        checkpoints.active(),
        Trackers() as trackers,
        compiling_ahead(experiment, is_new=not (earlier or origin)) as wait_for_graphs,
    ):
        trackers.start(recipe, folder.path)
        for predictions in experiment.run(checkpoints, trackers.catch_up):
            ranks.on_first(partial(write_task, predictions))
            trackers.catch_up(experiment.state)
            result = experiment.state.results[-1]
            scores = describe(result)
            log.info("Task %d/%d, %d classes: %s", experiment.state.task + 1, stages, result["classes"], scores)
            wait_for_graphs()
    ranks.on_first(finish)


def summarize(experiment: Experiment, results: list[Result], finished: bool = False) -> Summary:
    summary = {
        "finished": finished,
        **(curves(results) | experiment.evaluator.overall(results) if results else {}),
        **(size_of(experiment.method_state) if finished else {}),
        "tasks": [
            {key: value for key, value in result.items() if key not in ("scores", TASK_PROBES)} for result in results
        ],
        "class_names": experiment.tasks.class_names,
        "provenance": {
            "versions": {"python": platform.python_version(), **{p: version(p) for p in ("onward", "torch")}},
            "hardware": experiment.hardware.describe(),
            "data": experiment.tasks.provenance,
        },
    }
    return cast(Summary, summary)
