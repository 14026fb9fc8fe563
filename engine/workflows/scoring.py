"""A run's classifier on other images than the run's own, prepared as those were, in bounded memory."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from .. import ranks
from ..data.decoding import BadImage, SourceSplit
from ..data.depth import needed_bits
from ..data.parallel import map_on_cores
from ..data.pixels import FULL_DEPTH
from ..data.shards.layout import Encoding
from ..errors import UserError
from ..evaluation.features import PIXELS_PER_BATCH
from ..kernels.augment import draw, render
from ..kernels.augment.pool import Pool
from ..runtime.hardware import Hardware
from ..storage.models import load
from ..storage.provenance import common_to_all
from ..storage.run_folder import RunFolder

LARGEST_BATCH = 512


class Scoring:
    def __init__(self, run: str | Path, task: int | None, code_digest: str | None) -> None:
        self.folder = RunFolder(run)
        self.task, self.model = self.folder.chosen_task(task), load(run, task, code_digest)
        self.recipe, self.class_names = self.model.method.recipe, self.model.class_names
        if self.model.classifier_name is None:
            raise UserError(
                f"{self.recipe.method.name} learns features, and has no classifier. `onward export` writes its model, "
                "and `onward eval RUN 'evaluation.transfer=[DATA]'` probes it on other data."
            )
        self.classifier_name = self.model.classifier_name
        self.hardware = Hardware(self.recipe.train)
        if ranks.count() > 1:
            raise UserError("this command uses one device: start it without a launcher")
        self.hardware.place(self.model)
        self.trained_on = self.folder.summary()["provenance"]["data"]

    def decoded(self, split: SourceSplit, bit_depth: int | None = None) -> Iterator[np.ndarray | BadImage]:
        """Each image as (height, width, 3). If the run read shards, as it would have come out of them."""
        encoding = common_to_all(self.trained_on, "encoding")
        prepared = through_shards(Encoding(**encoding)) if encoding else np.array

        def pixels(key: int) -> np.ndarray | BadImage:
            image = split.source.load(key)
            return image if isinstance(image, BadImage) else prepared(image)

        set_bit_depth(split, common_to_all(self.trained_on, "bit_depth") if bit_depth is None else bit_depth)
        split.source.prepare(split.keys)
        return map_on_cores(pixels, split.keys.tolist(), "classifying")

    def scores(self, images: Iterable[np.ndarray | BadImage]) -> Iterator[np.ndarray | BadImage]:
        """For each image in turn, a score for each of `class_names`."""
        fitting = PIXELS_PER_BATCH[self.hardware.device.type] // self.recipe.data.image_size**2
        views = (image if isinstance(image, BadImage) else self.test_view(image) for image in images)
        while batch := [*islice(views, min(LARGEST_BATCH, max(1, fitting)))]:
            readable = [view for view in batch if isinstance(view, Tensor)]
            rows = iter(self.classify(torch.cat(readable)) if readable else ())
            yield from (view if isinstance(view, BadImage) else next(rows) for view in batch)

    def test_view(self, pixels: np.ndarray) -> Tensor:
        """One image at a time, so that a batch of large photos is never in memory."""
        data, views = self.recipe.data, [self.recipe.test_view]
        sizes, first = np.array([pixels.shape[:2]], np.int32), torch.zeros(1, dtype=torch.int64)
        pool = Pool(torch.from_numpy(pixels).flatten(), first, torch.from_numpy(sizes))
        drawn = draw(views, sizes, first.numpy(), [0], data.image_size)
        size, dtype = data.image_size, self.hardware.dtype
        return render(pool, first, drawn, views, size=size, mean=data.mean, std=data.std, dtype=dtype)

    @torch.no_grad()
    def classify(self, images: Tensor) -> np.ndarray:
        with self.hardware.autocast():  # as in the run's own test: the backbone only
            features = self.model.features(images.to(self.hardware.device, memory_format=torch.channels_last))
        scores = self.model.method.classifiers()[self.classifier_name](features.float())
        return scores[:, : len(self.class_names)].cpu().numpy()


def through_shards(encoding: Encoding) -> Callable[[Image.Image], np.ndarray]:
    """From an image to the pixels that a run reads once it has been converted."""
    from ..data.shards.writing import encode  # late, as it needs the [ffcv] extra

    try:
        from simplejpeg import decode_jpeg
    except ImportError:
        raise UserError("a run that read shards needs simplejpeg: install it, or Onward's [ffcv] extra") from None

    def pixels(image: Image.Image) -> np.ndarray:
        contents, is_jpeg, height, width = encode(image, encoding)
        if is_jpeg:  # FFCV uses the fast DCT, whose pixels are nearly one level darker than Pillow's
            return decode_jpeg(contents, fastdct=True)
        return np.frombuffer(contents, np.uint8).reshape(height, width, 3).copy()

    return pixels


def best_first(scores: np.ndarray) -> np.ndarray:
    return np.argsort(-scores, kind="stable")


def set_bit_depth(split: SourceSplit, chosen: int | None) -> None:
    """One scale for all 16-bit images: the chosen one, or else what they use."""
    if chosen is not None and not 8 <= chosen <= FULL_DEPTH:
        raise UserError(f"--bit-depth must be from 8 to {FULL_DEPTH}, not {chosen}")
    if chosen is None and len(deep := split.deep_keys()):
        chosen = needed_bits(split, deep)
    split.source.bit_depth = chosen or FULL_DEPTH
