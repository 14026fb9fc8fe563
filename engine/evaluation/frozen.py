"""Features of a frozen network. The cache serves those it has, and only the other images pass the network."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from importlib.metadata import version

import numpy as np
import torch
from torch import Tensor, nn
from xxhash import xxh3_64_intdigest

from .. import ranks
from ..data.dataset import Split, digest
from ..data.decoding import SourceSplit
from ..data.joining import Joined
from ..kernels.augment import View
from ..methods.base import Method
from ..methods.pretrained.base import Pretrained
from ..methods.pretrained.prompting import Prompting
from ..models.foreign import TIMM
from ..models.weights import tensor_hash
from ..runtime.progress import progress_bar
from ..training.feed import Feed
from .feature_cache import FeatureCache

IMAGES_PER_PIECE = 512
# From a function of images, and samples, to that function's rows for them.
Run = Callable[[Callable[[Tensor], Tensor], np.ndarray], Tensor]


def is_cacheable(method: Pretrained, view: View) -> bool:
    """The view must draw nothing, and no subclass may compute the features in a way that the key would miss."""
    kind: type[Method] = type(method)
    is_usual = kind.evaluated_features in (Pretrained.evaluated_features, Prompting.evaluated_features)
    is_usual &= type(method).encode is Pretrained.encode
    return is_usual and not view.is_random and not method.backbone_learns


def frozen_features(method: Pretrained, feed: Feed, samples: np.ndarray, view: View, run: Run) -> Tensor:
    """Those of each of the method's passes, side by side. Only the first rank touches the cache."""
    images, first, rows = np.unique(identities(feed, samples), return_index=True, return_inverse=True)
    setting, parts = setting_key(method, feed, view), []
    for adapters in method.passes():
        cache = FeatureCache(digest(setting, adapters and weights_key(adapters)))
        features, found = ranks.on_first(partial(cache.read, images, method.width))
        missing = np.flatnonzero(~found)
        missing = missing[np.argsort(first[missing])]  # in the order of the files
        with progress_bar("features", len(images), int(found.sum()), delay_s=2) as progress:
            for start in range(0, len(missing), IMAGES_PER_PIECE):
                piece = missing[start : start + IMAGES_PER_PIECE]
                features[piece] = run(partial(method.encode, adapters=adapters), samples[first[piece]]).cpu().numpy()
                if ranks.index() == 0:
                    cache.write(images[piece], features[piece])
                progress.update(len(piece))
        parts.append(torch.from_numpy(features[rows]))
    return torch.cat(parts, 1).to(feed.device)


def identities(feed: Feed, samples: np.ndarray) -> np.ndarray:
    """By content and shape, as the same raw bytes can be laid out in several ways."""
    sizes = feed.images.sizes[np.searchsorted(feed.samples, samples)].astype(np.uint64)
    described = np.column_stack([feed.images.split.hashes(samples), sizes])
    return np.fromiter((xxh3_64_intdigest(row.tobytes()) for row in described), np.uint64, len(samples))


def setting_key(method: Pretrained, feed: Feed, view: View) -> str:
    """All that an image's features depend on, but for adapters."""
    recipe, split = method.recipe, feed.images.split
    packages = ["onward", "torch", "pillow", *["timm"] * recipe.model.backbone.startswith(TIMM)]
    return digest(
        weights_key(method.get_submodule("backbone")),
        recipe.model.model_dump(mode="json", exclude={"weights", "pretrained", "frozen"}),
        None if recipe.model.backbone.startswith(TIMM) else recipe.code_digest,
        decoding_of(split),
        [asdict(view), feed.data.image_size, feed.data.mean, feed.data.std],
        [str(feed.dtype), feed.device.type, *map(version, packages)],
    )


def decoding_of(split: Split) -> list:
    if isinstance(split, Joined):
        return [*map(decoding_of, split.parts)]
    return [type(split).__name__, split.source.bit_depth if isinstance(split, SourceSplit) else None]


def weights_key(module: nn.Module) -> str:
    tensors = [*module.named_parameters(), *module.named_buffers()]
    return digest([(name, tensor.shape, tensor_hash(tensor)) for name, tensor in tensors])
