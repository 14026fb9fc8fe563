"""Projectors and predictors."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from .norm import Norm, per_view


class MLP(nn.Module):
    """Linear layers through `widths`, with BatchNorm (statistics per view) and a ReLU between them."""

    def __init__(
        self,
        widths: Sequence[int],
        *,
        norm: bool = True,
        hidden_bias: bool = True,
        output_bias: bool = True,
        output_norm: bool = False,
    ) -> None:
        super().__init__()
        self.layers = nn.ModuleList()
        for inputs, outputs in pairwise(widths[:-1]):
            self.layers.append(nn.Linear(inputs, outputs, hidden_bias))
            if norm:
                self.layers.append(Norm(outputs))
            self.layers.append(nn.ReLU())
        self.layers.append(nn.Linear(widths[-2], widths[-1], output_bias))
        if output_norm:
            self.layers.append(Norm(widths[-1], affine=False))

    def forward(self, x: Tensor, views: int = 1) -> Tensor:
        for layer in self.layers:
            x = layer(x, per_view(len(x), views)) if isinstance(layer, Norm) else layer(x)
        return x
