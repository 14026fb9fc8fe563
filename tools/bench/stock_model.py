"""A method as the papers' code computes it: a call for each view and stream, PyTorch's BatchNorm, and stock losses.

The weights and the method's own code stay. Only the parts that Onward does differently are swapped.
"""

import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ... import kernels, methods, ranks
from ...methods.incremental.gates import GATED, PLAIN, SSL, GatedBlock, GatedOutput, GatedResNet
from ...models.mlp import MLP
from ...models.norm import Norm
from ...models.resnet import ResNet
from . import stock_losses


def joined(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(parts)) if len(parts) > 1 else parts[0]


def batch_norms(norm: Norm, kind: type[nn.BatchNorm1d | nn.BatchNorm2d]) -> nn.ModuleList:
    """One of PyTorch's layers for each set of statistics, all with the same scale and shift."""
    synchronised = norm.ranks_spanned() > 1 and norm.running_mean.is_cuda  # PyTorch has no such layer for CPUs
    layers = nn.ModuleList()
    for mean, var in zip(norm.running_mean, norm.running_var, strict=True):
        layer = (nn.SyncBatchNorm if synchronised else kind)(len(mean), norm.eps, norm.momentum, device=mean.device)
        layer.register_parameter("weight", norm.weight)
        layer.register_parameter("bias", norm.bias)
        layer.running_mean, layer.running_var = mean.clone(), var.clone()
        layers.append(layer)
    return layers.train(norm.training)


class StockMLP(MLP):
    def forward(self, x: Tensor, views: int = 1) -> Tensor:
        return joined([self.one_view(view) for view in x.chunk(views)]) if len(self.layers) else x

    def one_view(self, x: Tensor) -> Tensor:
        if self.unit_input:
            x = F.normalize(x, dim=1)
        for layer in self.layers:
            x = layer[PLAIN](x) if isinstance(layer, nn.ModuleList) else layer(x)
        return x


class StockResNet(ResNet):
    bn1: Any
    stages: list[Any]
    two_streams: Any = False

    def forward(self, images: Tensor, views: int = 1, ssl_rows: int = 0) -> GatedOutput:
        rows = len(images) - ssl_rows
        encodings = [self.supervised(view) for view in images[:rows].chunk(views)]
        # No method reads the maps of several views, and joining them would be a cost of our making.
        encoding = (
            encodings[0] if views == 1 else replace(encodings[0], features=joined([e.features for e in encodings]))
        )
        if not ssl_rows:
            return encoding
        ssl = [self.stream(self.own_stem(view, SSL), SSL).features for view in images[rows:].chunk(2)]
        return replace(encoding, ssl_features=joined(ssl))

    def supervised(self, images: Tensor) -> GatedOutput:
        x = self.own_stem(images, PLAIN)
        plain = self.stream(x, PLAIN)
        return self.stream(x, GATED, plain.sources) if self.two_streams else plain

    def own_stem(self, images: Tensor, statistics: int) -> Tensor:
        x = self.bn1[statistics](self.conv1(images)).relu_()
        return F.max_pool2d(x, 3, 2, 1) if self.pools else x

    def stream(self, x: Tensor, statistics: int, twin_sources: Sequence[Tensor] = ()) -> GatedOutput:
        maps: list[Tensor] = []
        sources: list[Tensor] = []
        for stage, ends_in_relu in zip(self.stages, self.relu_after, strict=True):
            for position, block in enumerate(stage):
                x = x.relu_() if position else x
                branch = residual_branch(block, x, statistics)
                if isinstance(block, GatedBlock) and statistics != SSL:
                    own = statistics == PLAIN
                    sources.append(branch.mean((2, 3), dtype=torch.float32) if own else twin_sources[len(sources)])
                    if not (own and self.two_streams):
                        branch = branch * block.gate(sources[-1]).to(branch.dtype)[:, :, None, None]
                x = branch + shortcut(block, x, statistics)
            maps.append(x)
            if ends_in_relu:
                x = x.relu()
        features = x.mean((2, 3), dtype=torch.float32)
        return GatedOutput(features, maps, sources=sources, ssl_features=features[:0])


class StockGatedResNet(StockResNet, GatedResNet):
    pass


def residual_branch(block: Any, x: Tensor, statistics: int) -> Tensor:
    x = block.bn2[statistics](block.conv2(block.bn1[statistics](block.conv1(x)).relu_()))
    return x if block.conv3 is None else block.bn3[statistics](block.conv3(x.relu_()))


def shortcut(block: Any, x: Tensor, statistics: int) -> Tensor:
    if block.downsample is None:
        return block.shortcut(x, ())
    return block.downsample[1][statistics](F.conv2d(x, block.downsample[0].weight, stride=block.stride))


def make_stock(method: nn.Module) -> None:
    """In place, so that a phase's loss and parameters go on pointing at the same modules."""
    swaps = (
        (ResNet, StockResNet, nn.BatchNorm2d),
        (GatedResNet, StockGatedResNet, nn.BatchNorm2d),
        (MLP, StockMLP, nn.BatchNorm1d),
    )
    for ours, stock, kind in swaps:
        for network in [module for module in method.modules() if type(module) is ours]:
            network.__class__ = stock
            for name, layer in list(network.named_modules()):
                if isinstance(layer, Norm):
                    network.set_submodule(name, batch_norms(layer, kind))


@contextmanager
def using_stock_losses() -> Iterator[None]:
    """Wherever a method has imported a fused loss, it finds the stock one."""
    users = [module for name, module in sys.modules.items() if name.startswith(methods.__name__)]
    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(ranks, "OWN_ROWS_FROM", math.inf))  # stock losses take no group
        for module in users:
            for name in set(kernels.__all__) & set(vars(module)):
                patches.enter_context(mock.patch.object(module, name, getattr(stock_losses, name)))
        yield
