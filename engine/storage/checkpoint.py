"""Everything that a run needs to go on exactly where it stopped, on any number of ranks."""

import io
import math
import time
import zipfile
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .. import ranks
from ..errors import UserError
from ..methods.base import Method, Phase
from ..runtime.files import replacing
from ..runtime.progress import log
from ..runtime.signals import Stopped, StopSignals
from ..training.step import Step

FORMAT = 1
STEPS_BETWEEN_VOTES = 8


@dataclass
class PhaseState:
    index: int
    steps: int
    samples: Tensor
    tensors: dict[str, Tensor]  # the method's parameters and all its buffers, teachers included
    remembered: Tensor
    momentum: list[Tensor]
    totals: dict[str, Tensor]
    scaler: dict[str, Any]

    @classmethod
    def of(cls, method: Method, phase: Phase, step: Step, index: int, steps: int) -> Self:
        samples, remembered = torch.from_numpy(phase.samples), torch.from_numpy(method.remembered())
        totals = {name: ranks.mean(total) for name, total in step.totals.items()}
        return cls(
            index, steps, samples, tensors_of(method), remembered, step.momentum(), totals, step.scaler.state_dict()
        )

    def restore(self, method: Method, labels: np.ndarray) -> None:
        for name, tensor in tensors_of(method).items():
            tensor.copy_(self.tensors[name])
        method.remember(self.remembered.numpy(), labels[self.remembered.numpy()])

    def restore_step(self, step: Step) -> None:
        step.set_momentum(self.momentum)
        step.totals = {name: total.to(step.hardware.device, copy=True) for name, total in self.totals.items()}
        if self.scaler:
            step.scaler.load_state_dict(self.scaler)


@dataclass
class RunState:
    task: int = 0
    metrics: list[dict[str, Any]] = field(default_factory=list)  # a row for each epoch
    results: list[dict[str, Any]] = field(default_factory=list)  # one for each finished task
    kept_momentum: list[Tensor] = field(default_factory=list)
    kept_for_evaluation: dict[str, Tensor] = field(default_factory=dict)
    phase: PhaseState | None = None


def tensors_of(method: Method) -> dict[str, Tensor]:
    return {name: tensor.detach() for name, tensor in (*method.named_parameters(), *method.named_buffers())}


class Checkpoints:
    """The two newest checkpoints in a folder. Rank 0 writes them, beside training. With no folder there are none.

    `head_start` gives the state to go on from while the folder has no checkpoint.
    """

    def __init__(
        self,
        folder: Path | None = None,
        interval_s: float = math.inf,
        head_start: Callable[[], RunState | None] = lambda: None,
    ) -> None:
        self.folder, self.interval_s, self.head_start = folder, interval_s, head_start
        self.signals = StopSignals()
        self.saved_at = time.monotonic()
        self.writer = ThreadPoolExecutor(1)
        self.writing: Future[None] | None = None

    @contextmanager
    def active(self) -> Iterator[Self]:
        with self.signals.handled(), self.writer:
            yield self
            ranks.on_first(self.wait)

    def due(self, step: int) -> bool:
        failed = self.writing and self.writing.done() and self.writing.exception()  # `save` reports it
        due = bool(self.signals.received or failed) or time.monotonic() - self.saved_at >= self.interval_s
        if ranks.count() == 1:
            return due
        return step % STEPS_BETWEEN_VOTES == 0 and bool(ranks.largest(due))

    def save(self, state: RunState) -> None:
        """Start writing `state`. If any rank has been told to stop, finish writing and stop."""
        ranks.on_first(lambda: self.start_writing(state))
        self.saved_at = time.monotonic()
        if number := ranks.largest(self.signals.received):
            ranks.on_first(self.wait)
            log.info("Stopped and saved. The same command goes on from here.")
            raise Stopped(number)

    def start_writing(self, state: RunState) -> None:
        if self.folder:
            self.wait()
            content = {"format": FORMAT, **vars(state), "phase": vars(state.phase)}
            copied = tree_map_only(Tensor, lambda tensor: tensor.to("cpu", copy=True), content)
            self.writing = self.writer.submit(self.write, self.folder, copied)

    def write(self, folder: Path, content: dict[str, Any]) -> None:
        older = self.paths()
        serialised = io.BytesIO()  # torch.save would report a full disk as an unreadable RuntimeError
        torch.save(content, serialised)
        with replacing(folder / f"{int(older[0].stem) + 1 if older else 1:06}.pt") as file:
            file.write(serialised.getbuffer())
        for path in older[1:]:
            path.unlink()

    def wait(self) -> None:
        if self.writing:
            self.writing.result()

    def paths(self) -> list[Path]:
        """Newest first."""
        return sorted(self.folder.glob("[0-9]" * 6 + ".pt"), reverse=True) if self.folder else []

    def load(self) -> RunState | None:
        # On the first rank, as the other nodes need not see the folder.
        return ranks.on_first(lambda: self.read_newest() or self.head_start())

    def read_newest(self) -> RunState | None:
        for path in self.paths():
            content = read_if_whole(path)
            if content is None:
                log.warning("The checkpoint %s is damaged; going on from an earlier point.", path)
                path.replace(path.with_suffix(".damaged"))
            elif content.pop("format") > FORMAT:
                raise UserError(f"{path} was written by a newer Onward: upgrade to go on with this run")
            else:
                return RunState(phase=PhaseState(**content.pop("phase")), **content)
        return None


def read_if_whole(path: Path) -> dict[str, Any] | None:
    try:
        stored = path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    try:
        with zipfile.ZipFile(io.BytesIO(stored)) as archive:  # torch.load does not check the checksums
            if archive.testzip():
                return None
        content = torch.load(io.BytesIO(stored), weights_only=True)
    except Exception:  # damage to the archive's headers raises errors of many kinds
        return None
    return content if isinstance(content, dict) and "format" in content else None
