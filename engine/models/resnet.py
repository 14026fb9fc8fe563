"""ResNets (He et al., 2016) under torchvision's parameter names, with Murata et al.'s gates as an option.

All views and streams of a step share each convolution call. Rows run: supervised, their ungated twin, self-supervised.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..recipe import Model
from .norm import Groups, Norm, Statistics, per_view
from .precision import in_fp32

BLOCKS = {"resnet18": (2, 2, 2, 2), "resnet34": (3, 4, 6, 3), "resnet50": (3, 4, 6, 3), "resnet32": (5, 5, 5)}
# Kernel, stride, padding, and whether max-pooling follows.
STEMS = {
    "cifar": (3, 1, 1, False),
    "cifar_padded": (3, 1, 2, False),
    "imagenet": (7, 2, 3, True),
    "podnet": (3, 1, 1, True),
}


class Encoding(NamedTuple):
    features: Tensor
    maps: list[Tensor]  # each stage's output, before its ReLU
    sources: list[Tensor]  # each gate's input
    ssl_features: Tensor


class Gate(nn.Module):
    """A(z) = sigmoid(W2 relu(W1 z))."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.squeeze = nn.Linear(channels, max(1, channels // 16))
        self.excite = nn.Linear(self.squeeze.out_features, channels)

    def forward(self, source: Tensor) -> Tensor:
        with in_fp32(source):
            return self.excite(self.squeeze(source).relu()).sigmoid()


def convolution(inputs: int, outputs: int, kernel: int, stride: int = 1, padding: int | None = None) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2 if padding is None else padding, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return layer


def channels_last(maps: Tensor) -> Tensor:
    """A view to slice and pool through: autograd builds their gradients contiguously, so in this layout."""
    return maps.movedim(1, -1)


def spatial_mean(maps: Tensor, rows: slice = slice(None)) -> Tensor:
    return channels_last(maps)[rows].mean((1, 2), dtype=torch.float32)


def first_rows(maps: Tensor, rows: int) -> Tensor:
    return channels_last(maps)[:rows].movedim(-1, 1)


class Block(nn.Module):
    """A basic or bottleneck residual block, up to but without its last ReLU."""

    def __init__(self, inputs: int, width: int, stride: int, options: Model, statistics: int) -> None:
        super().__init__()
        bottleneck = options.backbone == "resnet50"
        self.outputs = 4 * width if bottleneck else width
        self.stride = stride
        self.conv1 = convolution(inputs, width, 1) if bottleneck else convolution(inputs, width, 3, stride)
        self.bn1 = Norm(width, statistics)
        self.conv2 = convolution(width, width, 3, stride if bottleneck else 1)
        self.bn2 = Norm(width, statistics)
        self.conv3 = convolution(width, self.outputs, 1) if bottleneck else None
        self.bn3 = Norm(self.outputs, statistics) if bottleneck else None
        self.gate = Gate(self.outputs) if options.gates != "none" else None
        self.downsample = None
        if (stride != 1 or inputs != self.outputs) and options.backbone != "resnet32":
            self.downsample = nn.ModuleList([convolution(inputs, self.outputs, 1), Norm(self.outputs, statistics)])
        if options.zero_init_residual:
            nn.init.zeros_((self.bn3 or self.bn2).get_parameter("weight"))

    def forward(self, x: Tensor, groups: Groups, source_rows: slice) -> tuple[Tensor, Tensor | None]:
        branch = self.bn2(self.conv2(self.bn1(self.conv1(x), groups).relu()), groups)
        if self.conv3 and self.bn3:
            branch = self.bn3(self.conv3(branch.relu()), groups)
        if self.gate is None:
            return branch + self.shortcut(x, groups), None
        source = spatial_mean(branch, source_rows)
        scale = F.pad(self.gate(source), (0, 0, 0, len(x) - len(source)), value=1)  # only the first rows are gated
        return branch * scale.to(branch.dtype)[:, :, None, None] + self.shortcut(x, groups), source

    def shortcut(self, x: Tensor, groups: Groups) -> Tensor:
        if self.stride > 1:
            # Not left to the convolution: oneDNN's strided 1x1 backward pass corrupts memory on narrow inputs.
            x = F.avg_pool2d(x, 1, self.stride)
        if self.downsample is not None:
            return self.downsample[1](self.downsample[0](x), groups)
        # The CIFAR network widens its shortcut with zeros.
        return F.pad(x, (0, 0, 0, 0, 0, self.outputs - x.shape[1])) if self.outputs > x.shape[1] else x


class ResNet(nn.Module):
    def __init__(self, options: Model) -> None:
        super().__init__()
        self.two_streams = options.gates == "two_stream"
        statistics = 1 if options.gates == "none" else len(Statistics)
        width = options.width // 4 if options.backbone == "resnet32" else options.width
        kernel, stride, padding, self.pools = STEMS[options.stem]
        self.conv1 = convolution(3, width, kernel, stride, padding)
        self.bn1 = Norm(width, statistics)
        self.feature_width = width
        self.stages: list[nn.ModuleList] = []
        for stage, blocks in enumerate(BLOCKS[options.backbone]):
            self.stages.append(nn.ModuleList())
            for position in range(blocks):
                stride = 2 if stage > 0 and position == 0 else 1
                block = Block(self.feature_width, width << stage, stride, options, statistics)
                self.stages[-1].append(block)
                self.feature_width = block.outputs
            self.add_module(f"layer{stage + 1}", self.stages[-1])
        self.relu_after = [options.omit_relu != "stages"] * (len(self.stages) - 1) + [options.omit_relu == "none"]

    @property
    def gates(self) -> list[Gate]:
        return [block.gate for stage in self.stages for block in stage if isinstance(block.gate, Gate)]

    def forward(self, images: Tensor, views: int = 1, ssl_rows: int = 0) -> Encoding:
        """Encode `views` supervised views, followed by `ssl_rows` rows that hold two self-supervised views."""
        rows = len(images) - ssl_rows
        groups = per_view(rows, views) + (per_view(ssl_rows, 2, Statistics.SSL) if ssl_rows else ())
        x = self.bn1(self.conv1(images), groups).relu()
        if self.pools:
            x = F.max_pool2d(x, 3, 2, 1)
        source_rows = slice(0, rows)
        if self.two_streams:
            x = torch.cat([first_rows(x, rows), x])
            groups = per_view(rows, views, Statistics.GATED) + groups
            source_rows = slice(rows, 2 * rows)

        maps, sources = [], []
        for stage, ends_in_relu in zip(self.stages, self.relu_after, strict=True):
            for position, block in enumerate(stage):
                x, source = block(x.relu() if position else x, groups, source_rows)
                if source is not None:
                    sources.append(source)
            maps.append(first_rows(x, rows))
            if ends_in_relu:
                x = x.relu()
        pooled = spatial_mean(x)
        return Encoding(pooled[:rows], maps, sources, pooled[len(pooled) - ssl_rows :])
