"""How a recipe cuts its data into tasks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from ..errors import UserError, suggestion
from ..recipe import Recipe
from . import Dataset, Split, open_dataset
from .protocols import ORDERS
from .text import tidy

UNUSED = -1


@dataclass(frozen=True, eq=False)
class Labelled:
    """A split whose labels count classes in the order they arrive. Samples outside the run are `UNUSED`."""

    split: Split
    labels: np.ndarray

    @property
    def samples(self) -> np.ndarray:
        return np.flatnonzero(self.labels != UNUSED)

    def samples_in(self, classes: range) -> np.ndarray:
        return np.flatnonzero(within(self.labels, classes))


@dataclass(frozen=True, eq=False)
class Part:
    """One data set of a run, with its true labels."""

    classes: range
    train: Labelled
    test: Labelled


@dataclass(frozen=True)
class Stage:
    """One task's training data, with the labels that it is trained on."""

    classes: range
    source: Labelled
    samples: np.ndarray


@dataclass(frozen=True)
class TaskSequence:
    class_names: list[str]  # by arrival
    parts: list[Part]
    stages: list[Stage]  # those that are trained
    tested: list[range]  # the classes of every task, skipped ones too
    provenance: dict[str, Any]


def within(labels: np.ndarray, classes: range) -> np.ndarray:
    return (classes.start <= labels) & (labels < classes.stop)


def open_datasets(recipe: Recipe) -> list[Dataset]:
    reading = recipe.data.model_dump(
        include={"class_level", "bit_depth", "test_split", "validation", "allow_test_copies"}
    )
    return [open_dataset(root, recipe.data.classes, **reading) for root in recipe.data.roots]


def plan_tasks(recipe: Recipe, datasets: Sequence[Dataset]) -> TaskSequence:
    scenario, generator = recipe.scenario, np.random.default_rng(recipe.seed)
    names: list[str] = []
    parts, stages = [], []
    for dataset in datasets[: scenario.tasks]:
        if isinstance(recipe.data.root, list):
            order = list(range(len(dataset.class_names)))
            tasks = [range(len(names), len(names) + len(order))]
        else:
            order = class_order(recipe, dataset.class_names)
            tasks = cut_classes(recipe, len(order))
            order = order[: tasks[-1].stop]
        parts.append(relabel(dataset, order, len(names), scenario.test_per_class))
        names += [dataset.class_names[label] for label in order]
        stages += make_stages(recipe, parts[-1].train, tasks, generator)
    if scenario.skip >= len(stages):
        raise UserError(f"scenario.skip={scenario.skip} leaves none of the {len(stages)} tasks")
    provenance = datasets[0].provenance
    if len(datasets) > 1:
        each = [dataset.provenance for dataset in datasets]
        provenance = {"fingerprint": "+".join(one["fingerprint"] for one in each), "each": each}
    return TaskSequence(names, parts, stages[scenario.skip :], [stage.classes for stage in stages], provenance)


def cut_classes(recipe: Recipe, classes: int) -> list[range]:
    scenario = recipe.scenario
    base = scenario.base or scenario.increment
    if scenario.kind == "data" and scenario.tasks:
        return [range(classes)] * scenario.tasks
    if base > classes:
        key = "base" if scenario.base else "increment"
        raise UserError(f"scenario.{key}={base} is more than the {classes} classes of {recipe.data.root}")
    tasks = [range(start, stop) for start, stop in pairwise([0, *range(base, classes, scenario.increment), classes])]
    return [range(classes)] * len(tasks) if scenario.kind == "data" else tasks[: scenario.tasks]


def relabel(dataset: Dataset, order: Sequence[int], first: int = 0, test_per_class: int | None = None) -> Part:
    classes = range(first, first + len(order))
    arrival = np.full(len(dataset.class_names), UNUSED)
    arrival[list(order)] = classes
    train, test = (Labelled(split, arrival[split.labels]) for split in (dataset.train, dataset.test))
    if test_per_class:
        for label in classes:
            test.labels[np.flatnonzero(test.labels == label)[test_per_class:]] = UNUSED
    for source in train, test:
        source.split.measure(source.samples)  # finds a bad image now, and not hours into the run
    return Part(classes, train, test)


def make_stages(recipe: Recipe, train: Labelled, tasks: list[range], generator: np.random.Generator) -> list[Stage]:
    scenario = recipe.scenario
    shuffled = [generator.permutation(np.flatnonzero(train.labels == c)) for c in range(tasks[0].start, tasks[-1].stop)]
    used = np.concatenate([samples[: max(1, round(scenario.fraction * len(samples)))] for samples in shuffled])
    if scenario.kind == "data":
        if len(used) < len(tasks):
            raise UserError(f"{len(used)} training images are too few for scenario.tasks={len(tasks)}")
        shares = np.array_split(generator.permutation(used), len(tasks))
    else:
        shares = [used[within(train.labels[used], classes)] for classes in tasks]
    noisy = replace(train, labels=train.labels.copy())
    for classes, samples in zip(tasks, shares, strict=True):
        # Each class's first image keeps its label, so that no class is left without one.
        candidates = np.delete(samples, np.unique(train.labels[samples], return_index=True)[1])
        wrong = generator.permutation(candidates)[: round(scenario.label_noise * len(samples))]
        shift = generator.integers(1, max(2, len(classes)), len(wrong))
        noisy.labels[wrong] = classes.start + (train.labels[wrong] - classes.start + shift) % len(classes)
    return [Stage(classes, noisy, np.sort(samples)) for classes, samples in zip(tasks, shares, strict=True)]


def class_order(recipe: Recipe, names: Sequence[str]) -> list[int]:
    classes, order = len(names), recipe.seed if recipe.scenario.order == "seed" else recipe.scenario.order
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
    label_of = {name: label for label, name in enumerate(names)}
    if unknown := [item for item in order if isinstance(item, str) and tidy(item) not in label_of]:
        raise UserError(f"scenario.order: there is no class '{unknown[0]}'. {suggestion(unknown[0], names)}")
    labels = [label_of[tidy(item)] if isinstance(item, str) else item for item in order]
    if not labels or len(set(labels)) < len(labels) or max(labels) >= classes:
        raise UserError(f"scenario.order must list class names, or labels from 0 to {classes - 1}, each at most once")
    return labels
