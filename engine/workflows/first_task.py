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

from ..data.dataset import digest
from ..data.scenario import TaskSequence
from ..loading.differences import FREE_KEYS, flatten
from ..loading.recipes import override
from ..methods.representation.objective import ObjectiveOptions
from ..methods.representation.strategies import Strategy
from ..recipe import Recipe
from ..runtime.files import replacing
from ..runtime.progress import log
from ..storage.checkpoint import Checkpoints, RunState, tensors_of
from .experiment import Experiment

NOT_TRAINING = FREE_KEYS - {"train.compile", "train.cuda_graph"}  # these two may change the last bits
# Keys that first act after the first task's last step. Any key not named here is taken to affect it, and so is
# every key of a method not named here.
LATER_FOR_ALL = "memory.*", "framework.attention_*", "evaluation.linear_probe*", "evaluation.transfer", "views.probe.*"
SEE_NO_CLASS_COUNT = "supcon", "simclr", "barlow", "simsiam", "byol", "vicreg"  # the others have a head
LATER_METHOD_KEYS: dict[str, tuple[str, ...]] = {
    "replay": (),
    "icarl": (),
    "bsce": ("temperature", "distillation"),
    "ucir": ("flat", "ranking", "margin", "negatives"),
    "podnet": ("flat", "spatial", "balance_epochs", "balance_lr"),
    "co2l": ("student_temperature", "teacher_temperature"),
    **dict.fromkeys(("sl", "slmlp", "trex", *SEE_NO_CLASS_COUNT), ("lambdas.*", "projector.reset")),
}
BEGIN_AS_REPLAY = "finetune", "joint", "il"


def plainest(recipe: Recipe) -> Recipe:
    """The same first task without what a method adds for later ones. All who share it can read its checkpoint."""
    if recipe.method.name in BEGIN_AS_REPLAY:
        return override(recipe, {"method.name": "replay", "method.view": recipe.method.view})
    if recipe.method.name in LATER_METHOD_KEYS and isinstance(recipe.method, ObjectiveOptions):
        return override(recipe, {"method.strategy": "finetune"})
    return recipe


def identity(recipe: Recipe, tasks: TaskSequence) -> str:
    """Equal for two runs only if they train the same first task."""
    return digest(version("onward"), version("torch"), *inputs(plainest(recipe), tasks))[:12]


def inputs(recipe: Recipe, tasks: TaskSequence) -> Iterator[Any]:
    name, stage, ignored = recipe.method.name, tasks.stages[0], [*NOT_TRAINING]
    known = name in LATER_METHOD_KEYS
    if known:
        first = recipe.train.of_task(0).model_copy(update={"first_lr": None, "first_task_length": 1})
        recipe = recipe.model_copy(update={"train": first})
        ignored += [*LATER_FOR_ALL, *(f"method.{key}" for key in LATER_METHOD_KEYS[name])]
    if known and not recipe.evaluation.online_every:  # which probes every class of the run
        ignored.append("scenario.*")  # these count only by the images and labels that they give the task
        position = next(index for index, part in enumerate(tasks.parts) if stage.classes.start in part.classes)
        yield tasks.provenance.get("each", [tasks.provenance])[position]["fingerprint"]
        yield None if name in SEE_NO_CLASS_COUNT else len(tasks.class_names)
    else:
        yield tasks.provenance["fingerprint"]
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
                Experiment(plainest(recipe), tasks).learn_first_task(checkpoints)
            with replacing(self.path / "trained"):
                pass

    def state_for(self, experiment: Experiment) -> RunState | None:
        """As far as it has been trained. What the method holds for later tasks keeps its initial values."""
        method, state = experiment.method, Checkpoints(self.path).read_newest()
        if state is None or state.phase is None or identity(experiment.recipe, experiment.tasks) != self.path.name:
            return None
        log.info("Going on from the shared first task in %s", self.path)
        wrapped = isinstance(method, Strategy) and plainest(method.recipe) is not method.recipe
        own = {name: tensor.to("cpu", copy=True) for name, tensor in tensors_of(method).items()}
        shared = {("learner." if wrapped else "") + name: tensor for name, tensor in state.phase.tensors.items()}
        return replace(state, phase=replace(state.phase, tensors=own | shared))
