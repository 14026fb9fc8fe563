"""What a recipe would do, found out without training it."""

import sys
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import groupby, islice
from pathlib import Path

import numpy as np

from ...data.holding import byte_counts
from ...data.scenario import TaskSequence
from ...loading.building import build_method
from ...loading.classes import method_class
from ...loading.in_vain import refuse
from ...loading.recipes import dump_recipe, load_and_judge, override, shipped_recipes
from ...methods.pretrained.base import Pretrained
from ...recipe import Recipe
from ...runtime.hardware import Hardware
from ...training.feed import open_feed
from ...workflows.experiment import plan_of, refuse_mismatches
from ...workflows.planning import plan_run
from ...workflows.rehearsal import rehearsed_phases, shrunk
from .picture import draw_views, require_replaceable

TRIAL_BATCH = 8
NAMES_SHOWN = 3


def list_recipes() -> None:
    print("\nShipped recipes. `onward check NAME` shows one, and `onward run NAME` trains it.\n")
    for _, names in groupby(shipped_recipes(), key=lambda name: name.partition("_")[0]):
        print(textwrap.fill("  ".join(names), 110, subsequent_indent="    "))


def show(name: str, overrides: Sequence[str], picture: Path) -> None:
    recipe, verdict = load_and_judge(name, overrides)
    refuse(verdict.in_vain)
    require_replaceable(picture)
    print()
    dump_recipe(recipe, sys.stdout)
    tasks, continuation = plan_run(recipe)
    refuse(verdict.on(len(tasks.tested)).in_vain)
    refuse_mismatches(recipe, tasks, build_method(recipe, plan_of(tasks)))
    print("", *task_table(recipe, tasks), "", sep="\n", flush=True)

    if continuation:  # whose first tasks' images may be gone
        return
    small = {"train.batch_size": min(recipe.train.batch_size, TRIAL_BATCH), "train.micro_batches": 1}
    first, views, tried = tasks.stages[0], {"test": recipe.test_view}, 0
    with closing(rehearsed_phases(override(recipe, small), tasks)) as phases:
        for _, phase, _ in phases if recipe.has_foreign_code else islice(phases, 1):
            views |= {name: view for name, view in recipe.views.items() if view in phase.views and not tried}
            tried += 1
    with open_feed(first.source, shrunk(first, 0).samples, recipe.data, Hardware(recipe.train)) as feed:
        draw_views(picture, feed, views, tasks.class_names, recipe.seed)
    print(f"The first task's views are drawn in {picture}")
    if recipe.has_foreign_code:
        print(f"Tried {tried} phase(s) on a few images: the method and backbone keep the rules.")


def task_table(recipe: Recipe, tasks: TaskSequence) -> Iterator[str]:
    """Of each task's own images. Exemplars and further phases come on top."""
    yield "Task  Classes  Train images  Test images  Decoded MB  Epochs  Steps/epoch  Class names"
    method = method_class(recipe.method.name)
    for index, stage in enumerate(tasks.stages):
        tested = sum(
            np.count_nonzero(part.test.in_task(tasks.tested[recipe.scenario.skip + index])) for part in tasks.parts
        )
        megabytes = byte_counts(stage.source.split.measure(stage.samples)).sum() / 1e6
        epochs, steps = recipe.train.of_task(index).epochs, recipe.train.steps_per_epoch(len(stage.samples))
        if issubclass(method, Pretrained) and not method.trains(recipe.method, index):
            epochs = steps = 0
        names = [tasks.class_names[label] for label in stage.classes]
        shown = ", ".join(names[:NAMES_SHOWN] + ["..."] * (len(names) > NAMES_SHOWN))
        sizes = f"{len(names):9}{len(stage.samples):14,}{tested:13,}{megabytes:12,.1f}{epochs:8}{steps:13,}"
        yield f"{index + 1:4}{sizes}  {shown}"
