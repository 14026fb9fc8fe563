"""What a method is: a module that turns each task into phases of training.

A method never sees a device, a rank, a precision or a compiler. Its losses must keep their shapes from task to task
and read no value back from a tensor; whatever changes with the task belongs in a buffer or a loss weight.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, TypeVar

import numpy as np
from torch import Tensor, nn

from ..kernels.augment import View
from ..models.backbones import Backbone
from ..models.norm import Norm
from ..recipe import MethodOptions, Optimization, Recipe

Losses = dict[str, Tensor]
Scorer = Callable[[Tensor], Tensor]  # features -> a score per class
M = TypeVar("M", bound=nn.Module)


@dataclass(frozen=True)
class Plan:
    """How much there will be in the whole run, so that everything can be allocated at the start."""

    classes: int
    tasks: int


@dataclass(frozen=True)
class Task:
    """What a method may know of the task in hand. Labels count classes in the order they arrive."""

    index: int
    classes: range
    samples: np.ndarray  # the task's own training images
    labels: np.ndarray  # indexed by sample
    features: Callable[[np.ndarray, View], Tensor]  # in evaluation mode, of this task's and remembered samples only

    def samples_of(self, label: int) -> np.ndarray:
        return self.samples[self.labels[self.samples] == label]


@dataclass(frozen=True)
class Phase:
    """One run of the training loop."""

    name: str
    samples: np.ndarray
    views: Sequence[View]
    loss: Callable[[Tensor, Tensor], Losses]  # (views stacked along the rows, a label per image) -> named terms
    parameters: Sequence[nn.Parameter]
    training: Sequence[nn.Module]  # these use batch statistics; all others are in evaluation mode
    optimization: Optimization
    loss_weights: Mapping[str, float] = field(default_factory=dict)  # by term; 1 where missing
    class_balanced: bool = False
    replays: int = 0  # batches of remembered samples that follow each batch of `samples`, within each view
    targets: Callable[[np.ndarray], np.ndarray] | None = None  # samples -> what the loss gets in place of labels
    gradient_limit: float | None = None  # clamps each gradient element
    gradient_scale: Mapping[nn.Parameter, float] = field(default_factory=dict)  # after the clamp; not on weight decay
    after_step: Callable[[], None] | None = None


class Method(nn.Module):
    Options: ClassVar[type[MethodOptions]] = MethodOptions
    classifies: ClassVar[bool] = False  # is tested by its `classifiers`, and not by probes on its features
    needs_maps: ClassVar[bool] = False  # reads `Encoding.maps`, which only Onward's ResNets give
    backbone: Backbone

    def __init__(self, recipe: Recipe, plan: Plan) -> None:
        super().__init__()
        self.recipe, self.options, self.plan = recipe, recipe.method, plan

    def phases(self, task: Task) -> Iterator[Phase]:
        """Each phase is trained when it is yielded, so the code around a `yield` runs before and after it."""
        raise NotImplementedError

    def remembered(self) -> np.ndarray:
        """The samples of earlier tasks that the next one may use."""
        return np.empty(0, np.int64)

    def remember(self, samples: np.ndarray, labels: np.ndarray) -> None:
        """Take back what `remembered` gave, on a resume."""

    def classifiers(self) -> dict[str, Scorer]:
        """By name. The first gives the run's `accuracy` and is exported, so `weights` must hold all that it reads."""
        raise NotImplementedError

    def scorers(self, task: Task) -> dict[str, Scorer]:
        """The classifiers, brought up to date for the test after the task."""
        return self.classifiers()

    def weights(self) -> dict[str, Tensor]:
        """What a saved model holds."""
        return {name: tensor for name, tensor in self.state_dict().items() if not name.startswith("teacher_")}


def frozen_copy(module: M) -> M:
    """A teacher. It is refreshed in place with `load_state_dict`, so that compiled code stays valid."""
    teacher = copy.deepcopy(module).requires_grad_(False)
    for layer in teacher.modules():
        if isinstance(layer, Norm):
            layer.momentum = 0
    return teacher
