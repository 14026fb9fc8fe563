"""What a method asks the training loop to do."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor, nn

from ..kernels.augment import View
from ..models.protocol import ModuleLike
from ..recipe import Optimization

Losses = dict[str, Tensor]
Loss = Callable[[Any, Tensor], Losses]


@dataclass(frozen=True)
class Group:
    """Parameters with their own learning rate or weight decay. None means the phase's."""

    parameters: Sequence[nn.Parameter]
    lr: float | None = None
    """The peak rate. It follows the phase's warm-up and schedule in proportion."""
    weight_decay: float | None = None


@dataclass(frozen=True)
class Phase:
    """One run of the training loop. Below, b is this rank's share of the batch, and n = (1 + replays) * b."""

    name: str
    """Labels its rows in `metrics.parquet`."""
    samples: np.ndarray
    """What an epoch passes over: any of `task.samples` and `remembered()`."""
    views: Sequence[View]
    """The augmentations. Each is drawn for every image."""
    loss: Loss
    """From images (views * n, 3, size, size) and labels (n,) to named scalars, to be logged, weighted and summed."""
    parameters: Sequence[nn.Parameter]
    """What the optimiser updates. Those with `requires_grad=False` stay as they are."""
    training: Sequence[ModuleLike]
    """The modules that are in training mode. All others are in evaluation mode."""
    optimization: Optimization
    """Epochs, batch size, optimiser and schedule; usually `recipe.train.of_task(task.index)`."""
    loss_weights: Mapping[str, float] = field(default_factory=dict)
    """By the term's name. A term with no weight counts once."""
    class_balanced: bool = False
    """Draw every class equally often, with replacement."""
    replays: int = 0
    """How many random batches of `remembered()` follow each batch, within each view."""
    targets: Callable[[np.ndarray], np.ndarray] | np.ndarray | None = None
    """What the loss gets in place of labels, as (n, ...): a function from an array of samples to an array that starts
    with the same axes, or an array that starts with the axes of `order`."""
    gradient_limit: float | None = None
    """Clamps each element of the gradient, after `clip_norm`."""
    gradient_scale: Mapping[nn.Parameter, float] = field(default_factory=dict)
    """Multiplies these parameters' gradients, after the clamp and before weight decay is added."""
    after_step: Callable[[], None] | None = None
    """Called after each update, for example to move an average of the weights. It keeps the rules of a loss. Except
    under ZeRO, it may read each parameter's `.grad`, which has been all-reduced and clipped."""
    groups: Sequence[Group] = ()
    """Parameters with their own rate or decay. They are trained whether or not `parameters` lists them."""
    sizes: Sequence[int] = ()
    """Each view's side in pixels, in place of `data.image_size`. If they differ, the loss gets a tuple of stacks: one
    for each run of neighbouring views of one size."""
    order: np.ndarray | None = None
    """The samples of every step, in place of shuffling: (epochs, steps, batch size), or (epochs, steps, batches, batch
    size) for several batches a step. `task.shuffled` gives the usual order to start from."""
    soft_labels: int = 0
    """The number of classes, if the loss also takes each image's shares of them, (n, classes), in place of labels. It
    gets those when the first view has `mixup` or `cutmix`."""
    second_loss: Loss | None = None
    """A loss on the same images and targets, whose gradient is taken apart from that of `loss`, for `combine`."""
    combine: Callable[[Tensor, Tensor], Tensor] | None = None
    """From the two losses' gradients, each one flat vector for the global batch, to the gradient to step on."""

    @property
    def listed(self) -> list[nn.Parameter]:
        """The parameters of `parameters` and of `groups`, each once."""
        return [*dict.fromkeys([*self.parameters, *(p for group in self.groups for p in group.parameters)])]

    @property
    def trained(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.listed if parameter.requires_grad]

    @property
    def batch_size(self) -> int:
        return self.optimization.batch_size if self.order is None else self.order.shape[-1]

    @property
    def steps_per_epoch(self) -> int:
        return self.optimization.steps_per_epoch(len(self.samples)) if self.order is None else self.order.shape[1]
