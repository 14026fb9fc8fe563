"""MoCo v2+ (Chen et al., 2020), symmetrised as in CaSSLe: each view picks its key from a queue of the other's."""

from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat
from torch import Tensor

from ...kernels import contrastive_distill, queue_contrast
from ...ranks import over_all_pairs
from ...recipe import Recipe, Share
from ..phase import Losses
from ..task import Plan
from .momentum import MomentumOptions, WithTarget
from .objective import by_view
from .queue import Queue


class MoCo(WithTarget):
    class Options(MomentumOptions):
        final_momentum: Share = 0.999
        """Of the moving average at a task's end."""
        temperature: PositiveFloat = 0.2
        """Divides the cosines."""
        queue: Annotated[int, Field(ge=2, le=2**22)] = 65_536
        """Keys kept of each view. They are random at first, and carry over between tasks."""

    options: Options
    default_projector = "moco"

    def __init__(self, recipe: Recipe, plan: Plan) -> None:
        super().__init__(recipe, plan)
        self.queue = Queue(F.normalize(torch.randn(2, self.options.queue, self.projector.outputs), dim=2), recipe)

    def final_momentum(self) -> float:
        return self.options.final_momentum

    def also_kept(self) -> list[Tensor]:
        return [*super().also_kept(), self.queue.rows]

    def encode(self, images: Tensor) -> tuple[Tensor, Tensor]:
        h, z = super().encode(images)
        return h, F.normalize(z.float(), dim=1)  # which is what CaSSLe's predictor reads

    def objective(self, images: Tensor, z: Tensor, labels: Tensor) -> Losses:
        keys, temperature = F.normalize(self.targets(images).float(), dim=1), self.options.temperature
        q, k = z.chunk(2), keys.chunk(2)
        directions = [queue_contrast(q[1 - v], k[v], self.queue.rows[v], temperature=temperature) for v in (0, 1)]
        self.queue.push(by_view(keys))
        return {"moco": torch.stack(directions).mean()}

    def distill(self, p: Tensor, z_bar: Tensor) -> Tensor:
        return over_all_pairs(contrastive_distill, p, z_bar, temperature=self.options.temperature)
