"""What the two kinds of evaluation share."""

from contextlib import ExitStack
from typing import Any

import numpy as np
import pyarrow as pa
from torch import Tensor

from ..data.scenario import Labelled, TaskSequence
from ..methods.base import Method
from ..methods.task import Task
from ..recipe import Recipe
from ..runtime.hardware import Hardware
from ..training.feed import Feed, open_feed
from .features import extract

Result = dict[str, Any]


def percent(correct: np.ndarray | Tensor) -> float:
    return 100 * int(correct.sum()) / len(correct)


class Evaluator(ExitStack):
    """Holds its images for the length of a `with` block, so that they are decoded once for all tasks."""

    def __init__(self, recipe: Recipe, tasks: TaskSequence, hardware: Hardware) -> None:
        super().__init__()
        self.recipe, self.tasks, self.hardware = recipe, tasks, hardware
        self.feeds: dict[Labelled, Feed] = {}
        self.kept: dict[str, Tensor] = {}  # what a later task's evaluation needs; checkpoints carry it

    def features(self, method: Method, source: Labelled, samples: np.ndarray) -> Tensor:
        if source not in self.feeds:
            self.feeds[source] = self.enter_context(open_feed(source, source.samples, self.recipe.data, self.hardware))
        return extract(method, self.hardware, self.feeds[source], samples, self.recipe.test_view)

    def before_training(self, method: Method) -> None:
        """Given the untrained method, whenever a run starts or resumes."""

    def before_task(self, method: Method, results: list[Result]) -> Result:
        """Figures for the task that follows these results, from the model that has not learned it."""
        return {}

    def after_epoch(self, method: Method, task: int, epoch: int, feed: Feed) -> dict[str, float]:
        """Further columns for the epoch's row. The feed is the task's."""
        every = self.recipe.evaluation.online_every
        return self.online(method, task) if every and (epoch + 1) % every == 0 else {}

    def online(self, method: Method, task: int) -> dict[str, float]:
        raise NotImplementedError

    def after_task(self, method: Method, task: Task) -> tuple[Result, pa.Table]:
        """The task's result and the test predictions.

        The result's `scores` maps names to an `accuracy` and a list `by_task`. The first is the run's accuracy.
        """
        raise NotImplementedError

    def overall(self, results: list[Result]) -> Result:
        """Figures for the whole run, beyond `curves`."""
        return {}


def describe(result: Result) -> str:
    return ", ".join(f"{name} {score['accuracy']:.2f}%" for name, score in result["scores"].items())


def curves(results: list[Result]) -> Result:
    """The first score's figures at the top level, and each other score's under its name."""
    figures = {}
    for name in results[0]["scores"]:
        accuracy = [result["scores"][name]["accuracy"] for result in results]
        matrix = [result["scores"][name]["by_task"] for result in results]
        figures[name] = {
            "accuracy": accuracy,
            "aia": sum(accuracy) / len(accuracy),
            "last": accuracy[-1],
            "accuracy_matrix": matrix,
        }
    first = next(iter(figures))
    return {"accuracy_of": first, **figures.pop(first), **figures}
