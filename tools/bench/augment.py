"""`onward bench augment`: the strong view, fused, beside torchvision's pipeline on PIL images."""

import argparse
import dataclasses
import json
import platform
import random
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageFilter
from torch import Tensor
from torchvision import transforms

from ...errors import UserError
from ...kernels.augment import Pool, View, draw, render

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
    view: View
    size: int
    source: tuple[int, int]  # a synthetic image's height and width
    cpu_batch: int


CASES = (Case(STRONG, 32, (32, 32), 256), Case(dataclasses.replace(STRONG, blur=0.5), 224, (300, 400), 32))


def torchvision_pipeline(
    view: View, mean: Sequence[float], std: Sequence[float], size: int = 224, *, pillow_blur: bool = False
) -> Callable[[Image.Image], Tensor]:
    """The stock transform from a PIL image to `view`. `pillow_blur` swaps in Pillow's faster, approximate blur."""
    interpolation = transforms.InterpolationMode(view.interpolation)
    if view.crop == "resized":
        steps = [transforms.RandomResizedCrop(size, (view.min_area, 1.0), interpolation=interpolation)]
    else:
        steps = [transforms.Resize(round(size / view.center_fraction), interpolation), transforms.CenterCrop(size)]
    if view.crop == "pad":
        steps.append(transforms.RandomCrop(size, view.padding))
    jitter = transforms.ColorJitter(view.brightness, view.contrast, view.saturation, view.hue)
    blur = PillowBlur(view.blur_sigma) if pillow_blur else transforms.GaussianBlur(view.blur_window, view.blur_sigma)
    optional = (
        transforms.RandomHorizontalFlip(view.flip),
        transforms.RandomApply([jitter], view.jitter),
        transforms.RandomGrayscale(view.grayscale),
        transforms.RandomApply([blur], view.blur),
        transforms.RandomSolarize(128, view.solarize),
    )
    steps += [step for step in optional if step.p > 0]
    return transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(mean, std)])


@dataclasses.dataclass(frozen=True)
class PillowBlur:
    sigma: tuple[float, float]

    def __call__(self, image: Image.Image) -> Image.Image:
        return image.filter(ImageFilter.GaussianBlur(random.uniform(*self.sigma)))


def source_images(case: Case, folder: Path | None) -> list[Image.Image]:
    """Smooth noise, or the folder's photos: squeezed to a square source's shape, else capped at its longer side."""
    height, width = case.source
    if folder is None:
        noise = np.random.default_rng(0).integers(0, 256, (case.cpu_batch, height // 4, width // 4, 3), dtype=np.uint8)
        return [Image.fromarray(image).resize((width, height)) for image in noise]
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

    def fused(epoch: int) -> Tensor:
        table = draw([case.view], pool.sizes.numpy(), rows.numpy(), (epoch,), case.size)
        return render(pool, rows, table, [case.view], size=case.size, mean=MEAN, std=STD, dtype=torch.float32)

    def stock(pillow_blur: bool) -> Callable[[int], Tensor]:
        pipeline = torchvision_pipeline(case.view, MEAN, STD, case.size, pillow_blur=pillow_blur)
        return lambda epoch: torch.stack([pipeline(image) for image in images])

    contenders = {"onward": fused, "torchvision": stock(False)}
    if case.view.blur:
        contenders["torchvision, Pillow's blur"] = stock(True)
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        for epoch in range(1 + rounds):  # interleaved, so that a busy machine slows all alike
            for name, contender in contenders.items():
                start = time.thread_time()
                contender(epoch)
                seconds[name].append(time.thread_time() - start)
    finally:
        torch.set_num_threads(threads)
    return {name: len(images) / statistics.median(times[1:]) for name, times in seconds.items()}  # [0] warms up


def measure_gpu(case: Case, images: Sequence[Image.Image], calls: int = 20) -> dict[str, float]:
    """One `render` of `GPU_BATCH` bf16 views: the GPU's time, from a replayed graph, and the host's to launch it."""
    pool = pack([images[index % len(images)] for index in range(GPU_BATCH)], "cuda")  # no two share cached pixels
    rows = torch.arange(GPU_BATCH, device="cuda")
    table = draw([case.view], pool.sizes.cpu().numpy(), np.arange(GPU_BATCH), (0,), case.size).cuda()

    def launch() -> None:
        for _ in range(calls):
            render(pool, rows, table, [case.view], size=case.size, mean=MEAN, std=STD, dtype=torch.bfloat16)

    def median_seconds(work: Callable[[], object]) -> float:
        seconds = []
        for _ in range(7):
            torch.cuda.synchronize()
            start = time.perf_counter()
            work()
            seconds.append((time.perf_counter() - start) / calls)
        return statistics.median(seconds)

    host = median_seconds(launch)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        launch()

    def replay() -> None:
        graph.replay()
        torch.cuda.synchronize()

    device = median_seconds(replay)
    return {"views_per_s": GPU_BATCH / device, "gpu_us": device * 1e6, "host_us": host * 1e6}


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="onward bench augment", description=__doc__)
    parser.add_argument("photos", nargs="?", type=Path, help="a folder of photos (default: synthetic images)")
    parser.add_argument("--rounds", type=int, default=5, help="batches timed on the CPU; the median counts")
    parser.add_argument("--json", type=Path, metavar="PATH", help="also write the figures here")
    args = parser.parse_args(argv)
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if args.json and not args.json.parent.is_dir():
        parser.error(f"--json: the folder {args.json.parent} does not exist")

    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    cases: list[dict[str, Any]] = []
    for case in CASES:
        images = source_images(case, args.photos)
        rates = measure_cpu(case, images, args.rounds)
        print(f"Strong view at {case.size} px, views/s on one core")
        for name, rate in rates.items():
            gain = "" if name == "onward" else f"   onward is {rates['onward'] / rate:.1f} times as fast"
            print(f"  {name:28}{rate:12,.0f}{gain}")
        on_gpu = measure_gpu(case, images) if gpu else None
        if on_gpu:
            times = f"{GPU_BATCH} views take {on_gpu['gpu_us']:.0f} us, and {on_gpu['host_us']:.0f} us to launch"
            print(f"  onward on {gpu}: {on_gpu['views_per_s']:,.0f} views/s; {times}")
        cases.append({"size": case.size, "views_per_s_per_core": rates, "gpu": on_gpu})
    if args.json:
        setting = {"cpu": platform.machine(), "gpu": gpu, "torch": torch.__version__}
        report = {**setting, "images": str(args.photos or "synthetic"), "cases": cases}
        args.json.write_text(json.dumps(report, indent=2) + "\n")
