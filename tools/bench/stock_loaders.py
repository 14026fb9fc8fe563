"""Views from torchvision's transforms, drawn for each image on its own in a DataLoader's workers."""

import gc
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from multiprocessing import active_children
from types import ModuleType
from typing import Any

import numpy as np
import psutil
import torch
from PIL import Image, ImageFilter
from torch import Tensor
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.transforms import v2

from ... import ranks
from ...data import hold
from ...data.holding import Resident
from ...data.parallel import cores
from ...data.scenario import Labelled
from ...kernels.augment import View
from ...methods.phase import Phase
from ...recipe import Data
from ...training.feed import epoch_order
from .timing import seconds_on_one_core

Batch = tuple[Tensor, Tensor]
MakeViews = Callable[[np.ndarray], list[Tensor]]  # from one image's pixels

PREFETCH = 2  # batches for each worker


@dataclass(frozen=True)
class PillowBlur:
    sigma: tuple[float, float]

    def __call__(self, image: Image.Image) -> Image.Image:
        return image.filter(ImageFilter.GaussianBlur(random.uniform(*self.sigma)))


@dataclass(frozen=True)
class Cutout:
    side: int

    def __call__(self, image: Any) -> Any:
        height, width = v2.functional.get_size(image)
        top, left = random.randrange(height) - self.side // 2, random.randrange(width) - self.side // 2
        box = max(0, left), max(0, top), left + self.side, top + self.side
        if isinstance(image, Tensor):
            image = image.clone()
            image[:, box[1] : box[3], box[0] : box[2]] = 0
        else:
            image = image.copy()
            image.paste(0, box)
        return image


def whole_image_steps(view: View, api: ModuleType) -> list[Any]:
    fill, steps = [view.policy_fill] * 3, []
    if view.policy == "rand":
        steps = [api.RandAugment(view.rand_operations, view.rand_magnitude, fill=fill)]
    elif view.policy != "none":
        steps = [api.AutoAugment(api.AutoAugmentPolicy(view.policy), fill=fill)]
    return [*steps, Cutout(view.cutout)] if view.cutout else steps


def augmentations(view: View, size: int, api: ModuleType, pillow_blur: bool, fitted: bool = False) -> list[Any]:
    """`api` is either version of torchvision's transforms. `fitted` images are `size` x `size` already."""
    interpolation = api.InterpolationMode(view.interpolation)
    steps = []
    if view.crop == "resized":
        steps = [api.RandomResizedCrop(size, (view.min_area, view.max_area), interpolation=interpolation)]
    elif not (fitted and view.center_fraction == 1):
        steps = [api.Resize(round(size / view.center_fraction), interpolation), api.CenterCrop(size)]
    if view.crop == "pad":
        steps.append(api.RandomCrop(size, view.padding))
    jitter = api.ColorJitter(view.brightness, view.contrast, view.saturation, view.hue)
    blur = PillowBlur(view.blur_sigma) if pillow_blur else api.GaussianBlur(view.blur_window, view.blur_sigma)
    optional = (
        api.RandomHorizontalFlip(view.flip),
        api.RandomApply([jitter], view.jitter),
        api.RandomGrayscale(view.grayscale),
        *(api.RandomApply([step], 1) for step in whole_image_steps(view, api)),
        api.RandomApply([blur], view.blur),
        api.RandomSolarize(128, view.solarize),
    )
    return steps + [step for step in optional if step.p > 0]


def torchvision_pipeline(
    view: View,
    mean: Sequence[float],
    std: Sequence[float],
    size: int = 224,
    *,
    pillow_blur: bool = False,
    fitted: bool = False,
) -> Callable[[Image.Image], Tensor]:
    """The stock transform from a PIL image to `view`. `pillow_blur` swaps in Pillow's faster, approximate blur."""
    steps = augmentations(view, size, transforms, pillow_blur, fitted)
    return transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(mean, std)])


def each_view(load: Callable[[np.ndarray], Any], pipelines: Sequence[Callable], pixels: np.ndarray) -> list[Tensor]:
    image = load(pixels)
    return [pipeline(image) for pipeline in pipelines]


def byte_pipelines(views: Sequence[View], size: int, fitted: bool) -> dict[str, MakeViews]:
    """Both stock ways to views of height x width x 3 bytes. Which is faster depends on the view and the processor."""

    def pipelines(api: ModuleType, last: Callable[[Any], Tensor]) -> list[Callable]:
        return [transforms.Compose([*augmentations(v, size, api, api is transforms, fitted), last]) for v in views]

    on_pil = pipelines(transforms, lambda image: torch.from_numpy(np.array(image)))
    on_tensors = pipelines(v2, lambda image: image.permute(1, 2, 0))
    return {
        "torchvision on PIL images": partial(each_view, Image.fromarray, on_pil),
        "torchvision v2 on uint8 tensors": partial(
            each_view, lambda p: torch.from_numpy(p).permute(2, 0, 1), on_tensors
        ),
    }


def fastest(candidates: dict[str, MakeViews], images: Sequence[np.ndarray]) -> str:
    trials = {name: partial(lambda make: [*map(make, images)], make) for name, make in candidates.items()}
    seconds = seconds_on_one_core(trials, rounds=3)
    return min(seconds, key=seconds.__getitem__)


class StockLoader:
    """Endless batches of a phase's views on the device, stacked as the method expects them.

    A `tuned` loader decodes the task once, if it fits in memory, and leaves floats to the device.
    """

    def __init__(self, source: Labelled, phase: Phase, data: Data, device: torch.device, tuned: bool) -> None:
        self.source, self.phase, self.device, self.tuned = source, phase, device, tuned
        self.sizes = source.split.measure(phase.samples)
        held = hold(source.split, phase.samples, torch.device("cpu")) if tuned else None
        self.pool = (held.pool.pixels.numpy(), held.pool.offsets.tolist()) if isinstance(held, Resident) else None
        self.mean, self.std = (255 * torch.tensor(x, device=device).view(3, 1, 1) for x in (data.mean, data.std))
        size = data.image_size
        fitted = bool((self.sizes == size).all())
        if tuned:
            candidates = byte_pipelines(phase.views, size, fitted)
            choice = fastest(candidates, [self.pixels(row % len(self.sizes)) for row in range(max(8, 2048 // size))])
            self.make_views, self.description = candidates[choice], f"{choice}, normalised on the device"
        else:
            pipeline = partial(torchvision_pipeline, mean=data.mean, std=data.std, size=size, fitted=fitted)
            pipelines = [pipeline(view, pillow_blur=True) for view in phase.views]
            self.make_views, self.description = partial(each_view, Image.fromarray, pipelines), "torchvision on PIL"
        # With a GPU, the process that launches its kernels needs a core to itself.
        self.worker_count = max(1, cores() - (tuned and device.type == "cuda"))
        self.workers: list[psutil.Process] = []

    def pixels(self, row: int) -> np.ndarray:
        height, width = self.sizes[row].tolist()
        if self.pool:
            pixels = self.pool[0][self.pool[1][row] :][: height * width * 3]
        else:
            pixels = np.empty(height * width * 3, np.uint8)
            self.source.split.read(self.phase.samples[row : row + 1], np.zeros(1, np.int64), pixels)
        return pixels.reshape(height, width, 3)

    def __getitem__(self, rows: np.ndarray) -> Batch:
        by_view = zip(*(self.make_views(self.pixels(row)) for row in rows.tolist()), strict=True)
        images = torch.utils.data.default_collate([image for view in by_view for image in view])
        return images, torch.from_numpy(self.source.labels[self.phase.samples[rows]])

    def order(self) -> Iterator[np.ndarray]:
        for epoch in itertools.count():
            steps = epoch_order(np.arange(len(self.sizes)), [epoch], self.phase.optimization)
            yield from np.split(steps, ranks.count(), axis=1)[ranks.index()]

    def start(self) -> None:
        loader: DataLoader = DataLoader(
            self,  # type: ignore[arg-type]
            batch_size=None,
            sampler=self.order(),
            num_workers=self.worker_count,
            prefetch_factor=PREFETCH,
            pin_memory=self.device.type == "cuda",
            multiprocessing_context="fork",
        )
        gc.freeze()  # a worker's garbage collector must not free this process's CUDA tensors
        self.batches = iter(loader)
        self.workers = [psutil.Process(child.pid) for child in active_children()]

    def __next__(self) -> Batch:
        images, labels = (tensor.to(self.device, non_blocking=True) for tensor in next(self.batches))
        return ((images.permute(0, 3, 1, 2) - self.mean).div_(self.std) if self.tuned else images), labels

    @contextmanager
    def working(self) -> Iterator[None]:
        """Outside this block the workers are stopped. They then neither slow a rival nor get ahead off the clock."""
        for worker in self.workers:
            worker.resume()
        yield
        for worker in self.workers:
            worker.suspend()
