"""How a recipe cuts its data into tasks."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch

from ..errors import UserError, suggestion
from ..recipe import Recipe
from . import Dataset, Split, open_dataset
from .protocols import ORDERS

UNUSED = -1


@dataclass(frozen=True, eq=False)
class Labelled:
    """A split whose labels count classes in the order they arrive. Classes that no task has are `UNUSED`."""

    split: Split
    labels: np.ndarray

    def samples_in(self, classes: range) -> np.ndarray:
        return np.flatnonzero((classes.start <= self.labels) & (self.labels < classes.stop))


@dataclass(frozen=True)
class Stage:
    """One task of the sequence."""

    index: int
    classes: range
    samples: np.ndarray


@dataclass(frozen=True)
class TaskSequence:
    dataset: Dataset
    class_names: list[str]  # by arrival
    train: Labelled
    test: Labelled
    stages: list[Stage]


def plan_tasks(recipe: Recipe) -> TaskSequence:
    dataset = open_dataset(recipe.data.root, recipe.data.classes)
    order = class_order(recipe, len(dataset.class_names))
    base, increment = recipe.scenario.base or recipe.scenario.increment, recipe.scenario.increment
    if base > len(order):
        key = "base" if recipe.scenario.base else "increment"
        raise UserError(f"scenario.{key}={base} is more than the {len(order)} classes of {recipe.data.root}")
    bounds = [0, *range(base, len(order), increment), len(order)]
    classes = [range(start, stop) for start, stop in pairwise(bounds)][: recipe.scenario.tasks]
    order = order[: classes[-1].stop]

    arrival = np.full(len(dataset.class_names), UNUSED)
    arrival[order] = range(len(order))
    train, test = (Labelled(split, arrival[split.labels]) for split in (dataset.train, dataset.test))
    stages = [Stage(index, new, train.samples_in(new)) for index, new in enumerate(classes)]
    return TaskSequence(dataset, [dataset.class_names[label] for label in order], train, test, stages)


def class_order(recipe: Recipe, classes: int) -> list[int]:
    order = recipe.seed if recipe.scenario.order == "seed" else recipe.scenario.order
    if order == "natural":
        return list(range(classes))
    if isinstance(order, int):
        return torch.randperm(classes, generator=torch.Generator().manual_seed(order)).tolist()
    if isinstance(order, str):
        if order not in ORDERS:
            hint = suggestion(order, ["natural", "seed", *ORDERS])
            raise UserError(f"scenario.order: there is no order '{order}'. {hint}")
        if len(ORDERS[order]) != classes:
            raise UserError(
                f"scenario.order={order} orders {len(ORDERS[order])} classes, but the data has {classes}. "
                "Give a seed instead, such as scenario.order=0."
            )
        return list(ORDERS[order])
    if not order or len(set(order)) < len(order) or max(order) >= classes:
        raise UserError(f"scenario.order must list labels from 0 to {classes - 1}, each at most once")
    return list(order)
