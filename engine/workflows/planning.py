"""From a recipe to the tasks that its run trains, with the fingerprints of all that it reads."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ..data import Dataset
from ..data.dataset import digest
from ..data.scenario import TaskSequence, open_datasets, plan_tasks
from ..loading.differences import FREE_KEYS, flatten
from ..loading.yaml_files import read_yaml
from ..models.weights import weights_fingerprint
from ..recipe import Recipe
from ..storage.final_state import refuse_learned
from ..storage.run_folder import RunFolder
from .continuation import Continuation, parent_of


def plan_run(
    recipe: Recipe, opener: Callable[[Recipe], Sequence[Dataset]] = open_datasets
) -> tuple[TaskSequence, Continuation | None]:
    continuation = Continuation(recipe) if recipe.continue_from else None
    tasks = continuation.tasks if continuation else plan_tasks(recipe, opener(recipe))
    origin = {}
    if source := recipe.continue_from or recipe.model.weights:
        origin["weights"] = weights_fingerprint(source)
    if parent := parent_of(recipe):
        origin["parent"] = experiment_of(parent)
        for part in () if recipe.data.allow_test_copies else (*tasks.parts, *tasks.transfer.values()):
            refuse_learned(parent, part.test.split, part.test.samples, ", or set data.allow_test_copies=true")
    return replace(tasks, provenance=tasks.provenance | origin), continuation


def experiment_of(folder: RunFolder) -> str:
    """Equal for a run's seeds, so that reports can average what went on from them."""
    data, keys = folder.summary()["provenance"]["data"], dict(flatten(read_yaml(folder.path / "recipe.yaml")))
    for key in *FREE_KEYS, "seed", "continue_from", "model.weights":
        keys.pop(key, None)
    return digest(sorted(keys.items()), data["fingerprint"], data.get("parent", data.get("weights")))[:8]
