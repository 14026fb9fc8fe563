"""L2P (Wang et al., CVPR 2022): the prompts whose keys are nearest to an image's query join its tokens.

L = CE_new - pull x the sum of the chosen keys' cosines
"""

from collections.abc import Iterator
from typing import Self

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveInt, model_validator
from torch import Tensor, nn

from ...models.heads import cosines
from ...models.vit import vit_features
from ...recipe import Recipe
from ..phase import Losses, Phase
from ..task import Plan, Task
from .base import PretrainedOptions
from .prompting import Prompting


class L2P(Prompting):
    class Options(PretrainedOptions):
        pool: PositiveInt = 10
        """Prompts, each with a key."""
        chosen: PositiveInt = 5
        """Prompts that an image gets."""
        length: PositiveInt = 5
        """Tokens in a prompt."""
        pull: NonNegativeFloat = 0.1
        """Weight that draws the chosen keys to the query."""
        vote: bool = False
        """Give a whole batch its most chosen prompts, as the paper's code does. In testing this leaks the task."""

        @model_validator(mode="after")
        def pool_suffices(self) -> Self:
            if self.chosen > self.pool:
                raise ValueError(f"cannot choose {self.chosen} of {self.pool} prompts: lower `chosen` or raise `pool`")
            return self

    options: Options

    def __init__(self, recipe: Recipe, plan: Plan) -> None:
        super().__init__(recipe, plan)
        self.require_vit()
        self.prompts = nn.Parameter(torch.empty(self.options.pool, self.options.length, self.width).uniform_(-1, 1))
        self.keys = nn.Parameter(torch.empty(self.options.pool, self.width).uniform_(-1, 1))

    def phases(self, task: Task) -> Iterator[Phase]:
        yield from self.learn(task, [self.prompts, self.keys], pull=self.options.pull)

    def prompted(self, images: Tensor, queries: Tensor) -> Tensor:
        return self.with_prompts(images, self.nearest_keys(cosines(queries, self.keys), self.options.chosen))

    def with_prompts(self, images: Tensor, chosen: Tensor) -> Tensor:
        prompts = F.embedding(chosen, self.prompts.flatten(1))  # whose gradient, unlike an index's, has a fixed order
        return vit_features(self.backbone, images, prompts=prompts.flatten(1).unflatten(1, (-1, self.width)))

    def loss(self, images: Tensor, labels: Tensor) -> Losses:
        similarities = cosines(self.encode(images), self.keys)
        chosen = self.nearest_keys(similarities, self.options.chosen)
        outputs = self.head(self.with_prompts(images, chosen))
        return {**self.among_new(outputs, labels), "pull": -similarities.gather(1, chosen).sum(1).mean()}
