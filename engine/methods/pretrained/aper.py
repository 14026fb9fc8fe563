"""APER (Zhou et al., IJCV 2024): adapt on the first task, then SimpleCIL on the original and adapted features."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from ...recipe import Recipe
from ..phase import Phase
from ..task import Plan, Task
from .adapting import AdapterOptions, Adapting
from .simplecil import SimpleCIL


class APER(Adapting, SimpleCIL):
    Options = AdapterOptions
    options: AdapterOptions

    def __init__(self, recipe: Recipe, plan: Plan) -> None:
        super().__init__(recipe, plan)
        self.add_adapters(self.options.adapter_width)
        self.prototypes = torch.zeros(plan.classes, 2 * self.width)

    @classmethod
    def trains(cls, options: Any, task: int) -> bool:
        return task == 0

    def passes(self) -> Sequence[nn.ModuleList | None]:
        return [None, self.adapters]

    def phases(self, task: Task) -> Iterator[Phase]:
        if self.trains(self.options, task.index):
            yield from self.adapt(task)
        yield from super().phases(task)
