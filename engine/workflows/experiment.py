"""A method learning a sequence of tasks, and being tested after each."""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import pyarrow as pa
import torch

from .. import ranks
from ..data.scenario import TaskSequence
from ..errors import UserError
from ..evaluation.classification import ClassificationEvaluator
from ..evaluation.features import extract
from ..evaluation.representation import RepresentationEvaluator
from ..loading.building import build_method
from ..methods.base import Plan, Task
from ..models.norm import normalise_per_rank
from ..recipe import Evaluation, Optimization, Recipe
from ..runtime.hardware import Hardware
from ..runtime.seeding import seeded
from ..storage.checkpoint import Checkpoints, RunState
from ..training.feed import Feed, open_feed
from ..training.loop import Trainer


class Experiment:
    def __init__(self, recipe: Recipe, tasks: TaskSequence) -> None:
        self.recipe, self.tasks, self.state = recipe, tasks, RunState()
        self.hardware = Hardware(recipe.train)
        with seeded(recipe.seed):
            self.method = build_method(recipe, Plan(len(tasks.class_names), len(tasks.stages)))
        self.refuse_mismatches()
        if recipe.train.batch_norm == "per_rank":
            normalise_per_rank(self.method)
        self.hardware.place(self.method)
        evaluator = ClassificationEvaluator if self.method.classifies else RepresentationEvaluator
        self.evaluator = evaluator(self.method, tasks, self.hardware)
        if self.hardware.compiler:
            torch.compiler.reset()  # graphs of earlier runs in this process would count towards the limit

    def refuse_mismatches(self) -> None:
        recipe, name = self.recipe, self.recipe.method.name
        for section in recipe.train, recipe.evaluation.linear_probe, *dict(recipe.method).values():
            if isinstance(section, Optimization) and section.batch_size % ranks.count():
                raise UserError(f"a batch_size of {section.batch_size} does not divide among {ranks.count()} ranks")
        if recipe.train.batch_norm == "per_rank" and recipe.train.batch_size < 2 * ranks.count():
            raise UserError("train.batch_norm=per_rank needs two images on each rank: raise train.batch_size")
        if not self.method.classifies:
            return
        if isinstance(recipe.data.root, list) or recipe.scenario.kind != "classes" or recipe.scenario.skip:
            raise UserError(f"{name} needs one data.root, scenario.kind=classes and scenario.skip=0")
        if recipe.evaluation != Evaluation():
            raise UserError(
                f"{name} is tested by its classifier: leave `evaluation` out, and run `onward eval` afterwards"
            )

    def run(
        self, checkpoints: Checkpoints, on_row: Callable[[RunState], None] = lambda state: None
    ) -> Generator[pa.Table, None, None]:
        """Go on from the newest checkpoint, if there is one. Yields the test predictions after each task."""
        trainer = self.trainer(checkpoints)
        trainer.on_row = on_row
        with self.evaluator:
            for index in range(self.state.task, len(self.tasks.stages)):
                started = time.perf_counter()
                with self.learned(trainer, index) as task:
                    result, predictions = self.evaluator.after_task(task)
                seconds = time.perf_counter() - started
                self.state.results.append({"classes": task.classes.stop, "seconds": seconds, **result})
                yield predictions

    def learn_first_task(self, checkpoints: Checkpoints) -> None:
        """Only for the checkpoint that it leaves, so it is not tested."""
        with self.evaluator, self.learned(self.trainer(checkpoints), 0):
            pass

    def trainer(self, checkpoints: Checkpoints) -> Trainer:
        trainer = Trainer(self.method, self.hardware, checkpoints)
        self.state, self.evaluator.kept = trainer.state, trainer.state.kept_for_evaluation
        trainer.after_epoch = self.evaluator.after_epoch
        return trainer

    @contextmanager
    def learned(self, trainer: Trainer, index: int) -> Iterator[Task]:
        """Train a task, and hold its images while it is tested."""
        self.state.task = index
        with self.task(index) as (task, feed), seeded(self.recipe.seed, index + 1):
            trainer.learn(task, feed)
            yield task

    @contextmanager
    def task(self, index: int) -> Iterator[tuple[Task, Feed]]:
        """The feed holds the task's images and the remembered ones, so a method can reach no others."""
        stage = self.tasks.stages[index]
        resumed = self.state.phase
        held = np.union1d(stage.samples, resumed.remembered.numpy() if resumed else self.method.remembered())
        with open_feed(stage.source, held, self.recipe.data, self.hardware) as feed:
            features = partial(extract, self.method.backbone, self.hardware, feed)
            yield Task(index, stage.classes, stage.samples, feed.labels, features), feed
