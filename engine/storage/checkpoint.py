"""Everything that a run needs to go on exactly where it stopped, on any number of ranks."""

import io
import math
import time
import zipfile
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from .. import ranks
from ..errors import UserError
from ..runtime.files import replacing
from ..runtime.progress import log
from ..runtime.signals import Stopped, StopSignals
from .migrations import migrated_checkpoint
from .state import Snapshot

FORMAT = 2
STEPS_BETWEEN_VOTES = 8

# By the parameter's name or, from format 1, by its position in the phase.
OptimizerState = dict[str | int, dict[str, Tensor]]


@dataclass(frozen=True)
class PhaseState:
    """What training has done in one phase."""

    steps: int
    changed: dict[str, Tensor]  # the method's tensors that differ from those at the phase's start
    optimizer: OptimizerState = field(default_factory=dict)
    totals: dict[str, Tensor] = field(default_factory=dict)
    scaler: dict[str, Any] = field(default_factory=dict)
    samples: Tensor | None = None  # only from format 1, as is the next
    remembered: Tensor | None = None


@dataclass
class RunState:
    """To resume, the method is set to `start`, and its code for the task runs again with `phases` in place of training.

    So its local variables come back too. No tensor here is ever changed in place.
    """

    task: int = 0
    metrics: list[dict[str, Any]] = field(default_factory=list)  # a row for each epoch
    results: list[dict[str, Any]] = field(default_factory=list)  # one for each finished task
    kept_optimizer: OptimizerState = field(default_factory=dict)
    kept_for_evaluation: dict[str, Tensor] = field(default_factory=dict)
    start: Snapshot | None = None  # the method before the task
    phases: list[PhaseState] = field(default_factory=list)

    def content(self) -> dict[str, Any]:
        """Unaffected by later changes to the state."""
        nested = {"start": self.start and vars(self.start), "phases": [vars(phase) for phase in self.phases]}
        return {name: copy(value) for name, value in vars(self).items()} | nested

    @classmethod
    def of(cls, content: dict[str, Any]) -> Self:
        start, phases = Snapshot(**content["start"]), [PhaseState(**phase) for phase in content["phases"]]
        return replace(cls(**content), start=start, phases=phases)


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
        self.kept_apart: set[str] = set()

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
            self.writing = self.writer.submit(self.write, self.folder, {"format": FORMAT, **state.content()})

    def write(self, folder: Path, content: dict[str, Any]) -> None:
        """What evaluation keeps grows with the tasks and never changes, so each tensor is written once, by itself."""
        older, kept = self.paths(), content["kept_for_evaluation"]
        for name in kept.keys() - self.kept_apart:
            write_whole(kept_path(folder, name), {"format": FORMAT, "tensor": kept[name]})
            self.kept_apart.add(name)
        content |= {"kept_for_evaluation": {}, "kept_apart": [*kept]}
        write_whole(folder / f"{int(older[0].stem) + 1 if older else 1:06}.pt", content)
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
        return ranks.on_first(self.read_newest) or self.head_start()

    def read_newest(self) -> RunState | None:
        for path in self.paths():
            content = read_if_whole(path)
            if content is None:
                log.warning("The checkpoint %s is damaged; going on from an earlier point.", path)
                path.replace(path.with_suffix(".damaged"))
            elif (version := content.pop("format")) > FORMAT:
                raise UserError(f"{path} was written by a newer Onward: upgrade to go on with this run")
            else:
                content["kept_for_evaluation"] |= {
                    n: kept_tensor(path.parent, n) for n in content.pop("kept_apart", ())
                }
                return RunState.of(migrated_checkpoint(content) if version == 1 else content)
        return None


def kept_path(folder: Path, name: str) -> Path:
    return folder / f"kept-{name}.tensor"


def kept_tensor(folder: Path, name: str) -> Tensor:
    """Both checkpoints need it, so its loss must not be taken for damage to them."""
    path = kept_path(folder, name)
    if not (path.exists() and (content := read_if_whole(path))):
        raise UserError(
            f"{path} is {'damaged' if path.exists() else 'missing'}, and it held an earlier task's features: put it "
            f"back, or delete {folder} to train from the start"
        )
    return content["tensor"]


def write_whole(path: Path, content: dict[str, Any]) -> None:
    serialised = io.BytesIO()  # torch.save would report a full disk as an unreadable RuntimeError
    torch.save(content, serialised)
    with replacing(path) as file:
        file.write(serialised.getbuffer())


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
