"""From a recipe to the tasks that its run trains, with the fingerprints of all that it reads."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ..data import Dataset
from ..data.scenario import TaskSequence, open_datasets, plan_tasks
from ..models.weights import weights_fingerprint
from ..recipe import Recipe
from .continuation import Continuation


def plan_run(
    recipe: Recipe, opener: Callable[[Recipe], Sequence[Dataset]] = open_datasets
) -> tuple[TaskSequence, Continuation | None]:
    continuation = Continuation(recipe) if recipe.continue_from else None
    tasks = continuation.tasks if continuation else plan_tasks(recipe, opener(recipe))
    if source := recipe.continue_from or recipe.model.weights:
        tasks = replace(tasks, provenance=tasks.provenance | {"weights": weights_fingerprint(source)})
    return tasks, continuation
