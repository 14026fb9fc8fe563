"""A user's method going through its first tasks on a few images, untrained, so that a broken rule shows at once."""

import math
from collections.abc import Generator
from dataclasses import replace

import numpy as np

from ..data.scenario import Stage, TaskSequence
from ..errors import BrokenRule, described
from ..loading.building import build_method
from ..methods.base import grows
from ..methods.phase import Phase
from ..recipe import Recipe
from ..runtime.progress import log
from ..storage.state import MethodState, Snapshot
from ..training.contract import try_step
from ..training.feed import Feed
from .experiment import Experiment

TASKS = 2  # the second is the first with a teacher or a memory
IMAGES_PER_CLASS = 8


def rehearsed_phases(recipe: Recipe, tasks: TaskSequence) -> Generator[tuple[Experiment, Phase, Feed], None, None]:
    stages = [shrunk(stage, 2 * recipe.train.batch_size) for stage in tasks.stages]
    trial = Experiment(recipe, replace(tasks, stages=stages))
    for index in range(min(TASKS, len(stages))):
        with trial.task(index) as (task, feed):
            for phase in trial.trainer.phases(task, feed):
                if recipe.has_foreign_code:
                    try_step(trial.method_state, phase, feed, trial.hardware)
                yield trial, phase, feed
        snapshot = trial.method_state.snapshot()
    if grows(trial.method):
        refuse_unrepeatable_growth(trial, snapshot)


def refuse_unrepeatable_growth(trial: Experiment, snapshot: Snapshot) -> None:
    fresh = MethodState(build_method(trial.recipe, trial.method.plan))
    try:
        for classes in trial.method_state.grown:
            fresh.grow(classes)
        fresh.restore(snapshot)
        problem = "" if fresh.structure == trial.method_state.structure else "it makes other modules"
    except Exception as error:
        problem = described(error)
    if problem:
        raise BrokenRule(
            f"{trial.recipe.method.name}: a saved model could not be loaded, because `grow` does not do the same on an "
            f"untrained method ({problem}). Let it depend on its arguments, and on nothing that `phases` sets."
        )


def refuse_broken_rules(recipe: Recipe, tasks: TaskSequence) -> None:
    """Any other failure may come from having so few images, and is left for the run to meet or not."""
    try:
        for _ in rehearsed_phases(recipe, tasks):
            pass
    except BrokenRule:
        raise
    except Exception as error:
        log.debug("The rehearsal ended early.", exc_info=error)


def shrunk(stage: Stage, images: int) -> Stage:
    labels, per_class = (
        stage.source.labels[stage.samples],
        max(IMAGES_PER_CLASS, math.ceil(images / len(stage.classes))),
    )
    few = [stage.samples[labels == label][:per_class] for label in stage.classes]
    return replace(stage, samples=np.sort(np.concatenate(few)))
