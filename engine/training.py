"""`onward.train`: from a recipe to a finished run folder."""

import platform
from functools import partial
from importlib.metadata import version
from pathlib import Path

import pyarrow as pa
import torch

from . import ranks
from .checkpoint import Checkpoints
from .data.scenario import open_datasets, plan_tasks
from .errors import UserError
from .evaluation.evaluator import Result, curves
from .experiment import Experiment
from .progress import log, show_messages
from .recipe_loader import Overrides, load_recipe
from .run_folder import RunFolder, Summary


def train(recipe: str | Path, overrides: Overrides = ()) -> Summary:
    """Train a recipe, or go on with its unfinished run, and return what `summary.json` holds.

    `recipe` is a path or a shipped recipe's name. `overrides` are `key=value` strings, or a mapping of dotted keys.
    """
    resolved = load_recipe(recipe, overrides)
    experiment = Experiment(resolved, plan_tasks(resolved, open_datasets(resolved)))
    show_messages()
    folder = RunFolder(str(resolved.out))
    try:
        earlier = ranks.on_first(lambda: folder.claim(resolved, experiment.tasks.provenance["fingerprint"]))
        if not (earlier and earlier["finished"]):
            run_into(folder, experiment, earlier)
        summary = ranks.on_first(folder.summary)
    except torch.OutOfMemoryError:
        raise UserError(
            "the device ran out of memory. Set data.budget_gb=0 to stream the images, use more GPUs, or lower "
            "train.batch_size (which changes the experiment)."
        ) from None
    finally:
        folder.lock.release()
    names = {"aia": "AIA", "last": "LA", "aa_old": "AA_old", "aa_new": "AA_new", "forgetting": "forgetting"}
    log.info(", ".join(f"{name} {summary[key]:.2f}" for key, name in names.items() if summary.get(key) is not None))
    log.info("Results are in %s", folder.path)
    return summary


def run_into(folder: RunFolder, experiment: Experiment, earlier: Summary | None) -> None:
    recipe, stages = experiment.recipe, len(experiment.tasks.stages)
    ranks.on_first(lambda: folder.begin(recipe, earlier or summarize(experiment, [])))
    setup = "{device}, {ranks} rank(s), {precision}".format(**experiment.hardware.describe())
    log.info("%s %d tasks into %s on %s", "Resuming" if earlier else "Training", stages, folder.path, setup)

    def write_task(predictions: pa.Table) -> None:
        state = experiment.state
        folder.write_task(state.task, experiment.method.weights(), predictions)
        folder.write_metrics(state.metrics)
        folder.write_summary(summarize(experiment, state.results))

    with Checkpoints(folder.checkpoints, 60 * recipe.train.checkpoint_minutes).active() as checkpoints:
        for predictions in experiment.run(checkpoints):
            ranks.on_first(partial(write_task, predictions))
            result = experiment.state.results[-1]
            scores = ", ".join(f"{name} {score['accuracy']:.2f}%" for name, score in result["scores"].items())
            log.info("Task %d/%d, %d classes: %s", experiment.state.task + 1, stages, result["classes"], scores)
    ranks.on_first(lambda: folder.finish(summarize(experiment, experiment.state.results) | {"finished": True}))


def summarize(experiment: Experiment, results: list[Result]) -> Summary:
    return {
        "finished": False,
        **(curves(results) | experiment.evaluator.overall(results) if results else {}),
        "tasks": [{key: value for key, value in result.items() if key != "scores"} for result in results],
        "class_names": experiment.tasks.class_names,
        "provenance": {
            "versions": {"python": platform.python_version(), **{p: version(p) for p in ("onward", "torch")}},
            "hardware": experiment.hardware.describe(),
            "data": experiment.tasks.provenance,
        },
    }
