"""ResNets (He et al., 2016) under torchvision's parameter names. All views of a step share each convolution call."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..kernels.pooling import max_pool
from ..recipe import Model
from ..runtime.candidates import InUse
from .norm import Groups, Norm, per_view, spatial_mean
from .protocol import BackboneOutput

BLOCKS = {"resnet18": (2, 2, 2, 2), "resnet34": (3, 4, 6, 3), "resnet50": (3, 4, 6, 3), "resnet32": (5, 5, 5)}
# Kernel, stride, padding, and whether max-pooling follows.
STEMS = {
    "cifar": (3, 1, 1, False),
    "cifar_padded": (3, 1, 2, False),
    "imagenet": (7, 2, 3, True),
    "podnet": (3, 1, 1, True),
}


def convolution(inputs: int, outputs: int, kernel: int, stride: int = 1, padding: int | None = None) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2 if padding is None else padding, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return layer


def normalised(layer: Any, norm: Any, x: Tensor, groups: Groups, relu: bool = False) -> Tensor:
    """A frozen pair is one convolution. The compiler has no need of that, as it fuses BatchNorm into what follows."""
    is_plain = type(layer) is nn.Conv2d and type(norm) is Norm and not (layer._forward_hooks or norm._forward_hooks)
    if torch.compiler.is_compiling() or not (is_plain and norm.is_fixed) or layer.weight.requires_grad:
        return norm(layer(x), groups, relu=relu)
    scale, shift = norm.fixed_coefficients()
    y = F.conv2d(x, layer.weight * scale[:, None, None, None], shift, layer.stride, layer.padding)
    return y.relu_() if relu else y


class Block(nn.Module):
    """A basic or bottleneck residual block, up to but without its last ReLU."""

    def __init__(self, inputs: int, width: int, stride: int, options: Model, statistics: int) -> None:
        super().__init__()
        self.stride, self.is_bottleneck = stride, options.backbone == "resnet50"
        self.outputs = 4 * width if self.is_bottleneck else width
        self.make_branch(inputs, width, statistics)
        self.downsample = None
        if (stride != 1 or inputs != self.outputs) and options.backbone != "resnet32":
            self.downsample = nn.ModuleList([convolution(inputs, self.outputs, 1), Norm(self.outputs, statistics)])
        if options.zero_init_residual:
            nn.init.zeros_(self.last_norm.get_parameter("weight"))

    def make_branch(self, inputs: int, width: int, statistics: int) -> None:
        bottleneck, stride = self.is_bottleneck, self.stride
        self.conv1 = convolution(inputs, width, 1) if bottleneck else convolution(inputs, width, 3, stride)
        self.bn1 = Norm(width, statistics)
        self.conv2 = convolution(width, width, 3, stride if bottleneck else 1)
        self.bn2 = Norm(width, statistics)
        self.conv3 = convolution(width, self.outputs, 1) if bottleneck else None
        self.bn3 = Norm(self.outputs, statistics) if bottleneck else None

    def forward(self, x: Tensor, groups: Groups) -> Tensor:
        branch = normalised(self.conv3 or self.conv2, self.last_norm, self.up_to_last_layer(x, groups), groups)
        return branch + self.shortcut(x, groups)

    @property
    def last_norm(self) -> Norm:
        return self.bn3 or self.bn2

    def unnormalised_branch(self, x: Tensor, groups: Groups) -> Tensor:
        return (self.conv3 or self.conv2)(self.up_to_last_layer(x, groups))

    def up_to_last_layer(self, x: Tensor, groups: Groups) -> Tensor:
        x = normalised(self.conv1, self.bn1, x, groups, relu=True)
        return normalised(self.conv2, self.bn2, x, groups, relu=True) if self.conv3 else x

    def shortcut(self, x: Tensor, groups: Groups) -> Tensor:
        if self.stride > 1:
            # Not left to the convolution: oneDNN's strided 1x1 backward pass corrupts memory on narrow inputs.
            x = F.avg_pool2d(x, 1, self.stride)
        if self.downsample is not None:
            return normalised(self.downsample[0], self.downsample[1], x, groups)
        # The CIFAR network widens its shortcut with zeros.
        return F.pad(x, (0, 0, 0, 0, 0, self.outputs - x.shape[1])) if self.outputs > x.shape[1] else x


class ResNet(nn.Module):
    block_class: ClassVar[type[Block]] = Block

    def __init__(self, options: Model, statistics: int = 1) -> None:
        """Each BatchNorm keeps `statistics` sets of running statistics."""
        super().__init__()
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
                block = self.block_class(self.feature_width, width << stage, stride, options, statistics)
                self.stages[-1].append(block)
                self.feature_width = block.outputs
            self.add_module(f"layer{stage + 1}", self.stages[-1])
        self.relu_after = [options.omit_relu != "stages"] * (len(self.stages) - 1) + [options.omit_relu == "none"]

    def forward(self, images: Tensor, views: int = 1) -> BackboneOutput:
        groups = per_view(len(images), views)
        return self.through_stages(self.stem(images, groups), lambda block, x: block(x, groups))

    def stem(self, images: Tensor, groups: Groups) -> Tensor:
        x = normalised(self.conv1, self.bn1, images, groups, relu=True)
        if not self.pools:
            return x
        return max_pool(x) if InUse.gathered_pooling and torch.compiler.is_compiling() else F.max_pool2d(x, 3, 2, 1)

    def through_stages(self, x: Tensor, through_block: Callable[[Any, Tensor], Tensor]) -> BackboneOutput:
        maps = []
        for stage, ends_in_relu in zip(self.stages, self.relu_after, strict=True):
            for position, block in enumerate(stage):
                x = through_block(block, x.relu() if position else x)
            maps.append(x)
            if ends_in_relu:
                x = x.relu()
        return BackboneOutput(spatial_mean(x), maps)
