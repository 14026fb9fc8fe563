"""A method's features of held images, and its other ways to read them between phases."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import count

import numpy as np
import torch
from torch import Tensor

from .. import ranks
from ..errors import Diverged
from ..kernels.augment import View
from ..methods.base import Method
from ..recipe import Optimization
from ..runtime.hardware import Hardware
from ..training.feed import Feed, epoch_order

PIXELS_PER_BATCH = {"cpu": 2**16, "cuda": 2**21}  # what fits a CPU's cache; what fills a GPU
WALKS = 2**20  # sets the keys of their augmentation apart from those of the phases


@torch.no_grad()
def extract(method: Method, hardware: Hardware, feed: Feed, samples: np.ndarray, view: View) -> Tensor:
    """One fp32 row per sample, the same on all ranks. The method is in evaluation mode, and is left as it was."""
    per_rank = max(1, PIXELS_PER_BATCH[hardware.device.type] // feed.data.image_size**2)
    batch = min(per_rank, 512) * ranks.count()
    order = np.resize(samples, (math.ceil(len(samples) / batch), batch))  # one shape; the padding is cut off below
    modes = {module: module.training for module in method.modules()}
    method.eval()
    with hardware.autocast():
        batches = feed.batches(order, [view], key=[0])
        rows = [ranks.whole_batch(method.evaluated_features(images).float()) for images, _ in batches]
    for module, mode in modes.items():
        module.training = mode
    features = torch.cat(rows)[: len(samples)]
    if not features.square().sum().isfinite():
        raise Diverged(
            "training diverged: the backbone's features overflow. Try a lower learning rate, in another `out`."
        )
    return features


@dataclass
class TaskReader:
    method: Method
    hardware: Hardware
    feed: Feed
    task: int

    def __post_init__(self) -> None:
        self.key, self.walks = (self.method.recipe.seed, self.task), count()

    def features(self, samples: np.ndarray, view: View) -> Tensor:
        with ranks.alone(False):  # the ranks share the work
            return extract(self.method, self.hardware, self.feed, samples, view)

    def batches(self, samples: np.ndarray, view: View, batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
        order = np.resize(samples, (math.ceil(len(samples) / batch_size), batch_size))
        with ranks.alone():
            batches = replace(self.feed, dtype=torch.float32).batches(
                order, [view], [*self.key, WALKS, next(self.walks)]
            )
        for left, (images, labels) in zip(range(len(samples), 0, -batch_size), batches, strict=True):
            yield images[:left], labels[:left]

    def shuffled(self, samples: np.ndarray, optimization: Optimization) -> np.ndarray:
        return np.stack([epoch_order(samples, (*self.key, 0, e), optimization) for e in range(optimization.epochs)])

    def __reduce__(self) -> tuple[Callable[[], None], tuple]:
        """A method may keep a task, but cannot read its images once it is over."""
        return type(None), ()
