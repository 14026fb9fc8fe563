"""DER++ (Buzzega et al., 2020): replay of stored logits and of labels. docs/extending.md walks through this file."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor

from onward.errors import UserError
from onward.methods import Baseline, Losses, Phase, Plan, Task
from onward.models.heads import among
from onward.recipe import MethodOptions, Recipe


class DERpp(Baseline):
    class Options(MethodOptions):
        alpha: NonNegativeFloat = 0.1
        """Weight of the squared distance to the stored logits."""
        beta: NonNegativeFloat = 0.5
        """Weight of the cross-entropy on remembered images."""

    options: Options
    logits: Tensor  # a row for each of `remembered()`, in its order

    def __init__(self, recipe: Recipe, plan: Plan) -> None:
        super().__init__(recipe, plan)
        if recipe.memory.total is None:
            raise UserError("DER++ keeps a buffer of fixed size: set memory.total")
        self.register_buffer("logits", torch.zeros(recipe.memory.total, plan.classes), persistent=False)

    def phases(self, task: Task) -> Iterator[Phase]:
        self.begin(task)
        phase = self.main_phase(task)  # cross-entropy among the classes seen so far
        if task.index > 0:
            row = np.zeros_like(task.labels)
            row[self.remembered()] = range(len(self.remembered()))
            phase = replace(
                phase,
                samples=task.samples,
                replays=2,
                targets=lambda samples: np.stack([task.labels[samples], row[samples]], -1),
                loss=self.replay_loss,
                loss_weights={"logits": self.options.alpha, "replay": self.options.beta},
            )
        yield phase
        self.store(task)

    def replay_loss(self, images: Tensor, targets: Tensor) -> Losses:
        new, dark, replayed = self.head(self.backbone(images, views=3).features).chunk(3)
        labels, rows = targets.unflatten(0, (3, -1)).unbind(-1)
        return {
            "classification": F.cross_entropy(among(new, self.seen), labels[0]),
            "logits": F.mse_loss(dark, self.logits[rows[1]]),
            "replay": F.cross_entropy(among(replayed, self.seen), labels[2]),
        }

    @torch.no_grad()
    def store(self, task: Task) -> None:
        """Old classes give up some exemplars to the task's. Those that stay keep the logits that they came with."""
        before = self.remembered()
        self.exemplars.update(task)
        after = self.remembered()
        kept = self.logits[np.flatnonzero(np.isin(before, after))]
        added = self.head(task.features(after[len(kept) :], self.recipe.test_view))
        self.logits[: len(after)] = torch.cat([kept, added])
