"""The training loop. It runs any phase of any method."""

import math
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from .. import ranks
from ..errors import Diverged
from ..loading.building import adopt_layers
from ..methods.phase import Phase
from ..methods.task import Task
from ..models.norm import per_rank_statistics
from ..runtime.candidates import InUse
from ..runtime.hardware import Hardware
from ..runtime.progress import progress_bar
from ..runtime.seeding import seed_of, seed_torch, seeded
from ..runtime.turns import give_way
from ..storage.checkpoint import Checkpoints, PhaseState, RunState
from ..storage.state import MethodState, on_host, overlay
from .contract import check_form, try_step
from .cuda_graph import Graphed
from .engines import prepared_step
from .feed import Batch, Feed, made_ahead
from .optimizer import learning_rate, set_learning_rate, with_recipe_groups
from .step import Step

SHOWN = "loss", "spread", "effective_rank", "online_knn", "online_accuracy"  # beside the progress bar


@dataclass
class Trainer:
    method_state: MethodState
    hardware: Hardware
    checkpoints: Checkpoints = field(default_factory=Checkpoints)
    state: RunState = field(default_factory=RunState)
    after_epoch: Callable[[int, int, Feed], dict[str, float]] = lambda task, epoch, feed: {}  # further metrics
    on_row: Callable[[RunState], None] = lambda state: None  # once an epoch's row is in the state

    def __post_init__(self) -> None:
        self.method, self.recipe = self.method_state.method, self.method_state.method.recipe
        self.trained: set[nn.Parameter] = set()  # in the present task

    def learn(self, task: Task, feed: Feed) -> None:
        """Train the task's phases, or what the state leaves of them."""
        self.trained = set()
        for index, phase in enumerate(self.phases(task, feed)):
            self.trained |= {*phase.trained}
            phase, before = self.catch_up(phase, task, index)
            total, done = phase.optimization.epochs * phase.steps_per_epoch, self.steps_done(index)
            if done >= total:
                continue
            if self.recipe.has_foreign_code:
                try_step(self.method_state, phase, feed, self.hardware)
            title, batch = f"task {self.state.task + 1} {phase.name}", phase.batch_size
            with (
                progress_bar(title, total * batch, done * batch) as progress,
                closing(self.steps(phase, feed, index, before)) as steps,
            ):
                for row in steps:
                    progress.update(batch)
                    if row:
                        progress.set_postfix({name: f"{row[name]:.3f}" for name in SHOWN if name in row}, refresh=False)

    def phases(self, task: Task, feed: Feed) -> Iterator[Phase]:
        """The method's own code runs alike on all ranks, so to it each rank is alone."""
        with ranks.alone():
            phases = iter(self.method.wrapped_phases(task) or ())  # a method that trains nothing need not yield
        while True:
            with ranks.alone():
                phase = next(phases, phases)
            adopt_layers(self.method)
            self.hardware.place(self.method.eval())
            if phase is phases:
                return
            yield with_recipe_groups(check_form(self.method, phase, feed), self.method)

    def steps_done(self, index: int) -> int:
        return self.state.phases[index].steps if index < len(self.state.phases) else 0

    def catch_up(self, phase: Phase, task: Task, index: int) -> tuple[Phase, dict[str, Tensor]]:
        """Redo what training has already done in the phase. Also returns the method's tensors from before that."""
        tensors = self.method_state.tensors()
        before = {name: on_host(tensor) for name, tensor in tensors.items()} if self.checkpoints.folder else {}
        if index >= len(self.state.phases):
            return phase, before
        resumed = self.state.phases[index]
        for name in resumed.changed.keys() & tensors.keys():
            overlay(tensors[name], resumed.changed[name])
        if resumed.samples is not None and resumed.remembered is not None:
            self.method.remember(resumed.remembered.numpy(), task.labels[resumed.remembered.numpy()])
            phase = replace(phase, samples=resumed.samples.numpy())
        return phase, before

    def steps(
        self, phase: Phase, feed: Feed, index: int = 0, before: Mapping[str, Tensor] | None = None
    ) -> Generator[dict[str, float] | None, None, None]:
        """Train the task's phase of this index, pausing after each step. An epoch's last step yields its mean terms."""
        options, steps, state = phase.optimization, phase.steps_per_epoch, self.state
        keeps_optimizer = self.recipe.train.keep_momentum and index == 0
        if index >= len(state.phases):
            state.phases.append(PhaseState(0, {}, state.kept_optimizer if keeps_optimizer else {}))
        resumed, key = state.phases[index], (self.recipe.seed, state.task, index)
        done, seed, rate = resumed.steps, seed_of(*key), None

        def batches(epoch: int) -> Iterator[Batch]:
            found = feed.epoch(phase, self.method.remembered(), (*key, epoch), done % steps)
            return made_ahead(found, feed.device) if InUse.views_ahead else found

        def save() -> None:
            state.phases[index] = self.progress(step, resumed, done, before or {})
            self.checkpoints.save(state)

        with (
            prepared_step(self.method, phase, self.hardware, resumed.optimizer) as step,
            self.checkpoints.signals.deferred(),
            seeded(*key),
        ):
            step.totals = {name: total.to(self.hardware.device, copy=True) for name, total in resumed.totals.items()}
            if resumed.scaler:
                step.scaler.load_state_dict(resumed.scaler)
            run = Graphed(step) if self.hardware.cuda_graph else step
            upcoming = batches(done // steps)
            for epoch in range(done // steps, options.epochs):
                started, done_before = time.perf_counter(), done
                for images, targets in upcoming:
                    if self.checkpoints.due(done):
                        save()
                    if rate != (rate := learning_rate(options, epoch, done % steps, steps)):
                        set_learning_rate(step.optimizer, rate)
                    seed_torch(seed + done)
                    run(images, targets)
                    done += 1
                    give_way()
                    if done % steps:
                        yield None
                if epoch + 1 < options.epochs:
                    upcoming = batches(epoch + 1)  # while the device is still at work
                yield self.end_epoch(step, feed, epoch, started, done - done_before)
            if keeps_optimizer:
                state.kept_optimizer = step.optimizer_state()
            save()

    def end_epoch(self, step: Step, feed: Feed, epoch: int, started: float, steps_taken: int) -> dict[str, float]:
        phase, steps = step.phase, step.phase.steps_per_epoch
        means = (ranks.mean(torch.stack([*step.totals.values()])) / steps).tolist()  # the epoch's one wait
        terms = dict(zip(step.totals, means, strict=True))
        self.require_finite(phase, epoch, terms)
        torch._foreach_zero_(list(step.totals.values()))
        ranks.copy_from_first(per_rank_statistics(self.method))
        images_per_s = steps_taken * phase.batch_size / (time.perf_counter() - started)
        row = {"task": self.state.task, "phase": phase.name, "epoch": epoch, "images_per_s": images_per_s}
        lr = learning_rate(phase.optimization, epoch, 0, steps)
        terms |= self.after_epoch(self.state.task, epoch, feed)
        self.state.metrics.append({**row, "lr": lr, **terms})
        self.on_row(self.state)
        return terms

    def progress(self, step: Step, resumed: PhaseState, done: int, before: Mapping[str, Tensor]) -> PhaseState:
        phase = step.phase
        totals = {name: on_host(ranks.mean(total)) for name, total in step.totals.items()}
        # A diverged run must not replace a good checkpoint, and the weights go wrong a step before the loss.
        weights = torch.stack([parameter.detach().sum() for parameter in step.parameters]).sum()
        self.require_finite(phase, max(0, done - 1) // phase.steps_per_epoch, totals | {"the weights": weights})
        if not self.checkpoints.folder:
            return PhaseState(done, {})
        now = {name: on_host(tensor) for name, tensor in self.method_state.tensors().items()}
        changed = {name: t for name, t in now.items() if name not in before or not torch.equal(t, before[name])}
        optimizer = step.optimizer_state() if done < phase.optimization.epochs * phase.steps_per_epoch else {}
        return replace(
            resumed, steps=done, changed=changed, optimizer=optimizer, totals=totals, scaler=step.scaler.state_dict()
        )

    def require_finite(self, phase: Phase, epoch: int, values: Mapping[str, Tensor | float]) -> None:
        if broken := [name for name, value in values.items() if not math.isfinite(value)]:
            self.checkpoints.wait()
            kept = " The last good checkpoint is kept." if self.checkpoints.paths() else ""
            raise Diverged(
                f"training diverged in task {self.state.task + 1} ({phase.name}), epoch {epoch + 1}: "
                f"{', '.join(broken)} stopped being finite.{kept} Try a lower learning rate or loss weight, in "
                "another `out`."
            )
