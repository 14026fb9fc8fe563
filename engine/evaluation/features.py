"""A method's features of held images, and its other ways to read them between phases."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count

import numpy as np
import torch
from torch import Tensor

from .. import ranks
from ..errors import Diverged
from ..kernels.augment import View
from ..methods.base import Method
from ..methods.pretrained.base import Pretrained
from ..methods.pretrained.prompting import Prompting
from ..recipe import Optimization
from ..runtime.hardware import Hardware
from ..training.feed import Feed, epoch_order
from .frozen import frozen_features, is_cacheable

PIXELS_PER_BATCH = {"cpu": 2**16, "cuda": 2**21}  # what fits a CPU's cache; what fills a GPU
FEWEST_IMAGES = 16  # in a batch, or a large network spends its time on reading and casting its weights
WALKS = 2**20  # sets the keys of their augmentation apart from those of the phases


@torch.no_grad()
def extract(method: Method, hardware: Hardware, feed: Feed, samples: np.ndarray, view: View) -> Tensor:
    """One fp32 row per sample, the same on all ranks. The method is in evaluation mode, and is left as it was."""
    per_rank = max(FEWEST_IMAGES, PIXELS_PER_BATCH[hardware.device.type] // feed.data.image_size**2)
    batch = min(per_rank, 512) * ranks.count()
    is_voting = isinstance(method, Prompting) and method.votes  # its results then depend on the batch
    own_batch = method.recipe.train.batch_size if is_voting else batch

    def run(encode: Callable[..., Tensor], chosen: np.ndarray, *given: Tensor, batch: int = batch) -> Tensor:
        """`encode` takes a batch of images, and their rows of what is `given`."""
        positions = np.resize(np.arange(len(chosen)), (math.ceil(len(chosen) / batch), batch))  # padded to one shape
        batches = feed.batches(chosen[positions], [view], key=[0], targets=positions)
        rows = [ranks.whole_batch(encode(images, *(one[at] for one in given)).float()) for images, at in batches]
        return require_finite(torch.cat(rows)[: len(chosen)])

    with evaluating(method), hardware.autocast():
        is_held = np.isin(samples, feed.samples).all()  # or the feed refuses them, and so must the cache
        if not (isinstance(method, Pretrained) and is_cacheable(method, view) and is_held):
            return run(method.evaluated_features, samples, batch=own_batch)
        features = frozen_features(method, feed, samples, view, run)
        return run(method.prompted, samples, features, batch=own_batch) if isinstance(method, Prompting) else features


@contextmanager
def evaluating(method: Method) -> Iterator[None]:
    modes = {module: module.training for module in method.modules()}
    method.eval()
    yield
    for module, mode in modes.items():
        module.training = mode


def require_finite(features: Tensor) -> Tensor:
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
