"""SimSiam's heads and loss (Chen and He, 2021)."""

import torch.nn.functional as F
from torch import Tensor, nn

from .mlp import MLP


def other_view(rows: Tensor) -> Tensor:
    """For two stacked views, each row's partner."""
    return rows.roll(len(rows) // 2, 0)


def mean_cosine(a: Tensor, b: Tensor) -> Tensor:
    return (F.normalize(a.float(), dim=1) * F.normalize(b.float(), dim=1)).sum(1).mean()


class SimSiam(nn.Module):
    def __init__(self, feature_width: int, width: int) -> None:
        super().__init__()
        self.projector = MLP([feature_width, width, width], hidden_bias=False, output_bias=False, output_norm=True)
        self.predictor = MLP([width, max(1, width // 4), width], hidden_bias=False)

    def forward(self, features: Tensor) -> Tensor:
        """The loss of two stacked views."""
        p = self.projector(features, views=2)
        q = self.predictor(p, views=2)
        return -mean_cosine(q, other_view(p.detach()))
