"""A backbone's features of held images."""

import math

import numpy as np
import torch
from torch import Tensor

from .. import ranks
from ..errors import Diverged
from ..kernels.augment import View
from ..models.backbones import Backbone
from ..runtime.hardware import Hardware
from ..training.feed import Feed

PIXELS_PER_BATCH = {"cpu": 2**16, "cuda": 2**21}  # what fits a CPU's cache; what fills a GPU


@torch.no_grad()
def extract(backbone: Backbone, hardware: Hardware, feed: Feed, samples: np.ndarray, view: View) -> Tensor:
    """One fp32 row per sample, the same on all ranks. The backbone is in evaluation mode, and is left as it was."""
    per_rank = max(1, PIXELS_PER_BATCH[hardware.device.type] // feed.data.image_size**2)
    batch = min(per_rank, 512) * ranks.count()
    order = np.resize(samples, (math.ceil(len(samples) / batch), batch))  # one shape; the padding is cut off below
    was_training = backbone.training
    backbone.eval()
    with hardware.autocast():
        rows = [ranks.whole_batch(backbone(images).features) for images, _ in feed.batches(order, [view], key=[0])]
    backbone.train(was_training)
    features = torch.cat(rows)[: len(samples)]
    if not features.square().sum().isfinite():
        raise Diverged(
            "training diverged: the backbone's features overflow. Try a lower learning rate, in another `out`."
        )
    return features
