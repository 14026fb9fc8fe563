"""A task's images, ready for the device: resident when they fit, streamed when they do not."""

import logging
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cache
from itertools import chain
from typing import Self
from weakref import WeakSet

import numpy as np
import psutil
import torch
from torch import Tensor

from ..kernels.augment.pool import Pool
from .dataset import Split
from .parallel import cores, local_ranks, threads

logger = logging.getLogger("onward")

# The other half is for activations, which are not yet allocated when the first task is loaded.
FREE_MEMORY_SHARE = 0.5
UPLOAD_BYTES = 128 << 20
BATCHES_AHEAD = 2


def hold(split: Split, samples: np.ndarray, device: torch.device, budget_bytes: int | None = None) -> "Images":
    """Make these samples of a split available on a device, for the length of a `with` block.

    They stay on the device if their pixels fit in `budget_bytes`, by default half of its free memory.
    """
    samples = np.asarray(samples, np.int64)
    sizes = split.measure(samples)
    needed = int(byte_counts(sizes).sum())
    if budget_bytes is None:
        budget_bytes = int(FREE_MEMORY_SHARE * free_bytes(device))
    fits = needed <= budget_bytes
    logger.info(
        f"{'Keeping' if fits else 'Streaming'} {len(samples):,} images {'on' if fits else 'to'} {device}: "
        f"{needed / 1e9:.3g} GB decoded, with a budget of {budget_bytes / 1e9:.3g} GB."
    )
    return (Resident if fits else Streamed)(split, samples, sizes, device)


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return psutil.virtual_memory().available // local_ranks()
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)  # the last task's pool, for one
    return torch.cuda.mem_get_info(device)[0] + cached


class Images(ABC):
    """Samples of a split on their way to a device. `sizes` holds each one's (height, width)."""

    def __init__(self, split: Split, samples: np.ndarray, sizes: np.ndarray, device: torch.device) -> None:
        self.split, self.samples, self.sizes, self.device = split, samples, sizes, device

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    def batches(self, rows: np.ndarray) -> Iterator[tuple[Pool, Tensor]]:
        """For each step of `rows` (steps, batch), which are positions in `samples`: a pool and its rows.

        A pair is valid for work put on the current stream until the next is asked for.
        """
        rows = np.asarray(rows, np.int64)
        if rows.size and not 0 <= rows.min() <= rows.max() < len(self.samples):  # the kernels do not check
            raise IndexError(f"rows must be positions among the {len(self.samples)} held samples")
        return self._batches(rows) if rows.size else iter(())

    @abstractmethod
    def _batches(self, rows: np.ndarray) -> Iterator[tuple[Pool, Tensor]]: ...

    @abstractmethod
    def close(self) -> None: ...

    def _host_buffer(self, length: int) -> Tensor:
        return torch.empty(length, dtype=torch.uint8, pin_memory=self.device.type == "cuda")

    def _upload(self, values: np.ndarray) -> Tensor:
        tensor = torch.tensor(np.ascontiguousarray(values))
        return (tensor.pin_memory() if self.device.type == "cuda" else tensor).to(self.device, non_blocking=True)

    def _start_decoding(self, rows: np.ndarray, offsets: np.ndarray, pixels: Tensor) -> list[Future[None]]:
        parts = min(len(rows), 2 * cores())
        shares = zip(np.array_split(self.samples[rows], parts), np.array_split(offsets, parts), strict=True)
        return [threads().submit(self.split.read, *share, pixels.numpy()) for share in shares]


class Resident(Images):
    """Decoded once into one pool on the device."""

    def __init__(self, split: Split, samples: np.ndarray, sizes: np.ndarray, device: torch.device) -> None:
        super().__init__(split, samples, sizes, device)
        offsets, counts = packed_offsets(sizes), byte_counts(sizes)
        pixels = torch.empty(int(counts.sum()), dtype=torch.uint8, device=device)
        # A piece at a time, so that the host never needs room for the whole pool.
        boundaries = np.flatnonzero(np.diff(offsets // UPLOAD_BYTES)) + 1
        for rows in np.split(np.arange(len(samples)), boundaries) if len(samples) else ():
            piece = pixels[offsets[rows[0]] : offsets[rows[-1]] + counts[rows[-1]]]
            host = piece if device.type == "cpu" else self._host_buffer(len(piece))
            finish(self._start_decoding(rows, offsets[rows] - offsets[rows[0]], host))
            piece.copy_(host)
        self.pool = Pool(pixels, self._upload(offsets), self._upload(sizes))

    def _batches(self, rows: np.ndarray) -> Iterator[tuple[Pool, Tensor]]:
        for step_rows in self._upload(rows):
            yield self.pool, step_rows

    def close(self) -> None:
        vars(self).pop("pool", None)


class Streamed(Images):
    """Decoded a batch at a time, a few steps ahead, into a pool that holds just that batch."""

    def __init__(self, split: Split, samples: np.ndarray, sizes: np.ndarray, device: torch.device) -> None:
        super().__init__(split, samples, sizes, device)
        self.epochs: WeakSet[Generator[tuple[Pool, Tensor], None, None]] = WeakSet()

    def _batches(self, rows: np.ndarray) -> Iterator[tuple[Pool, Tensor]]:
        epoch = self._stream(rows)
        self.epochs.add(epoch)
        return epoch

    def _stream(self, rows: np.ndarray) -> Generator[tuple[Pool, Tensor], None, None]:
        sizes = self.sizes[rows]
        offsets, lengths = packed_offsets(sizes), byte_counts(sizes).sum(axis=1).tolist()
        device_offsets, device_sizes = self._upload(offsets), self._upload(sizes)
        pool_rows = torch.arange(rows.shape[1], device=self.device)
        # Beside the batches being decoded, one is in use and one may still be on its way to the device.
        slots = [self._slot(max(lengths)) for _ in range(min(len(rows), BATCHES_AHEAD + 2))]
        decoding: deque[list[Future[None]]] = deque()
        try:
            for step in range(len(rows)):
                for ahead in range(step + len(decoding), min(step + BATCHES_AHEAD + 1, len(rows))):
                    host = slots[ahead % len(slots)].writable()
                    decoding.append(self._start_decoding(rows[ahead], offsets[ahead], host))
                finish(decoding.popleft())
                with slots[step % len(slots)].on_device(lengths[step]) as pixels:
                    yield Pool(pixels, device_offsets[step], device_sizes[step]), pool_rows
        finally:
            for future in chain.from_iterable(decoding):
                future.cancel()

    def _slot(self, length: int) -> "Slot":
        return (CudaSlot if self.device.type == "cuda" else Slot)(self._host_buffer(length), self.device)

    def close(self) -> None:
        for epoch in list(self.epochs):
            epoch.close()


class Slot:
    """The buffer of one streamed batch."""

    def __init__(self, host: Tensor, device: torch.device) -> None:
        self.host, self.device = host, device

    def writable(self) -> Tensor:
        return self.host

    @contextmanager
    def on_device(self, length: int) -> Iterator[Tensor]:
        yield self.host.to(self.device)


class CudaSlot(Slot):
    """A pinned buffer and its twin on the device, copied on a side stream while earlier steps run.

    Only the consumer's thread calls CUDA: a call from a decoding thread would break a graph capture.
    """

    def __init__(self, host: Tensor, device: torch.device) -> None:
        super().__init__(host, device)
        self.pixels = torch.empty_like(host, device=device)
        self.copied = torch.cuda.Event()
        # The allocator may have handed out memory that queued work still reads.
        self.consumed = torch.cuda.current_stream(device).record_event()

    def writable(self) -> Tensor:
        # This copy was queued two steps ago. Waiting for it keeps the host from running far ahead, and never
        # leaves the device without work.
        self.copied.synchronize()
        return self.host

    @contextmanager
    def on_device(self, length: int) -> Iterator[Tensor]:
        side = copy_stream(self.pixels.device)
        side.wait_event(self.consumed)
        with torch.cuda.stream(side):
            self.pixels[:length].copy_(self.host[:length], non_blocking=True)
        self.copied.record(side)
        torch.cuda.current_stream(self.device).wait_event(self.copied)
        yield self.pixels
        self.consumed.record(torch.cuda.current_stream(self.device))


@cache
def copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def finish(futures: list[Future[None]]) -> None:
    """Wait for decoding threads, and raise what they raised."""
    for future in futures:
        future.result()


def byte_counts(sizes: np.ndarray) -> np.ndarray:
    return 3 * sizes.prod(axis=-1, dtype=np.int64)


def packed_offsets(sizes: np.ndarray) -> np.ndarray:
    counts = byte_counts(sizes)
    return counts.cumsum(axis=-1) - counts
