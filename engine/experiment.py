"""A method learning a sequence of tasks, and being tested after each."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import pyarrow as pa
import torch

from . import ranks
from .checkpoint import Checkpoints
from .data import hold
from .data.feed import Feed
from .data.scenario import Labelled, Stage, TaskSequence
from .errors import UserError
from .evaluation.accuracy import Result, score
from .evaluation.features import extract
from .hardware import Hardware
from .loop import Trainer
from .methods import build_method
from .methods.base import Task
from .recipe import Recipe


class Experiment:
    def __init__(self, recipe: Recipe, tasks: TaskSequence) -> None:
        self.recipe, self.tasks = recipe, tasks
        self.hardware = Hardware(recipe.train)
        if recipe.train.batch_size % ranks.count():
            raise UserError(f"train.batch_size={recipe.train.batch_size} does not divide among {ranks.count()} ranks")
        with seeded(recipe.seed):
            self.method = build_method(recipe, len(tasks.class_names)).to(self.hardware.device)
        if not self.hardware.deepspeed:  # which flattens parameters in their logical order
            self.method.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        if self.hardware.compiler:
            torch.compiler.reset()  # graphs of earlier runs in this process would count towards the limit

    def run(self, checkpoints: Checkpoints) -> Iterator[pa.Table]:
        """Go on from the newest checkpoint, if there is one. Yields the test predictions after each task."""
        trainer = Trainer(self.recipe, self.method, self.hardware, checkpoints)
        self.state = trainer.state
        if self.state.phase:
            self.state.phase.restore(self.method, self.tasks.train.labels)
        with self.feed(self.tasks.test, self.tasks.test.samples_in(range(len(self.tasks.class_names)))) as test:
            for stage in self.tasks.stages[self.state.task :]:
                started, self.state.task = time.perf_counter(), stage.index
                with self.feed(self.tasks.train, np.union1d(stage.samples, self.method.remembered())) as feed:
                    features = partial(extract, self.method.backbone, self.hardware, feed)
                    task = Task(stage.index, stage.classes, stage.samples, feed.labels, features)
                    with seeded(self.recipe.seed, stage.index + 1):
                        trainer.learn(task, feed)
                    scores, predictions = self.test(stage, task, test)
                seconds = time.perf_counter() - started
                self.state.results.append({"classes": stage.classes.stop, "seconds": seconds, "scores": scores})
                yield predictions

    @torch.no_grad()
    def test(self, stage: Stage, task: Task, test: Feed) -> tuple[Result, pa.Table]:
        samples = self.tasks.test.samples_in(range(stage.classes.stop))
        features = extract(self.method.backbone, self.hardware, test, samples, self.recipe.test_view)
        predicted = {
            name: scorer(features)[:, : stage.classes.stop].argmax(1).cpu().numpy()
            for name, scorer in self.method.scorers(task).items()
        }
        labels = test.labels[samples]
        scores = score(predicted, labels, [seen.classes for seen in self.tasks.stages[: stage.index + 1]])
        return scores, pa.table(
            {"task": np.full(len(samples), stage.index), "sample": samples, "label": labels, **predicted}
        )

    @contextmanager
    def feed(self, source: Labelled, samples: np.ndarray) -> Iterator[Feed]:
        data, device = self.recipe.data, self.hardware.device
        budget_bytes = None if data.budget_gb is None else int(data.budget_gb * 1e9)
        with hold(source.split, samples, device, budget_bytes) as images:
            yield Feed(images, samples, source.labels, data, device, self.hardware.dtype)


@contextmanager
def seeded(*key: int) -> Iterator[None]:
    """Weights are drawn on the CPU, so they are the same on every device. The caller's generator is left alone."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(np.random.SeedSequence(key).generate_state(1)[0]))
        yield
