"""What a method is: a module that turns each task into phases of training.

A method never sees a device, a rank, a precision or a compiler. Its losses read no value back from a tensor, and what
changes with the task is best a buffer or a loss weight, so that one compiled graph serves all tasks.
"""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, TypeVar, cast

import numpy as np
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ..errors import UserError
from ..models.norm import Norm
from ..models.protocol import Backbone, ModuleLike
from ..recipe import MethodOptions, Recipe
from .phase import Loss, Losses, Phase
from .task import Plan, Task

Scorer = Callable[[Tensor], Tensor]
M = TypeVar("M", bound=ModuleLike)
T = TypeVar("T")
MUTABLE = list, dict, set, deque, np.ndarray, Tensor


class Method(nn.Module):
    """Subclasses set `self.backbone` and define `phases`.

    Checkpoints hold all that a method keeps: parameters, buffers, and attributes such as numbers, arrays, tensors,
    and lists, dicts or your own objects of these.
    """

    Options: ClassVar[type[MethodOptions]] = MethodOptions
    """The keys of the recipe's `method` section, which `self.options` then holds."""
    classifies: ClassVar[bool] = False
    """Whether it is tested by its `classifiers`. If not, k-NN probes test its features."""
    revisits_classes: ClassVar[bool] = False
    """Whether its classifier can learn from a task that `revisits` known classes."""
    needs_maps: ClassVar[bool] = False
    """Whether it reads `BackboneOutput.maps`."""
    tuned_on_whole_sequence: ClassVar[bool] = False
    """Whether `onward tune` scores the whole sequence's last accuracy, and not the AIA of a shorter one."""
    begins_as: ClassVar[str | None] = None
    """The shipped method whose first task is also this one's. It is not inherited."""
    has_class_rows: ClassVar[bool] = True
    """Whether the number of classes shapes anything that the first task trains."""
    remembers_in_first_task: ClassVar[bool] = False
    """Whether `memory` acts on what the first task trains, as a reservoir's size does."""

    backbone: Backbone

    def __init__(self, recipe: Recipe, plan: Plan) -> None:
        super().__init__()
        self.recipe, self.options, self.plan = recipe, recipe.method, plan
        self.wrapper: Wrapper | None = None
        self.shared_pass: tuple[Tensor, Any] | None = None
        for name in dir(type(self)):  # as the class's, these would outlive the run and escape its checkpoints
            if not name.startswith("__") and isinstance(value := getattr(type(self), name, None), MUTABLE):
                vars(self)[name] = copy.deepcopy(value)

    def grow(self, task: int, classes: range) -> None:
        """Add, wrap or swap modules for the task with this index and these labels, before its `phases`.

        Loading a checkpoint or a saved model calls it again for each task, on an untrained method, and then fills in
        the values. So which modules it makes may depend on its arguments, the recipe and earlier calls, but not on
        what has been learned.
        """

    def phases(self, task: Task) -> Iterator[Phase]:
        """Each phase is trained when it is yielded, so the code around a `yield` runs before and after it.

        That code runs alike on all ranks, with all modules in evaluation mode, and again when the task is resumed.
        """
        raise NotImplementedError

    def remembered(self) -> np.ndarray:
        """The samples of earlier tasks that the next one may use."""
        return np.empty(0, np.int64)

    def also_kept(self) -> Iterable[Tensor]:
        """What `memory_mb` must count although saved models leave it out."""
        return ()

    def remember(self, samples: np.ndarray, labels: np.ndarray) -> None:
        """Take back what `remembered` gave. Only checkpoints of format 1 need this, as they hold no attributes."""

    def evaluated_features(self, images: Tensor) -> Tensor:
        """From (n, 3, size, size) to (n, width): what `classifiers`, the probes, herding and exports work on."""
        return self.backbone(images).features

    def classifiers(self) -> dict[str, Scorer]:
        """By name, functions from features (n, width) to scores (n, at least the classes seen).

        The first gives the run's `accuracy`, and is exported.
        """
        raise NotImplementedError

    def scorers(self, task: Task) -> dict[str, Scorer]:
        """The classifiers, brought up to date for the test after the task."""
        return self.classifiers()

    def scores_unseen_classes(self) -> bool:
        """Whether the first classifier scores all of `plan.classes` even before training, as forward transfer needs."""
        return False

    def unless_shared(self, forward: Callable[[Tensor], T], images: Tensor) -> T:
        """`forward(images)`, or the same as a wrapper has just computed it."""
        if self.shared_pass is not None and self.shared_pass[0] is images:
            return self.shared_pass[1]
        return forward(images)

    def wrapped_phases(self, task: Task) -> Iterator[Phase]:
        return self.phases(task) if self.wrapper is None else self.wrapper.phases(self, task)


class Wrapper(nn.Module):
    """Adds to each phase that trains a method's backbone: Murata's framework, or a strategy against forgetting.

    It is a part of the method, which therefore stays in charge of its memory, classifiers and further phases.
    """

    def begin(self, method: Any, task: Task) -> None:
        """Before the method's own code for the task."""

    def extend(self, method: Any, phase: Phase, task: Task) -> Phase:
        """The phase with the wrapper's views, parameters and loss weights added."""
        raise NotImplementedError

    def terms(self, method: Any, images: Tensor, targets: Tensor) -> tuple[Tensor, Any, Losses]:
        """The images that are the method's own, its forward pass on them, and the wrapper's terms."""
        raise NotImplementedError

    def acts_in(self, task: Task) -> bool:
        return True

    def phases(self, method: Method, task: Task) -> Iterator[Phase]:
        self.begin(method, task)
        pending = self.acts_in(task)
        for phase in method.phases(task):
            if self.acts_in(task) and isinstance(phase, Phase) and {*phase.listed} & {*method.backbone.parameters()}:
                phase = replace(self.extend(method, phase, task), loss=partial(self.loss, method, phase.loss))
                pending = False
            yield phase
        if pending:
            raise UserError(
                f"{type(self).__name__} adds to the phases that train the backbone, and {method.options.name} has none "
                f"in task {task.index + 1}: list the backbone's parameters in a phase, or train the method on its own"
            )

    def loss(self, method: Method, own_loss: Loss, images: Tensor, targets: Tensor) -> Losses:
        images, forward_pass, added = self.terms(method, images, targets)
        method.shared_pass = first_stack(images), forward_pass
        own = own_loss(images, targets)
        method.shared_pass = None
        for name in added:
            if name in own:
                raise UserError(
                    f"{type(self).__name__} adds a term `{name}`: give {method.options.name}'s another name"
                )
        return {**own, **added}


def first_stack(images: Tensor | tuple[Tensor, ...]) -> Tensor:
    """Of views of several sizes, those of the first."""
    return images[0] if isinstance(images, tuple) else images


def grows(method: Method) -> bool:
    return type(method).grow is not Method.grow


def saved_name(name: str) -> str:
    """In saved models and in `train.groups`, a wrapper's modules stand beside the method's."""
    return name.removeprefix("wrapper.")


def frozen_copy(module: M) -> M:
    """A copy whose weights and BatchNorm statistics stay as they are. Saved models hold it."""
    frozen = cast(nn.Module, copy.deepcopy(module)).requires_grad_(False)
    for layer in frozen.modules():
        if isinstance(layer, Norm | _BatchNorm):
            layer.momentum = 0
    return cast(M, frozen)


def teacher_copy(module: M) -> M:
    """A `frozen_copy` that only training needs, so saved models leave it out.

    Refresh it with `load_state_dict`, so that compiled code stays valid.
    """
    teacher = frozen_copy(module)
    vars(teacher)["only_for_training"] = True
    return teacher
