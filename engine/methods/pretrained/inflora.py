"""InfLoRA (Liang and Li, CVPR 2024): each task adds B A to the key and value weights, and trains only B.

A is fixed to the directions that the task's tokens use most, outside the subspace U that earlier tasks' tokens use.
M is the mean of x x' over the tokens that enter a block's attention.
"""

from collections.abc import Iterator
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from ...errors import UserError
from ...models.heads import LinearHead
from ...models.vit import blocks_of, vit_features
from ...recipe import Later, Recipe, Share
from ..base import Scorer
from ..phase import Losses, Phase
from ..task import Plan, Task
from .base import Pretrained, PretrainedOptions


class Update(nn.Module):
    """One block's. `up` is the keys' B above the values'."""

    down: Tensor  # A
    used: Tensor  # U U'

    def __init__(self, width: int, outputs: int, rank: int) -> None:
        super().__init__()
        self.up = nn.Parameter(torch.zeros(outputs, rank))
        self.register_buffer("down", torch.zeros(rank, width), persistent=False)
        self.register_buffer("used", torch.zeros(width, width, dtype=torch.float64), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(F.linear(x, self.down), self.up)

    def aim(self, moment: Tensor) -> None:
        vectors = torch.linalg.svd(moment - self.used @ moment).U
        self.down.copy_(vectors[:, : len(self.down)].T / 3**0.5)

    @torch.no_grad()
    def merge_into(self, qkv: nn.Linear) -> None:
        qkv.weight[-len(self.up) :] += self.up @ self.down
        self.up.zero_()

    def reserve(self, moment: Tensor, energy: float, is_first: bool) -> None:
        """Extend U until it holds this share of |M|^2. The authors' first task stops one vector short of that."""
        vectors, values, _ = torch.linalg.svd(moment - self.used @ moment)
        left_out = values.square().flip(0).cumsum(0).flip(0) / moment.square().sum()  # before each vector is added
        count = int((left_out > max(1 - energy, torch.finfo(moment.dtype).eps)).sum())
        added = vectors[:, : max(count - 1, 1) if is_first else count]
        self.used += added @ added.T


class InfLoRA(Pretrained):
    class Options(PretrainedOptions):
        rank: PositiveInt = 10
        """Of each task's update."""
        energy: Annotated[Share, Later] = 0.95
        """The share of the first task's token energy that later updates keep clear of. It rises towards 1."""

    options: Options
    backbone_learns = True

    def __init__(self, recipe: Recipe, plan: Plan) -> None:
        super().__init__(recipe, plan)
        self.require_vit()
        self.requires_grad_(False)
        if self.options.rank > self.width:
            raise UserError(f"method.rank={self.options.rank} is above the backbone's width of {self.width}: lower it")
        self.head = LinearHead(self.width, plan.classes)
        self.updates: Any = nn.ModuleList(
            Update(self.width, block.attn.qkv.out_features // 3 * 2, self.options.rank)
            for block in blocks_of(self.backbone)
        )

    def phases(self, task: Task) -> Iterator[Phase]:
        for update, moment in zip(self.updates, self.token_moments(task), strict=True):
            update.aim(moment)
        yield from self.learn(task, [*self.updates.parameters()])
        for update, block in zip(self.updates, blocks_of(self.backbone), strict=True):
            update.merge_into(block.attn.qkv)
        energy = self.options.energy + (1 - self.options.energy) * task.index / self.plan.tasks
        for update, moment in zip(self.updates, self.token_moments(task), strict=True):
            update.reserve(moment, energy, task.index == 0)

    @torch.no_grad()
    def token_moments(self, task: Task) -> list[Tensor]:
        """Each block's M, from one augmented pass. They are left as sums, because no step depends on their scale."""
        sums = [torch.zeros_like(update.used) for update in self.updates]

        def add(block: int, tokens: Tensor) -> None:
            sums[block] += tokens.flatten(0, 1).T @ tokens.flatten(0, 1)

        for images, _ in task.batches(task.samples, self.recipe.views[self.options.view], self.recipe.train.batch_size):
            vit_features(self.backbone, images, watch=add)
        return sums

    def loss(self, images: Tensor, labels: Tensor) -> Losses:
        return self.among_new(self.head(vit_features(self.backbone, images, updates=[*self.updates])), labels)

    def classifiers(self) -> dict[str, Scorer]:
        return {"classifier": self.head}
