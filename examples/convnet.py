"""A backbone of one's own: any module that maps images to one row of features each."""

from itertools import pairwise

from pydantic import PositiveInt
from torch import nn

from onward.recipe import Model


class ConvNet(nn.Sequential):
    class Options(Model):
        depth: PositiveInt = 3
        """Convolutions. Each halves the image and doubles the channels."""

    def __init__(self, options: Options) -> None:
        super().__init__()
        for inputs, outputs in pairwise([3, *(options.width << level for level in range(options.depth))]):
            self.extend([nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()])
        self.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten()])
