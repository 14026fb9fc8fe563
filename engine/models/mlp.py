"""Projectors and predictors."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import torch.nn.functional as F
from torch import Tensor, nn

from .norm import Norm, per_view


@dataclass(frozen=True)
class Layout:
    hidden: int
    output: int
    depth: int = 1  # hidden layers
    norm: bool = True
    activation: type[nn.Module] = nn.ReLU
    hidden_bias: bool = True
    output_bias: bool = True
    unit_input: bool = False
    output_norm: bool = False

    def scaled(self, model_width: int) -> Self:
        """Published widths are for a backbone of width 64."""
        return replace(self, hidden=self.hidden * model_width // 64, output=self.output * model_width // 64)


PROJECTORS = {
    "mlp_p": Layout(4096, 512),
    "simclr": Layout(2048, 256, norm=False),
    "trex": Layout(2048, 512, depth=3, activation=nn.GELU, output_bias=False, unit_input=True),
    "barlow": Layout(2048, 2048, depth=2),
    "byol": Layout(4096, 256),
    "moco": Layout(2048, 128, norm=False),
    "swav": Layout(2048, 128),
    "simsiam": Layout(2048, 2048, depth=2, hidden_bias=False, output_bias=False, output_norm=True),
}


class MLP(nn.Module):
    """With no layout it is the identity. BatchNorm takes its statistics per view."""

    def __init__(self, inputs: int, layout: Layout | None) -> None:
        super().__init__()
        self.layers = nn.ModuleList()
        self.outputs, self.unit_input = (layout.output, layout.unit_input) if layout else (inputs, False)
        if layout is None:
            return
        widths = [inputs, *[layout.hidden] * layout.depth]
        for narrow, wide in pairwise(widths):
            self.layers.append(nn.Linear(narrow, wide, layout.hidden_bias))
            if layout.norm:
                self.layers.append(Norm(wide))
            self.layers.append(layout.activation())
        self.layers.append(nn.Linear(widths[-1], layout.output, layout.output_bias))
        if layout.output_norm:
            self.layers.append(Norm(layout.output, affine=False))

    def forward(self, x: Tensor, views: int = 1) -> Tensor:
        if self.unit_input:
            x = F.normalize(x, dim=1)
        for layer in self.layers:
            x = layer(x, per_view(len(x), views)) if isinstance(layer, Norm) else layer(x)
        return x


def simsiam_predictor(width: int) -> MLP:
    return MLP(width, Layout(max(1, width // 4), width, hidden_bias=False))
