"""`onward bench augment`: fused views beside torchvision's pipeline on PIL images."""

import argparse
import dataclasses
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ...errors import UserError
from ...kernels.augment import Pool, View, draw, render
from .loss_timing import graph_seconds
from .report import add_json_option, machine, write_json
from .stock_loaders import torchvision_pipeline
from .timing import seconds_on_one_core
from .workload import smooth_noise

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
STRONG = View(
    crop="resized",
    min_area=0.2,
    flip=0.5,
    jitter=0.8,
    grayscale=0.2,
    brightness=0.4,
    contrast=0.4,
    saturation=0.4,
    hue=0.1,
)
GPU_BATCH = 384  # three views of 128 images


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    view: View
    size: int
    source: tuple[int, int]  # a synthetic image's height and width
    cpu_batch: int


CASES = (
    Case("Strong view", STRONG, 32, (32, 32), 256),
    Case("Strong view", dataclasses.replace(STRONG, blur=0.5), 224, (300, 400), 32),
    Case("AutoAugment and Cutout", View(crop="pad", flip=0.5, policy="cifar10", cutout=16), 32, (32, 32), 256),
    Case("RandAugment", View(crop="pad", flip=0.5, policy="rand"), 32, (32, 32), 256),
    Case("RandAugment", View(crop="resized", flip=0.5, policy="rand"), 224, (300, 400), 32),
)


def source_images(case: Case, folder: Path | None) -> list[Image.Image]:
    """Smooth noise, or the folder's photos: squeezed to a square source's shape, else capped at its longer side."""
    height, width = case.source
    if folder is None:
        return [Image.fromarray(image) for image in smooth_noise(height, width)[: case.cpu_batch]]
    paths = sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg", ".png", ".webp"))
    if not paths:
        raise UserError(
            f"No JPEG, PNG or WebP files under {folder}. Name a folder of photos, or none for synthetic ones."
        )
    images = []
    for index in range(case.cpu_batch):
        path = paths[index * len(paths) // case.cpu_batch]
        try:
            with Image.open(path) as file:
                image = file.convert("RGB")
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error}. Remove it, or name another folder.") from None
        if height == width:
            image = image.resize((width, height))
        image.thumbnail((width, width))
        images.append(image)
    return images


def pack(images: Sequence[Image.Image], device: str) -> Pool:
    pixels = np.concatenate([np.asarray(image).ravel() for image in images])
    sizes = torch.tensor([(image.height, image.width) for image in images], dtype=torch.int32)
    lengths = 3 * sizes.prod(dim=1)
    return Pool(torch.from_numpy(pixels).to(device), (lengths.cumsum(0) - lengths).to(device), sizes.to(device))


def measure_cpu(case: Case, images: Sequence[Image.Image], rounds: int) -> dict[str, float]:
    """Views per second of one core's time, from decoded images to a float32 batch, random draws included."""
    pool, rows = pack(images, "cpu"), torch.arange(len(images))

    epochs = itertools.count()

    def fused() -> Tensor:
        table = draw([case.view], pool.sizes.numpy(), rows.numpy(), (next(epochs),), case.size)
        return render(pool, rows, table, [case.view], size=case.size, mean=MEAN, std=STD, dtype=torch.float32)

    def stock(pillow_blur: bool) -> Callable[[], Tensor]:
        pipeline = torchvision_pipeline(case.view, MEAN, STD, case.size, pillow_blur=pillow_blur)
        return lambda: torch.stack([pipeline(image) for image in images])

    contenders = {"onward": fused, "torchvision": stock(False)}
    if case.view.blur:
        contenders["torchvision, Pillow's blur"] = stock(True)
    return {name: len(images) / seconds for name, seconds in seconds_on_one_core(contenders, rounds).items()}


def measure_gpu(case: Case, images: Sequence[Image.Image], calls: int = 20) -> dict[str, float]:
    """One `render` of `GPU_BATCH` bf16 views: the GPU's time, from a replayed graph, and the host's to launch it."""
    pool = pack([images[index % len(images)] for index in range(GPU_BATCH)], "cuda")  # no two share cached pixels
    rows = torch.arange(GPU_BATCH, device="cuda")
    table = draw([case.view], pool.sizes.cpu().numpy(), np.arange(GPU_BATCH), (0,), case.size).cuda()

    def launch() -> None:
        for _ in range(calls):
            render(pool, rows, table, [case.view], size=case.size, mean=MEAN, std=STD, dtype=torch.bfloat16)

    def launch_seconds() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        launch()
        return time.perf_counter() - start

    host = statistics.median(launch_seconds() for _ in range(7)) / calls
    device = graph_seconds(launch, 0.05) / calls
    return {"views_per_s": GPU_BATCH / device, "gpu_us": device * 1e6, "host_us": host * 1e6}


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="onward bench augment", description=__doc__)
    parser.add_argument("photos", nargs="?", type=Path, help="a folder of photos (default: synthetic images)")
    parser.add_argument("--rounds", type=int, default=5, help="batches timed on the CPU; the median counts")
    add_json_option(parser)
    args = parser.parse_args(argv)
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")

    gpu = machine()["gpu"]
    cases: list[dict[str, Any]] = []
    for case in CASES:
        images = source_images(case, args.photos)
        rates = measure_cpu(case, images, args.rounds)
        print(f"{case.name} at {case.size} px, views/s on one core")
        for name, rate in rates.items():
            gain = "" if name == "onward" else f"   onward is {rates['onward'] / rate:.1f} times as fast"
            print(f"  {name:28}{rate:12,.0f}{gain}")
        on_gpu = measure_gpu(case, images) if gpu else None
        if on_gpu:
            times = f"{GPU_BATCH} views take {on_gpu['gpu_us']:.0f} us, and {on_gpu['host_us']:.0f} us to launch"
            print(f"  onward on {gpu}: {on_gpu['views_per_s']:,.0f} views/s; {times}")
        cases.append({"view": case.name, "size": case.size, "views_per_s_per_core": rates, "gpu": on_gpu})
    write_json(args.json, {**machine(), "images": str(args.photos or "synthetic"), "cases": cases})
