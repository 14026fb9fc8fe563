"""Work on all cores: processes for Python-bound work, threads for decoders that release the GIL."""

import gc
import multiprocessing
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

import joblib
import torch
from torch.utils.data import DataLoader

from ..runtime.progress import progress_bar

T = TypeVar("T")

PROBE_SECONDS = 0.1
CHUNK_SECONDS = 0.05


def local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


@cache
def cores() -> int:
    """This rank's share of the cores that the affinity mask and the container's quota allow."""
    return max(1, joblib.cpu_count() // local_ranks())


@cache
def threads() -> ThreadPoolExecutor:
    """One pool for the whole process: FFCV never frees the JPEG decoder that it makes for each new thread."""
    return ThreadPoolExecutor(cores(), thread_name_prefix="onward-decode")


os.register_at_fork(after_in_child=threads.cache_clear)


def map_on_cores(function: Callable[[int], T], items: Sequence[int], title: str, delay: float = 2) -> Iterator[T]:
    """`map` in forked workers, in order and in bounded memory. A dead worker raises.

    A progress bar appears after `delay` seconds.
    """
    with progress_bar(title, len(items), delay_s=delay) as progress:
        for result in _map(function, items):
            progress.update()
            yield result


def _map(function: Callable[[int], T], items: Sequence[int]) -> Iterator[T]:
    # The first items run here. A small job then needs no fork, and a large one learns how many items make a chunk.
    yield from map(function, items[:1])  # off the clock: it pays for lazy imports, such as Pillow's plug-ins
    done, deadline = 1, time.perf_counter() + PROBE_SECONDS
    while done < len(items) and (cores() == 1 or time.perf_counter() < deadline):
        yield function(items[done])
        done += 1
    if done >= len(items):
        return
    chunk = max(1, round(done * CHUNK_SECONDS / PROBE_SECONDS))
    loader: DataLoader = DataLoader(
        items[done:],  # type: ignore[arg-type]
        batch_size=chunk,
        collate_fn=lambda batch: [function(item) for item in batch],
        num_workers=min(cores(), -(-(len(items) - done) // chunk)),
        worker_init_fn=_exit_with_parent,
        multiprocessing_context="fork",
        generator=torch.Generator(),  # or it would draw from the global one, and change the run
    )
    # A worker's garbage collector must not free the parent's CUDA tensors: CUDA aborts in a forked process.
    gc.freeze()
    try:
        chunks = iter(loader)
    finally:
        gc.unfreeze()
    for results in chunks:
        yield from results


def _exit_with_parent(_worker: int) -> None:
    """A worker that is writing to a full pipe would outlive a killed parent for ever."""

    def watch(parent: Any) -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, args=(multiprocessing.parent_process(),), daemon=True).start()
