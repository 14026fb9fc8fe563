"""Murata et al.'s backbone: a ResNet with a channel gate in each block, reconstructed from their supplement.

All streams of a step share each convolution call. Rows run: supervised, their ungated twin, self-supervised.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...models.backbones import BackboneOptions
from ...models.norm import Groups, channels_last, per_view, spatial_mean
from ...models.precision import in_fp32
from ...models.protocol import BackboneOutput
from ...models.resnet import Block, ResNet
from ...recipe import Model, Recipe

STATISTICS = PLAIN, GATED, SSL = 0, 1, 2  # the sets that each BatchNorm keeps


@dataclass(frozen=True, kw_only=True)
class GatedOutput(BackboneOutput):
    sources: Sequence[Tensor]  # each gate's input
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


class GatedBlock(Block):
    def make_branch(self, inputs: int, width: int, statistics: int) -> None:
        super().make_branch(inputs, width, statistics)
        self.gate = Gate(self.outputs)

    def gated(self, x: Tensor, groups: Groups, source_rows: slice) -> tuple[Tensor, Tensor]:
        """The block's output and its gate's input. Only the first rows are gated."""

        def factors(source: Tensor) -> Tensor:
            return F.pad(self.gate(source), (0, 0, 0, len(x) - len(source)), value=1)

        branch, source = self.last_norm.rescaled(self.unnormalised_branch(x, groups), groups, factors, source_rows)
        return branch + self.shortcut(x, groups), source

    def forked(self, x: Tensor, groups: Groups, rows: int) -> tuple[Tensor, Tensor]:
        """As the first block, where the gated stream parts from the first rows. Up to its gate the two are equal."""
        branch, shortcut = self.last_norm(self.unnormalised_branch(x, groups), groups), self.shortcut(x, groups)
        source = spatial_mean(branch, slice(rows))
        gated = first_rows(branch, rows) * self.gate(source).to(branch.dtype)[:, :, None, None]
        return torch.cat([gated + first_rows(shortcut, rows), branch + shortcut]), source


def first_rows(maps: Tensor, rows: int) -> Tensor:
    return channels_last(maps)[:rows].movedim(-1, 1)


class GatedResNet(ResNet):
    """With one stream the gates are ordinary squeeze-and-excitation. With two, they read an ungated twin."""

    block_class = GatedBlock

    def __init__(self, options: Model) -> None:
        super().__init__(options, len(STATISTICS))
        self.two_streams = options.gates == "two_stream"

    @property
    def gates(self) -> list[Gate]:
        return [block.gate for stage in self.stages for block in stage if isinstance(block, GatedBlock)]

    def forward(self, images: Tensor, views: int = 1, ssl_rows: int = 0) -> GatedOutput:
        """Encode `views` supervised views, followed by `ssl_rows` rows that hold two self-supervised views."""
        rows = len(images) - ssl_rows
        groups = per_view(rows, views, PLAIN) + (per_view(ssl_rows, 2, SSL) if ssl_rows else ())
        all_groups = (per_view(rows, views, GATED) if self.two_streams else ()) + groups
        source_rows = slice(rows, 2 * rows) if self.two_streams else slice(rows)
        sources: list[Tensor] = []

        def through_block(block: GatedBlock, x: Tensor) -> Tensor:
            forks = self.two_streams and not sources
            x, source = block.forked(x, groups, rows) if forks else block.gated(x, all_groups, source_rows)
            sources.append(source)
            return x

        streams = self.through_stages(self.stem(images, groups), through_block)
        maps = [first_rows(stage, rows) for stage in streams.maps]
        ssl_features = streams.features[len(streams.features) - ssl_rows :]
        return GatedOutput(streams.features[:rows], maps, sources=sources, ssl_features=ssl_features)


class GatedOptions(BackboneOptions):
    def make_backbone(self, recipe: Recipe) -> GatedResNet:
        return GatedResNet(self)
