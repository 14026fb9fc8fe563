"""A first task that is trained once for all the runs that would train it alike.

What they share is the checkpoint at the end of its last phase. Each run resumes from that as from one of its own, so
it still herds, fills its teachers, and is tested by itself.
"""

from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock

from .. import ranks
from ..data.dataset import digest
from ..data.scenario import TaskSequence
from ..loading.classes import method_class
from ..loading.differences import FREE_KEYS, flatten
from ..loading.marks import later_keys
from ..loading.recipes import override
from ..models.weights import weights_fingerprint
from ..recipe import Recipe
from ..runtime.files import replacing
from ..runtime.progress import log
from ..storage.checkpoint import Checkpoints, RunState
from .experiment import Experiment, plan_of

NOT_TRAINING = FREE_KEYS - {"train.compile", "train.cuda_graph", "train.candidates"}  # which may change the last bits


def identity(recipe: Recipe, tasks: TaskSequence) -> str:
    """Equal for two runs only if they train the same first task."""
    if like := vars(method_class(recipe.method.name)).get("begins_as"):
        recipe = override(recipe, {"method.name": like, "method.view": recipe.method.view})
    return digest(version("onward"), version("torch"), *inputs(recipe, tasks))[:12]


def inputs(recipe: Recipe, tasks: TaskSequence) -> Iterator[Any]:
    stage, is_own = tasks.stages[0], recipe.method.is_shipped
    ignored = [*NOT_TRAINING, *later_keys(recipe), "views.probe.*"]
    if is_own:  # a user's method may read any other key, and the whole plan, from the start
        recipe = recipe.model_copy(update={"train": recipe.train.of_task(0)})
        if not method_class(recipe.method.name).remembers_in_first_task:
            ignored.append("memory.*")
    if is_own and not recipe.evaluation.online_every and recipe.scenario.kind != "domains":  # those span all the data
        ignored.append("scenario.*")  # these count only by the images and labels that they give the task
        position = next(index for index, part in enumerate(tasks.parts) if stage.classes.start in part.classes)
        yield tasks.provenance.get("each", [tasks.provenance])[position]["fingerprint"]
        yield plan_of(tasks).classes if method_class(recipe.method.name).has_class_rows else None
    else:
        yield tasks.provenance["fingerprint"]
    yield recipe.model.weights and weights_fingerprint(recipe.model.weights)
    yield from ([stage.classes.start, stage.classes.stop], stage.samples, stage.source.labels[stage.samples])
    keys = dict(flatten(recipe.model_dump(mode="json")))
    yield [(key, keys[key]) for key in sorted(keys) if not any(fnmatchcase(key, pattern) for pattern in ignored)]


class FirstTask:
    """A folder named by a first task's `identity`. It serves no other, as data may change while a job is queued."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def trained(self) -> bool:
        return (self.path / "trained").exists()

    def train(self, recipe: Recipe, tasks: TaskSequence) -> None:
        """Train what is left of it, or wait for the process that does."""
        with FileLock(self.path / ".lock"):
            if self.trained or identity(recipe, tasks) != self.path.name:
                return
            with Checkpoints(self.path, 60 * recipe.train.checkpoint_minutes).active() as checkpoints:
                Experiment(recipe, tasks).learn_first_task(checkpoints)
            with replacing(self.path / "trained"):
                pass

    def state_for(self, experiment: Experiment) -> RunState | None:
        """What training has done so far. The run applies it to its own method."""
        state = ranks.on_first(Checkpoints(self.path).read_newest)
        if state is None or identity(experiment.recipe, experiment.tasks) != self.path.name:
            return None
        log.info("Going on from the shared first task in %s", self.path)
        return replace(state, start=None)
