"""Classifiers with a row for every class of the run, so that shapes never change. They compute in fp32."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .precision import in_fp32

# Finite, so that a masked class's zero probability times its log-probability is 0 and not NaN.
MASKED = -1e30


def among(scores: Tensor, classes: Tensor) -> Tensor:
    """Scores with those outside the boolean mask `classes` out of the running."""
    return torch.where(classes, scores, MASKED)


class ClassRows(nn.Module):
    """A parameter with one row per class, of which only some may be learning."""

    held: Tensor
    learns: Tensor

    def __init__(self, initial: Tensor) -> None:
        super().__init__()
        self.values = nn.Parameter(initial)
        self.register_buffer("held", initial.clone(), persistent=False)
        self.register_buffer("learns", torch.ones(len(initial), dtype=torch.bool), persistent=False)

    def forward(self) -> Tensor:
        return torch.where(self.learns.view(-1, *[1] * (self.values.ndim - 1)), self.values, self.held)

    @torch.no_grad()
    def learn_only(self, classes: range) -> None:
        self.values.copy_(self())
        self.held.copy_(self.values)
        self.learns.zero_()[classes.start : classes.stop] = True


@contextmanager
def learning_only(head: nn.Module, classes: range) -> Iterator[None]:
    """Hold the rows of all other classes still.

    They are read from a copy and put back afterwards, so weight decay and momentum cannot move them under any
    optimiser, even one that flattens and shards its parameters.
    """
    tables = [module for module in head.modules() if isinstance(module, ClassRows)]
    for table in tables:
        table.learn_only(classes)
    yield
    for table in tables:
        table.learn_only(range(len(table.values)))


def row_generator() -> np.random.Generator:
    """Fills a table row by row for one draw of PyTorch's, so the number of classes changes no row and no later draw."""
    return np.random.default_rng(int(torch.randint(2**62, (), device="cpu")))


def uniform_rows(fan_in: float, *shape: int) -> ClassRows:
    return ClassRows(torch.from_numpy(row_generator().uniform(-1, 1, shape) * fan_in**-0.5).float())


class LinearHead(nn.Module):
    def __init__(self, width: int, classes: int, as_pycil: bool = False) -> None:
        super().__init__()
        self.weight = uniform_rows(width / 3 if as_pycil else width, classes, width)
        self.bias = ClassRows(torch.zeros(classes)) if as_pycil else uniform_rows(width, classes)

    @torch.no_grad()
    def take_rows(self, narrow: "LinearHead", classes: int) -> None:
        """Copy the first classes from a head that reads only the first of this one's features."""
        self.weight.values[:classes, : narrow.weight.values.shape[1]] = narrow.weight.values[:classes]
        self.bias.values[:classes] = narrow.bias.values[:classes]

    def forward(self, features: Tensor) -> Tensor:
        with in_fp32(features):
            return F.linear(features.float(), self.weight(), self.bias())


class CosineHead(nn.Module):
    """cos(f, theta_c) for each class. The loss applies `scale`."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.weight = uniform_rows(width, classes, width)
        self.scale = nn.Parameter(torch.ones(1))

    def forward(self, features: Tensor) -> Tensor:
        return cosines(features, self.weight())


class FixedCosineHead(nn.Module):
    def __init__(self, width: int, classes: int, temperature: float) -> None:
        super().__init__()
        self.weight, self.temperature = uniform_rows(width, classes, width), temperature

    def forward(self, features: Tensor) -> Tensor:
        return cosines(features, self.weight()) / self.temperature


class ProxyHead(nn.Module):
    """PODNet's local similarity classifier: a class scores a soft maximum of its proxies. The loss applies `scale`."""

    def __init__(self, width: int, classes: int, proxies: int) -> None:
        super().__init__()
        self.weight = ClassRows(
            torch.from_numpy(row_generator().normal(0, width**-0.5, (classes, proxies, width))).float()
        )
        self.scale = nn.Parameter(torch.ones(1))

    def forward(self, features: Tensor) -> Tensor:
        proxies = self.weight()
        r = 2 * cosines(features, proxies.flatten(0, 1)).unflatten(1, proxies.shape[:2]) - 2
        return (r.softmax(2) * r).sum(2)


def cosines(features: Tensor, weights: Tensor) -> Tensor:
    with in_fp32(features):
        return F.normalize(features.float(), dim=1) @ F.normalize(weights, dim=1).T
