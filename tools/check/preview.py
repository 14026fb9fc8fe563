"""What a recipe would do, found out without training it."""

import sys
import textwrap
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import numpy as np

from ...data.holding import byte_counts
from ...data.scenario import Stage, TaskSequence, open_datasets, plan_tasks
from ...loading.recipes import dump_recipe, load_recipe, override, shipped_recipes
from ...methods.base import Phase
from ...recipe import Recipe
from ...training.contract import Contract
from ...training.feed import Feed
from ...workflows.experiment import Experiment
from .picture import draw_views, require_replaceable

TRIAL_TASKS = 2  # the second is the first with a teacher or a memory
TRIAL_IMAGES_PER_CLASS = 8
TRIAL_BATCH = 8
NAMES_SHOWN = 3


def list_recipes() -> None:
    print("\nShipped recipes. `onward check NAME` shows one, and `onward run NAME` trains it.\n")
    for _, names in groupby(shipped_recipes(), key=lambda name: name.partition("_")[0]):
        print(textwrap.fill("  ".join(names), 110, subsequent_indent="    "))


def show(name: str, overrides: Sequence[str], picture: Path) -> None:
    recipe = load_recipe(name, overrides)
    require_replaceable(picture)
    print()
    dump_recipe(recipe, sys.stdout)
    tasks = plan_tasks(recipe, open_datasets(recipe))
    print("", *task_table(recipe, tasks), "", sep="\n", flush=True)

    small_batch = override(recipe, {"train.batch_size": min(recipe.train.batch_size, TRIAL_BATCH)})
    trial = Experiment(small_batch, replace(tasks, stages=[shrunk(stage) for stage in tasks.stages]))
    phases = tried_phases(trial)
    phase, feed = next(phases)
    views = {"test": recipe.test_view} | {name: view for name, view in recipe.views.items() if view in phase.views}
    draw_views(picture, feed, views, tasks.class_names, recipe.seed)
    print(f"The first task's views are drawn in {picture}")
    if recipe.has_foreign_code:
        print(f"Tried {1 + sum(1 for _ in phases)} phase(s) on a few images: the method and backbone keep the rules.")
    phases.close()


def task_table(recipe: Recipe, tasks: TaskSequence) -> Iterator[str]:
    """Of each task's own images. Exemplars and further phases come on top."""
    yield "Task  Classes  Train images  Test images  Decoded MB  Epochs  Steps/epoch  Class names"
    for index, stage in enumerate(tasks.stages):
        tested = sum(len(part.test.samples_in(stage.classes)) for part in tasks.parts)
        megabytes = byte_counts(stage.source.split.measure(stage.samples)).sum() / 1e6
        epochs, steps = recipe.train.of_task(index).epochs, recipe.train.steps_per_epoch(len(stage.samples))
        names = [tasks.class_names[label] for label in stage.classes]
        shown = ", ".join(names[:NAMES_SHOWN] + ["..."] * (len(names) > NAMES_SHOWN))
        sizes = f"{len(names):9}{len(stage.samples):14,}{tested:13,}{megabytes:12,.1f}{epochs:8}{steps:13,}"
        yield f"{index + 1:4}{sizes}  {shown}"


def shrunk(stage: Stage) -> Stage:
    labels = stage.source.labels[stage.samples]
    few = [stage.samples[labels == label][:TRIAL_IMAGES_PER_CLASS] for label in stage.classes]
    return replace(stage, samples=np.sort(np.concatenate(few)))


def tried_phases(trial: Experiment) -> Generator[tuple[Phase, Feed], None, None]:
    contract = Contract(trial.method, trial.hardware)
    for index in range(min(TRIAL_TASKS, len(trial.tasks.stages))):
        with trial.task(index) as (task, feed):
            for phase in trial.method.phases(task):
                contract.check(phase, feed)
                yield phase, feed
