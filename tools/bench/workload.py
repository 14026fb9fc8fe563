"""What the training benchmark trains: the main phase of a recipe's second task, on its data or on stand-ins."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import cast

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from ...data import Dataset, Split, open_dataset
from ...data.protocols import CLASS_LISTS
from ...data.scenario import TaskSequence, plan_tasks
from ...data.sources.builtin import BUILT_IN, TORCHVISION_FILES
from ...kernels.augment import View
from ...loading.building import build_method
from ...methods.base import Method
from ...methods.phase import Phase
from ...methods.task import Reader, Task
from ...recipe import Recipe
from ...runtime.files import cache_folder, typed_path
from ...training.forward import weighed
from ...training.optimizer import with_recipe_groups
from ...training.step import in_phase
from ...workflows.experiment import plan_of
from .report import Figures

# Classes, training images per class, height and width.
SHAPES = {"cifar10": (10, 5000, 32, 32), "cifar100": (100, 500, 32, 32), "svhn": (10, 7326, 32, 32)}
IMAGENET_100 = 100, 1300, 300, 400
DISTINCT_IMAGES = 256


@cache
def smooth_noise(height: int, width: int) -> np.ndarray:
    noise = np.random.default_rng(0).integers(0, 256, (DISTINCT_IMAGES, height // 4, width // 4, 3), dtype=np.uint8)
    return np.stack([np.asarray(Image.fromarray(image).resize((width, height))) for image in noise])


@dataclass(eq=False)
class Synthetic(Split):
    images: np.ndarray  # samples take these in turn

    def fingerprint(self) -> str:
        return "synthetic"

    def measure(self, samples: np.ndarray) -> np.ndarray:
        return np.tile(np.array(self.images.shape[1:3], np.int32), (len(samples), 1))

    def read(self, samples: np.ndarray, offsets: np.ndarray, pixels: np.ndarray) -> None:
        images = self.images.reshape(DISTINCT_IMAGES, -1)
        for sample, offset in zip(samples.tolist(), offsets.tolist(), strict=True):
            pixels[offset : offset + images.shape[1]] = images[sample % DISTINCT_IMAGES]


def stand_in(root: str, wanted: int | str | None) -> Dataset:
    """As many images as the absent data set has, and as large. An unknown one is taken for ImageNet-100."""
    classes, per_class, height, width = SHAPES.get(root, IMAGENET_100)
    if isinstance(wanted, int):
        classes = wanted
    elif wanted in CLASS_LISTS:
        classes = len(CLASS_LISTS[wanted])
    train, test = (
        Synthetic(np.arange(classes * count), np.arange(classes).repeat(count), smooth_noise(height, width))
        for count in (per_class, 1)
    )
    return Dataset([str(label) for label in range(classes)], train, test, {"fingerprint": "synthetic"})


def is_present(root: str) -> bool:
    """A benchmark downloads nothing."""
    if root in TORCHVISION_FILES:
        return (cache_folder() / TORCHVISION_FILES[root]).exists()
    return root in BUILT_IN or typed_path(root).exists()


def open_tasks(recipe: Recipe) -> TaskSequence:
    data = recipe.data
    datasets = [(open_dataset if is_present(root) else stand_in)(root, data.classes) for root in data.roots]
    return plan_tasks(recipe, datasets)


def timed_task(tasks: TaskSequence) -> int:
    return min(1, len(tasks.stages) - 1)


@dataclass
class RandomReader:
    """Exemplars are herded on random features, which is as good."""

    width: int

    def features(self, samples: np.ndarray, view: View) -> Tensor:
        return torch.randn(len(samples), self.width, generator=torch.Generator().manual_seed(0))


def main_phases(method: Method, tasks: TaskSequence) -> Iterator[Phase]:
    """Each task's first phase, with no training between."""
    reader = cast(Reader, RandomReader(method.backbone.feature_width))
    for index, stage in enumerate(tasks.stages):
        phases = method.wrapped_phases(Task(index, stage.classes, stage.samples, stage.source.labels, reader))
        yield with_recipe_groups(next(phases), method)
        for _ in phases:
            pass


def timed_phase(method: Method, tasks: TaskSequence) -> Phase:
    return next(islice(main_phases(method, tasks), timed_task(tasks), None))


def describe(recipe: Recipe) -> Figures:
    """The size of a step and of the whole recipe."""
    tasks = open_tasks(recipe)
    method = build_method(recipe, plan_of(tasks))
    phases = list(main_phases(method, tasks))
    phase = phases[timed_task(tasks)]
    batch, size = phase.optimization.batch_size, recipe.data.image_size
    images = torch.empty(batch * len(phase.views), 3, size, size, device="meta")
    with in_phase(method, phase), FlopCounterMode(display=False) as counter:
        method.to("meta")
        weighed(phase.loss, {}, images, torch.empty(batch, dtype=torch.int64, device="meta"))[0].backward()
    sources = [root if is_present(root) else f"synthetic ({root} is absent)" for root in recipe.data.roots]
    return {
        "data": " + ".join(sources),
        "task": timed_task(tasks) + 1,
        "batch_size": batch,
        "views": len(phase.views),
        "image_size": size,
        "gflop_per_step": round(counter.get_total_flops() / 1e9, 4),
        "steps_in_recipe": sum(p.optimization.epochs * p.optimization.steps_per_epoch(len(p.samples)) for p in phases),
    }
