"""Adapters in every block, trained with a cosine head that is then dropped. APER, RanPAC and EASE share this."""

from collections.abc import Iterator

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from ...models.heads import CosineHead
from ...models.vit import new_adapters
from ..phase import Losses, Phase
from ..task import Task
from .base import Pretrained, PretrainedOptions


class AdapterOptions(PretrainedOptions):
    adapter_width: PositiveInt = 64
    """The bottleneck of each block's adapter."""


class Adapting(Pretrained):
    adapters: nn.ModuleList
    head: CosineHead

    def add_adapters(self, bottleneck: int) -> None:
        self.require_vit()
        self.adapters = new_adapters(self.backbone, bottleneck)
        self.head = CosineHead(self.width, self.plan.classes)

    def adapt(self, task: Task) -> Iterator[Phase]:
        with torch.no_grad():
            self.head.scale.fill_(1)
        yield from self.learn(task, [*self.adapters.parameters()], training=[self.adapters])

    def loss(self, images: Tensor, labels: Tensor) -> Losses:
        return self.among_new(self.head.scale * self.head(self.encode(images, self.adapters)), labels)
