"""SLCA (Zhang et al., ICCV 2023): the whole backbone learns slowly, and a copy of the head is then aligned.

The alignment trains on features that are drawn from each class's Gaussian, so it needs no images.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from ...errors import Diverged
from ...models.heads import LinearHead
from ...recipe import Later, Recipe
from ..base import Scorer, frozen_copy
from ..phase import Group, Losses, Phase
from ..task import Plan, Task
from .base import Pretrained, PretrainedOptions, covariance_of, mean_of

ADDED_VARIANCE, MOMENTUM, LEAST_NORM = 1e-4, 0.9, 1e-7


class SLCA(Pretrained):
    class Options(PretrainedOptions):
        backbone_rate: PositiveFloat = 0.01
        """The backbone's learning rate, as a share of the head's."""
        align_epochs: Annotated[NonNegativeInt, Later] = 5
        """Epochs of the head's alignment, from the second task on."""
        align_lr: Annotated[PositiveFloat, Later] = 0.01
        """Where the alignment's cosine starts. Its optimiser is SGD with momentum 0.9 and `train.weight_decay`."""
        align_draws: Annotated[PositiveInt, Later] = 256
        """Features that an epoch draws of each class, and the size of a batch."""
        align_temperature: Annotated[PositiveFloat, Later] = 0.1
        """Divides the logits, once they are normalised."""

    options: Options
    backbone_learns = True
    head: LinearHead
    means: Tensor
    factors: Tensor  # the Cholesky factor of each class's covariance

    def __init__(self, recipe: Recipe, plan: Plan) -> None:
        super().__init__(recipe, plan)
        self.head = LinearHead(self.width, plan.classes)
        self.aligned = frozen_copy(self.head)
        self.bounds = [0]  # of the tasks' labels
        self.register_buffer("means", torch.zeros(plan.classes, self.width), persistent=False)
        self.register_buffer("factors", torch.zeros(plan.classes, self.width, self.width), persistent=False)

    def phases(self, task: Task) -> Iterator[Phase]:
        rate = self.options.backbone_rate * self.recipe.train.of_task(task.index).lr
        yield from self.learn(task, training=[self.backbone], groups=[Group([*self.backbone.parameters()], rate)])
        self.bounds.append(task.classes.stop)
        for label, features in zip(task.classes, self.features_by_class(task), strict=True):
            covariance = covariance_of(features)
            covariance.diagonal().add_(ADDED_VARIANCE)
            self.means[label], self.factors[label] = mean_of(features), torch.linalg.cholesky(covariance)
        self.aligned.load_state_dict(self.head.state_dict())
        if task.index > 0:
            self.align()

    def loss(self, images: Tensor, labels: Tensor) -> Losses:
        return self.among_new(self.head(self.encode(images)), labels)

    def align(self) -> None:
        options = self.options
        rows = [table.values.detach()[: self.bounds[-1]] for table in (self.aligned.weight, self.aligned.bias)]
        weight, bias = (values.clone().requires_grad_() for values in rows)
        decay = self.recipe.train.weight_decay
        optimizer = torch.optim.SGD([weight, bias], options.align_lr, MOMENTUM, weight_decay=decay)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.align_epochs)
        for _ in range(options.align_epochs):
            features = self.drawn_features().flatten(0, 1)
            for batch in torch.randperm(len(features)).to(features.device).split(options.align_draws):
                optimizer.zero_grad()
                self.alignment_loss(F.linear(features[batch], weight, bias), batch // options.align_draws).backward()
                optimizer.step()
            schedule.step()
        if not weight.isfinite().all():
            raise Diverged("the head's alignment diverged. Try a lower method.align_lr, in another `out`.")
        torch._foreach_copy_(rows, [weight.detach(), bias.detach()])

    def drawn_features(self) -> Tensor:
        """(classes, draws, width). The older a class is, the more its mean is shrunk."""
        seen, sizes = self.bounds[-1], torch.tensor(self.bounds).diff()
        shares = 0.9 + 0.1 * torch.arange(1, len(sizes) + 1).repeat_interleave(sizes) / len(sizes)
        noise = torch.randn(seen, self.options.align_draws, self.width).to(self.means)
        return (shares.to(noise)[:, None] * self.means[:seen])[:, None] + noise @ self.factors[:seen].mT

    def alignment_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        norms = torch.stack([logits[:, start:stop].norm(dim=1) for start, stop in pairwise(self.bounds)]) + LEAST_NORM
        return F.cross_entropy(logits / (self.options.align_temperature * norms.mean(0)[:, None]), labels)

    def classifiers(self) -> dict[str, Scorer]:
        return {"classifier": self.aligned}
