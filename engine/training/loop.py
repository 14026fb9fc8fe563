"""The training loop. It runs any phase of any method."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from .. import ranks
from ..errors import Diverged
from ..methods.base import Method, Phase, Task
from ..models.norm import per_rank_statistics
from ..runtime.hardware import Hardware
from ..runtime.progress import progress_bar
from ..storage.checkpoint import Checkpoints, PhaseState, RunState
from .contract import Contract
from .cuda_graph import Graphed
from .feed import Feed
from .optimizer import learning_rate, set_learning_rate
from .step import Step, prepared_step


class Trainer:
    def __init__(self, method: Method, hardware: Hardware, checkpoints: Checkpoints) -> None:
        self.recipe, self.method, self.hardware, self.checkpoints = method.recipe, method, hardware, checkpoints
        self.after_epoch: Callable[[int], dict[str, float]] = lambda epoch: {}  # further metrics
        self.on_row: Callable[[RunState], None] = lambda state: None  # once an epoch's row is in the state
        self.contract = Contract(method, hardware)
        self.state = checkpoints.load() or RunState()

    def learn(self, task: Task, feed: Feed) -> None:
        """Train the task's phases.

        To resume, the method's code runs again up to the interrupted phase, with no training, and the checkpoint then
        replaces all that it did.
        """
        resumed, self.state.phase = self.state.phase, None
        if resumed:
            resumed.restore(self.method, task.labels)
        for index, phase in enumerate(self.method.phases(task)):
            if resumed is None or index > resumed.index:
                self.fit(phase, feed, index)
            elif index == resumed.index:
                resumed.restore(self.method, task.labels)
                self.fit(replace(phase, samples=resumed.samples.numpy()), feed, index, resumed)

    def fit(self, phase: Phase, feed: Feed, index: int, resumed: PhaseState | None = None) -> None:
        self.contract.check(phase, feed)
        options = phase.optimization
        steps = options.steps_per_epoch(len(phase.samples))
        done = resumed.steps if resumed else 0
        keeps_momentum = self.recipe.train.keep_momentum and index == 0
        title = f"task {self.state.task + 1} {phase.name}"

        def batches(epoch: int) -> Iterator[tuple[Tensor, Tensor]]:
            key = self.recipe.seed, self.state.task, index, epoch
            return feed.epoch(phase, self.method.remembered(), key, done % steps)

        def save() -> None:
            state = PhaseState.of(self.method, phase, step, index, done)
            # A diverged run must not replace a good checkpoint, and the weights go wrong a step before the loss.
            self.require_finite(phase, state.totals)
            self.require_finite(phase, {"the weights": torch.stack([p.detach().sum() for p in phase.parameters]).sum()})
            self.checkpoints.save(replace(self.state, phase=state))

        with (
            prepared_step(self.method, phase, self.hardware) as step,
            progress_bar(title, options.epochs * steps * options.batch_size, done * options.batch_size) as progress,
            self.checkpoints.signals.deferred(),
        ):
            if resumed:
                resumed.restore_step(step)
            elif keeps_momentum and self.state.kept_momentum:
                step.set_momentum(self.state.kept_momentum)
            run = Graphed(step) if self.hardware.cuda_graph else step
            upcoming = batches(done // steps)
            for epoch in range(done // steps, options.epochs):
                started, done_before = time.perf_counter(), done
                set_learning_rate(step.optimizer, learning_rate(options, epoch))
                for images, labels in upcoming:
                    if self.checkpoints.due(done):
                        save()
                    run(images, labels)
                    done += 1
                    progress.update(options.batch_size)
                if epoch + 1 < options.epochs:
                    upcoming = batches(epoch + 1)  # while the device is still at work
                terms = self.mean_terms(step, phase, steps)  # the epoch's one wait for the device
                torch._foreach_zero_(list(step.totals.values()))
                ranks.copy_from_first(per_rank_statistics(self.method))
                images_per_s = (done - done_before) * options.batch_size / (time.perf_counter() - started)
                row = {"task": self.state.task, "phase": phase.name, "epoch": epoch, "images_per_s": images_per_s}
                self.state.metrics.append(
                    {**row, "lr": learning_rate(options, epoch), **terms, **self.after_epoch(epoch)}
                )
                self.on_row(self.state)
                progress.set_postfix(loss=f"{terms['loss']:.3f}", refresh=False)
            if keeps_momentum:
                self.state.kept_momentum = step.momentum()
            save()

    def mean_terms(self, step: Step, phase: Phase, steps: int) -> dict[str, float]:
        terms = dict(zip(step.totals, (ranks.mean(torch.stack([*step.totals.values()])) / steps).tolist(), strict=True))
        self.require_finite(phase, terms)
        return terms

    def require_finite(self, phase: Phase, values: Mapping[str, Tensor | float]) -> None:
        if broken := [name for name, value in values.items() if not math.isfinite(value)]:
            raise Diverged(
                f"training diverged in task {self.state.task + 1} ({phase.name}): {', '.join(broken)} stopped being "
                "finite. The last good checkpoint is kept. Try a lower learning rate or loss weight, in another `out`."
            )
