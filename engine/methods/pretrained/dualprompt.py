"""DualPrompt (Wang et al., ECCV 2022): a prefix for all tasks in the first blocks, and one for each task in the next.

L = CE_new - pull x cos(query, the task's key). Testing takes the prefix of the nearest key, trained or not.
"""

from collections.abc import Iterator

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from ...models.heads import cosines, row_generator
from ...models.vit import vit_features
from ...recipe import Recipe
from ..phase import Losses, Phase
from ..task import Plan, Task
from .base import PretrainedOptions
from .prompting import Prompting


class DualPrompt(Prompting):
    class Options(PretrainedOptions):
        general_blocks: PositiveInt = 2
        """How many of the first blocks get the prefix that all tasks share."""
        expert_blocks: PositiveInt = 3
        """How many of the next blocks get a task's own prefix."""
        length: PositiveInt = 5
        """Key rows in a block's prefix. It has as many value rows."""
        pull: NonNegativeFloat = 0.1
        """Weight that draws the task's key to the query."""
        vote: bool = False
        """Test a whole batch with its most chosen prefix, as the paper's code does. This leaks the task."""

    options: Options
    experts: Tensor  # (tasks, blocks, 2, length, width)
    keys: Tensor  # (tasks, width)

    def __init__(self, recipe: Recipe, plan: Plan) -> None:
        super().__init__(recipe, plan)
        options, prefix = self.options, (2, self.options.length, self.width)
        self.require_vit(options.general_blocks + options.expert_blocks, "method.general_blocks or expert_blocks")
        self.general = nn.Parameter(uniform(options.general_blocks, *prefix))
        self.register_buffer("experts", uniform(plan.tasks, options.expert_blocks, *prefix))
        self.register_buffer("keys", uniform(plan.tasks, self.width))
        # The present task's. Its prefix goes on from the last task's, and its key starts afresh.
        self.expert, self.key = nn.Parameter(self.experts[0].clone()), nn.Parameter(self.keys[0].clone())

    def phases(self, task: Task) -> Iterator[Phase]:
        self.key.detach().copy_(self.keys[task.index])
        yield from self.learn(task, [self.general, self.expert, self.key], pull=self.options.pull)
        self.experts[task.index], self.keys[task.index] = self.expert.detach(), self.key.detach()

    def prompted(self, images: Tensor, queries: Tensor) -> Tensor:
        return self.with_experts(images, self.experts[self.nearest_keys(cosines(queries, self.keys), 1)[:, 0]])

    def with_experts(self, images: Tensor, experts: Tensor) -> Tensor:
        return vit_features(self.backbone, images, prefixes=[*self.general[None].unbind(1), *experts.unbind(1)])

    def loss(self, images: Tensor, labels: Tensor) -> Losses:
        outputs = self.head(self.with_experts(images, self.expert[None]))
        return {**self.among_new(outputs, labels), "pull": -cosines(self.encode(images), self.key[None]).mean()}


def uniform(*shape: int) -> Tensor:
    """Within +-1. The number of rows changes none of them."""
    return torch.from_numpy(row_generator().uniform(-1, 1, shape)).float()
