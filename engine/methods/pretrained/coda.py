"""CODA-Prompt (Smith et al., CVPR 2023): a block's prefix is sum_m cos(query * A_m, K_m) P_m over its components.

Each task adds components and trains only those. They start orthogonal to the earlier ones, as in the authors' code,
in place of the paper's penalty.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from ...errors import UserError
from ...models.precision import in_fp32
from ...models.vit import vit_features
from ...recipe import Recipe
from ..phase import Losses, Phase
from ..task import Plan, Task
from .base import PretrainedOptions
from .prompting import Prompting


class Components(nn.Module):
    """One vector for each block and component: the present task's, and the earlier tasks', which are fixed."""

    earlier: Tensor  # zero for tasks that are not yet over, so that they add nothing to a prefix

    def __init__(self, blocks: int, count: int, tasks: int, size: int) -> None:
        super().__init__()
        self.present = nn.Parameter(torch.zeros(blocks, count, size))
        self.register_buffer("earlier", torch.zeros(blocks, count * tasks, size))

    def forward(self) -> Tensor:
        return torch.cat([self.earlier, self.present], 1)

    @torch.no_grad()
    def begin(self, task: int) -> None:
        """Set the last task's aside, and draw unit vectors that are orthogonal to all so far and to each other."""
        count = self.present.shape[1]
        if task > 0:
            self.earlier[:, (task - 1) * count : task * count] = self.present
        vectors = torch.cat([self.earlier[:, : task * count].cpu(), torch.randn(self.present.shape)], 1)
        q, r = torch.linalg.qr(vectors.double().mT)
        self.present.copy_((q.mT * r.diagonal(dim1=1, dim2=2).sign()[..., None])[:, -count:])


class CODAPrompt(Prompting):
    class Options(PretrainedOptions):
        blocks: PositiveInt = 5
        """How many of the first blocks get a prefix."""
        components: PositiveInt = 10
        """What each task adds to each block. The paper divides 100 by the number of tasks."""
        length: PositiveInt = 4
        """Key rows in a block's prefix. It has as many value rows."""

    options: Options

    def __init__(self, recipe: Recipe, plan: Plan) -> None:
        super().__init__(recipe, plan)
        options, width = self.options, self.width
        self.require_vit(options.blocks, "method.blocks")
        if options.components * plan.tasks > width:
            raise UserError(
                f"{plan.tasks} tasks of {options.components} components cannot have orthogonal keys of width {width}: "
                "lower method.components, or raise scenario.increment"
            )
        self.prompts, self.keys, self.attention = (
            Components(options.blocks, options.components, plan.tasks, size)
            for size in (2 * options.length * width, width, width)
        )

    def phases(self, task: Task) -> Iterator[Phase]:
        parts = self.prompts, self.keys, self.attention
        for part in parts:
            part.begin(task.index)
        yield from self.learn(task, [part.present for part in parts])

    def prompted(self, images: Tensor, queries: Tensor) -> Tensor:
        with in_fp32(queries):
            # The cosine as two products, so that query * A is never held for every image and component.
            attention = self.attention()
            dots = queries @ (attention * F.normalize(self.keys(), dim=2)).mT
            lengths = (queries.square() @ attention.square().mT).clamp_min(1e-24).sqrt()
            prefixes = (dots / lengths) @ self.prompts()
        return vit_features(self.backbone, images, prefixes=prefixes.unflatten(2, (2, -1, self.width)).unbind())

    def loss(self, images: Tensor, labels: Tensor) -> Losses:
        return self.among_new(self.head(self.evaluated_features(images)), labels)
