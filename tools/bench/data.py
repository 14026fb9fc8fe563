"""`onward bench data`: conversion, and loading beside ImageFolder and DataLoader with the same views and cores."""

import argparse
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_sample_images
from torch import Tensor
from torch.utils.data import DataLoader, RandomSampler
from torchvision.datasets import ImageFolder

from ...data import Images, convert, hold, open_dataset
from ...data.decoding import BadImage, SourceSplit, refuse
from ...data.parallel import cores
from ...data.sources.files import Files
from ...errors import UserError
from ...kernels.augment import View, draw, render
from .augment import CASES, MEAN, STD
from .report import add_json_option, machine, write_json
from .stock_loaders import torchvision_pipeline
from .timing import median_of_rounds, peak_host_bytes

VIEWS = 2
GROWTH = 10
BATCHES_PER_CORE = 6


@dataclass(frozen=True)
class Case:
    name: str
    size: int
    batch: int
    images: int  # in the smaller conversion
    stand_in: tuple[int, int]  # the width and height of an image when no data is given

    @property
    def view(self) -> View:
        return next(case.view for case in CASES if case.size == self.size)


PHOTOS, CIFAR = Case("photos", 224, 32, 400, (480, 360)), Case("cifar", 32, 256, 4000, (32, 32))


def write_originals(case: Case, root: str | None, count: int, folder: Path) -> list[Path]:
    """`count` image files: the data's own, or else its images as PNG, or else crops of scikit-learn's two photos."""
    folder.mkdir()
    if root is None:
        photos, rng = load_sample_images().images, np.random.default_rng(0)
        for number in range(count):
            top, left = rng.integers(60), rng.integers(160)
            crop = Image.fromarray(photos[number % 2][top : top + 360, left : left + 480])
            crop.resize(case.stand_in).save(folder / f"{number}.jpg", quality=90)
        return sorted(folder.iterdir())
    split = open_dataset(root).train
    if not isinstance(split, SourceSplit):
        raise UserError(f"{root} holds shards, and conversion is part of the benchmark. Give the original images.")
    keys = split.keys[np.linspace(0, len(split) - 1, count).astype(int)]
    if isinstance(split.source, Files):
        return [Path(split.source.paths[key]).absolute() for key in keys]
    split.source.prepare(keys)
    for number, key in enumerate(keys):
        image = split.source.load(key)
        if isinstance(image, BadImage):
            refuse([image])
        else:
            image.save(folder / f"{number}.png")
    return sorted(folder.iterdir())


def link_folder(originals: list[Path], copies: int, root: Path) -> Path:
    """An image folder of links, with a class for each copy of the originals and one test image in each."""
    for copy in range(copies):
        for split in ("train", "val"):
            (root / split / str(copy)).mkdir(parents=True)
        for number, original in enumerate(originals):
            (root / "train" / str(copy) / f"{number}{original.suffix}").symlink_to(original)
        Image.new("RGB", (8, 8)).save(root / "val" / str(copy) / "0.png")
    return root


def time_conversion(source: Path, out: Path) -> dict[str, float]:
    """Call this in a new process, so that the peak memory is this conversion's."""
    from ...data.shards import writing  # noqa: F401 (loading FFCV takes the same seconds at any size)

    start, cpu_start = time.perf_counter(), sum(os.times()[:4])
    images = len(convert(source, out).train)
    seconds, cpu_seconds = time.perf_counter() - start, sum(os.times()[:4]) - cpu_start
    peak_mb = peak_host_bytes() / 1e6
    return {"images": images, "seconds": seconds, "busy_cores": cpu_seconds / seconds, "peak_mb": peak_mb}


def stock_views(pipeline: Callable[[Image.Image], Tensor], image: Image.Image) -> list[Tensor]:
    return [pipeline(image) for _ in range(VIEWS)]


def measure_loading(case: Case, folder: Path, shards: Path, device: torch.device, rounds: int) -> dict[str, float]:
    """Images per second, from the files to float32 views on the device."""
    steps = BATCHES_PER_CORE * cores()
    views = [case.view] * VIEWS

    def onward_epoch(images: Images) -> None:
        rows = np.random.default_rng().integers(len(images.sizes), size=(steps, case.batch))
        table = draw(views, images.sizes[rows.ravel()], np.arange(rows.size), (0,), case.size).to(device)
        for (pool, pool_rows), parameters in zip(images.batches(rows), table.split(case.batch), strict=True):
            render(pool, pool_rows, parameters, views, size=case.size, mean=MEAN, std=STD, dtype=torch.float32)

    def stock_epoch(loader: DataLoader) -> None:
        for batch, _labels in loader:
            for view in batch:
                view.to(device, non_blocking=True)

    def stock_loader(pillow_blur: bool) -> DataLoader:
        pipeline = torchvision_pipeline(case.view, MEAN, STD, case.size, pillow_blur=pillow_blur)
        images = ImageFolder(folder / "train", partial(stock_views, pipeline))
        sampler = RandomSampler(images, num_samples=steps * case.batch)
        pinned = device.type == "cuda"
        return DataLoader(
            images, case.batch, sampler=sampler, num_workers=cores(), pin_memory=pinned, persistent_workers=True
        )

    epochs = {"DataLoader": partial(stock_epoch, stock_loader(pillow_blur=False))}
    if case.view.blur:
        epochs["DataLoader, Pillow's blur"] = partial(stock_epoch, stock_loader(pillow_blur=True))
    split = open_dataset(shards).train
    with ExitStack() as held:
        held.callback(epochs.clear)  # ends the loaders' workers before anything else is timed
        for name, budget in (("onward, streamed", 0), ("onward, resident", 1 << 62)):
            epochs[name] = partial(onward_epoch, held.enter_context(hold(split, np.arange(len(split)), device, budget)))
        seconds = median_of_rounds(epochs, device.type, rounds)
    return {name: steps * case.batch / epoch_seconds for name, epoch_seconds in seconds.items()}


def measure(case: Case, root: str | None, count: int, device: torch.device, rounds: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        originals = write_originals(case, root, count, scratch / "originals")
        conversions = []
        for copies in (1, GROWTH):
            folder = link_folder(originals, copies, scratch / f"images-{copies}")
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                conversions.append(process.submit(time_conversion, folder, scratch / f"shards-{copies}").result())
        loading = measure_loading(case, scratch / "images-1", scratch / "shards-1", device, rounds)
    return {"name": case.name, "data": root or "stand-in crops", "conversions": conversions, "images_per_s": loading}


def show(case: Case, result: dict[str, Any]) -> None:
    print(f"{case.name} ({result['data']})")
    for run in result["conversions"]:
        print(
            f"  convert {run['images']:7,} images: {run['seconds']:6.2f} s, "
            f"{run['images'] / run['seconds']:7,.0f} images/s, "
            f"{run['busy_cores']:.1f} cores busy, peak {run['peak_mb']:,.0f} MB"
        )
    rates = result["images_per_s"]
    fastest_stock = max(rate for name, rate in rates.items() if name.startswith("DataLoader"))
    print(f"  load {VIEWS} strong views at {case.size} px, images/s:")
    for name, rate in rates.items():
        gain = f"   {rate / fastest_stock:.1f} times the best DataLoader" if name.startswith("onward") else ""
        print(f"    {name:28}{rate:10,.0f}{gain}", flush=True)


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="onward bench data", description=__doc__)
    parser.add_argument("--photos", metavar="ROOT", help="an unconverted data set of photos, for 224 px views")
    parser.add_argument("--cifar", metavar="ROOT", help="an unconverted CIFAR, such as cifar100, for 32 px views")
    parser.add_argument(
        "--images", type=int, help=f"in the smaller conversion (default: {PHOTOS.images}, {CIFAR.images})"
    )
    parser.add_argument("--rounds", type=int, default=3, help="epochs timed; the median counts")
    add_json_option(parser)
    args = parser.parse_args(argv)
    if args.rounds < 1 or (args.images is not None and args.images < 1):
        parser.error("--rounds and --images must be at least 1")

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    print(f"{cores()} cores, views built on {machine()['gpu'] or 'cpu'}")
    results = []
    for case, root in ((PHOTOS, args.photos), (CIFAR, args.cifar)):
        if root or not (args.photos or args.cifar):
            results.append(measure(case, root, args.images or case.images, device, args.rounds))
            show(case, results[-1])
    write_json(args.json, {**machine(), "cases": results})
