"""Averaged gradient episodic memory (Chaudhry et al., 2019), in Mammoth's protocol."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...errors import UserError
from ...recipe import Recipe
from ..phase import Losses, Phase
from ..task import Plan, Task
from .buffered import Buffered
from .reservoir import distinct_draws


def project(g: Tensor, r: Tensor) -> Tensor:
    """The gradient nearest to g that does not oppose r."""
    return g - (g @ r).clamp_max(0) / (r @ r).clamp_min(torch.finfo(r.dtype).tiny) * r


class AGEM(Buffered):
    """No step may raise the loss on a batch of remembered images, to first order. Every task has an equal share of
    the buffer."""

    revisits_classes = True

    def __init__(self, recipe: Recipe, plan: Plan) -> None:
        super().__init__(recipe, plan)
        if self.capacity < plan.tasks:
            raise UserError(f"memory.total={self.capacity} is less than one image for each of {plan.tasks} tasks")
        self.of_task: list[np.ndarray] = []

    def remembered(self) -> np.ndarray:
        return np.concatenate([np.empty(0, np.int64), *self.of_task])

    def phases(self, task: Task) -> Iterator[Phase]:
        self.begin(task)
        phase, held = replace(self.main_phase(task), samples=task.samples), self.remembered()
        generator = np.random.default_rng(np.random.randint(2**32))
        if task.index > 0:
            new = task.shuffled(task.samples, phase.optimization)
            draws = [distinct_draws(generator, len(held), new.shape[2]) for _ in np.ndindex(new.shape[:2])]
            order = np.stack([new, held[np.reshape(draws, new.shape)]], 2)
            phase = replace(phase, order=order, loss=self.task_loss, second_loss=self.memory_loss, combine=project)
        yield phase
        share = self.capacity // self.plan.tasks  # which shrinks if a run goes on to further tasks
        self.of_task = [samples[:share] for samples in (*self.of_task, generator.permutation(task.samples))]

    def task_loss(self, images: Tensor, labels: Tensor) -> Losses:
        return {"classification": F.cross_entropy(self.outputs(images.chunk(2)[0]), labels.chunk(2)[0])}

    def memory_loss(self, images: Tensor, labels: Tensor) -> Losses:
        return {"memory": F.cross_entropy(self.outputs(images.chunk(2)[1]), labels.chunk(2)[1])}
