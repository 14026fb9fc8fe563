"""A method learning a sequence of tasks, and being tested after each."""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial

import numpy as np
import pyarrow as pa
import torch

from .. import ranks
from ..data.scenario import UNUSED, TaskSequence
from ..errors import UserError, suggestion
from ..evaluation.classification import ClassificationEvaluator
from ..evaluation.features import TaskReader
from ..evaluation.representation import RepresentationEvaluator
from ..loading.building import build_method
from ..methods import METHODS
from ..methods.base import Method, grows, saved_name
from ..methods.incremental.memory import Exemplars
from ..methods.task import Plan, Task
from ..recipe import Evaluation, Optimization, Recipe
from ..runtime.allocator import reusing_freed_memory
from ..runtime.hardware import Hardware
from ..runtime.seeding import seeded
from ..runtime.turns import is_taking_turns
from ..storage.checkpoint import Checkpoints, RunState
from ..storage.state import MethodState
from ..training.contract import problem_of_batch_size
from ..training.feed import Feed, open_feed
from ..training.loop import Trainer


def plan_of(tasks: TaskSequence) -> Plan:
    samples = max(len(part.train.labels) for part in tasks.parts)
    return Plan(tasks.whole_classes, tasks.whole_tasks - (len(tasks.tested) - len(tasks.stages)), samples)


class Experiment:
    def __init__(self, recipe: Recipe, tasks: TaskSequence) -> None:
        self.recipe, self.tasks, self.state = recipe, tasks, RunState()
        self.hardware = Hardware(recipe.train)
        self.method = build_method(recipe, plan_of(tasks))
        refuse_mismatches(recipe, tasks, self.method)
        self.hardware.place(self.method)
        self.method_state = MethodState(self.method)
        evaluator = ClassificationEvaluator if self.method.classifies else RepresentationEvaluator
        self.evaluator = evaluator(recipe, tasks, self.hardware)
        self.trainer = Trainer(self.method_state, self.hardware, state=self.state)
        if self.hardware.compiler and not is_taking_turns():
            torch.compiler.reset()  # or every step would first be matched against earlier runs' graphs

    def run(
        self, checkpoints: Checkpoints, on_row: Callable[[RunState], None] = lambda state: None
    ) -> Generator[pa.Table, None, None]:
        """Go on from the newest checkpoint, if there is one. Yields the test predictions after each task."""
        with self.evaluator:
            self.evaluator.before_training(self.method)
            state = self.resume(checkpoints.load() or RunState(), checkpoints, on_row)
            while True:
                started = time.perf_counter()
                before = self.evaluator.before_task(self.method, state.results)
                with self.task(state.task) as (task, feed):
                    self.trainer.learn(task, feed)
                    result, predictions = self.evaluator.after_task(self.method, task)
                seconds = time.perf_counter() - started
                state.results.append({"classes": task.classes.stop, "seconds": seconds, **before, **result})
                yield predictions
                if state.task + 1 == len(self.tasks.stages):
                    return
                state.task, state.phases = state.task + 1, []
                state.start = self.method_state.snapshot() if checkpoints.folder else None
                checkpoints.save(state)

    def learn_first_task(self, checkpoints: Checkpoints) -> None:
        """Only for the checkpoint that it leaves, so it is not tested. Another recipe may have begun it."""
        with self.evaluator:
            self.resume(replace(checkpoints.load() or RunState(), start=None), checkpoints, lambda state: None)
            with self.task(0) as (task, feed):
                self.trainer.learn(task, feed)

    def resume(self, state: RunState, checkpoints: Checkpoints, on_row: Callable[[RunState], None]) -> RunState:
        """Put the method at the start of the task that is to be trained."""
        self.state = state
        for stage in self.tasks.stages[: state.task]:
            self.method_state.grow(stage.classes)
        if state.start:
            self.method_state.restore(state.start)
        elif checkpoints.folder:
            state.start = self.method_state.snapshot()
        if state.phases and (remembered := state.phases[-1].remembered) is not None:  # from format 1
            self.method.remember(remembered.numpy(), self.tasks.stages[state.task].source.labels[remembered.numpy()])
        self.evaluator.kept = state.kept_for_evaluation
        after_epoch = partial(self.evaluator.after_epoch, self.method)
        self.trainer = Trainer(self.method_state, self.hardware, checkpoints, state, after_epoch, on_row)
        return state

    @contextmanager
    def task(self, index: int) -> Iterator[tuple[Task, Feed]]:
        """The feed holds the task's images and the remembered ones, so a method can reach no others."""
        stage = self.tasks.stages[index]
        if len(self.method_state.grown) == index:
            self.method_state.grow(stage.classes)
            self.hardware.place(self.method)
        held = np.union1d(stage.samples, np.asarray(self.method.remembered(), np.int64))
        if missing := np.count_nonzero(stage.source.labels[held] == UNUSED):
            raise UserError(f"{missing:,} of the images that the method remembers are not in the data: put them back")
        with (
            open_feed(stage.source, held, self.recipe.data, self.hardware) as feed,
            seeded(self.recipe.seed, index + 1),
            reusing_freed_memory() if self.hardware.device.type == "cpu" else nullcontext(),
        ):
            reader = TaskReader(self.method, self.hardware, feed, index)
            yield Task(index, stage.classes, stage.samples, feed.labels, reader), feed


def refuse_mismatches(recipe: Recipe, tasks: TaskSequence, method: Method) -> None:
    name, train, classes = recipe.method.name, recipe.train, len(tasks.class_names)
    for section in train, recipe.evaluation.linear_probe, *dict(recipe.method).values():
        if isinstance(section, Optimization) and (
            problem := problem_of_batch_size(section.batch_size, section.micro_batches)
        ):
            raise UserError(problem)
    if train.batch_size < 2 * train.micro_batches * (ranks.count() if train.batch_norm == "per_rank" else 1):
        where = "on each rank with train.batch_norm=per_rank" if train.batch_norm == "per_rank" else "in a micro-batch"
        raise UserError(f"BatchNorm needs two images {where}: raise train.batch_size")
    parameters = [saved_name(name) for name, parameter in method.named_parameters() if parameter.requires_grad]
    for pattern in () if grows(method) else (group.parameters for group in train.groups):
        if not any(fnmatchcase(parameter, pattern) for parameter in parameters):
            hint = suggestion(pattern, {f"{parameter.partition('.')[0]}.*" for parameter in parameters})
            raise UserError(f"train.groups: no trained parameter's name matches '{pattern}'. {hint}")
    for exemplars in (module for module in method.children() if isinstance(module, Exemplars)):
        if (exemplars.options.total or classes) < classes:
            raise UserError(
                f"memory.total={recipe.memory.total} is less than one exemplar for each of {classes} classes"
            )
    if not method.classifies:
        return
    kind = recipe.scenario.kind
    if recipe.scenario.skip or (isinstance(recipe.data.root, list) and kind != "domains"):
        raise UserError(f"{name} needs one data.root or scenario.kind=domains, and scenario.skip=0")
    if kind != "classes" and not method.revisits_classes:
        fitting = ", ".join(other for other, one in METHODS.items() if one.classifies and one.revisits_classes)
        own = "" if recipe.method.is_shipped else ", or set `revisits_classes = True` in your class"
        raise UserError(
            f"{name} expects new classes in each task, and scenario.kind={kind} brings the same ones again: choose "
            f"one of {fitting}{own}"
        )
    if recipe.evaluation != Evaluation(online_every=recipe.evaluation.online_every):
        raise UserError(
            f"{name} is tested by its classifier: for these `evaluation` keys, run `onward eval` afterwards"
        )
