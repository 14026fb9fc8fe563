"""How a recipe cuts its data into tasks."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, product
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from ..errors import UserError, suggestion
from ..recipe import Recipe
from . import Dataset, Split, open_dataset
from .joining import Joined, joined_domains
from .leaks import refuse_leaks_between
from .opening import open_for_transfer
from .protocols import ORDERS
from .text import tidy

UNUSED = -1


class Scope(NamedTuple):
    """The images that a task is tested on."""

    classes: range
    domain: int | None = None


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

    def in_task(self, scope: Scope, samples: np.ndarray | slice = slice(None)) -> np.ndarray:
        """A mask over these samples."""
        mask = within(self.labels[samples], scope.classes)
        return mask if scope.domain is None else mask & (cast(Joined, self.split).origins[samples] == scope.domain)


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
    tested: list[Scope]  # of every task, skipped ones too
    provenance: dict[str, Any]
    transfer: dict[str, Part]  # by root
    whole_classes: int  # as if `scenario.tasks` cut nothing off, as is the next
    whole_tasks: int


@dataclass(frozen=True)
class Begun:
    """Tasks that a run has trained. They stay as they were, whatever classes the data has gained."""

    class_names: Sequence[str] = ()
    stops: Sequence[int] = ()  # the number of classes after each task


def within(labels: np.ndarray, classes: range) -> np.ndarray:
    return (classes.start <= labels) & (labels < classes.stop)


def open_datasets(recipe: Recipe, optional_training: Collection[str] = ()) -> list[Dataset]:
    reading = recipe.data.model_dump(
        include={"class_level", "bit_depth", "test_split", "validation", "allow_test_copies"}
    )
    roots, classes = recipe.data.roots, recipe.data.classes
    if recipe.scenario.kind == "domains":
        first = open_dataset(roots[0], classes, **reading)
        return [
            first,
            *(open_dataset(root, None, may_lack_classes=True, **reading) for root in roots[1:]),
        ]
    return [open_dataset(root, classes, optional_training=optional_training, **reading) for root in roots]


def plan_tasks(recipe: Recipe, datasets: Sequence[Dataset], begun: Begun | None = None) -> TaskSequence:
    """The whole scenario is planned and then cut short, so that `scenario.tasks` changes no task that it keeps."""
    scenario, generator, begun = recipe.scenario, np.random.default_rng(recipe.seed), begun or Begun()
    names: list[str] = []
    parts: list[Part] = []
    stages: list[Stage] = []
    whole_classes = whole_tasks = 0
    roots, are_domains = recipe.data.roots, scenario.kind == "domains"
    sources = [*zip(roots, datasets, strict=True)]
    if are_domains:
        sources = [(roots[0], joined_domains(roots, datasets, drops_others=recipe.data.classes is not None))]
    for root, dataset in sources:
        if are_domains:
            order = list(range(len(dataset.class_names)))
            tasks = [range(len(order))] * len(roots)
        elif isinstance(recipe.data.root, list):
            order = list(range(len(dataset.class_names)))
            tasks = [range(whole_classes, whole_classes + len(order))]
        else:
            known = class_labels(begun.class_names, dataset.class_names)
            order = [*dict.fromkeys([*known, *class_order(recipe, dataset.class_names)])]
            tasks = cut_classes(recipe, len(order), begun.stops)
        whole_classes, whole_tasks, first = tasks[-1].stop, whole_tasks + len(tasks), tasks[0].start
        if scenario.tasks and len(stages) >= scenario.tasks:
            continue
        train = Labelled(dataset.train, arrivals(dataset, order, first)[dataset.train.labels])
        stages += make_stages(recipe, train, tasks, generator)[: scenario.tasks]
        order = order[: stages[-1].classes.stop - first]
        parts.append(relabel(root, dataset, order, first, scenario.test_per_class))
        names += [dataset.class_names[label] for label in order]
    if scenario.skip >= len(stages):
        raise UserError(f"scenario.skip={scenario.skip} leaves none of the {len(stages)} tasks")
    if scenario.label_noise and (lone := [n for n, stage in enumerate(stages, 1) if len(stage.classes) == 1]):
        raise UserError(
            f"scenario.label_noise gives images another label of their task, and task {lone[0]} has one class: give "
            "every task at least two, or leave the key out"
        )
    others = {root: open_for_transfer(root, recipe.data.allow_test_copies) for root in recipe.evaluation.transfer}
    used = len(stages) if are_domains else len(parts)
    for source in (parts[0].train, parts[0].test) if are_domains else ():
        source.labels[cast(Joined, source.split).origins >= used] = UNUSED
    if not recipe.data.allow_test_copies:
        refuse_leaks_between(dict(zip(roots, datasets[:used], strict=False)), others)
    transfer = {root: relabel(root, other, range(len(other.class_names))) for root, other in others.items()}
    tested = [Scope(stage.classes, index if are_domains else None) for index, stage in enumerate(stages)]
    provenance = provenance_of(datasets, others)
    return TaskSequence(names, parts, stages[scenario.skip :], tested, provenance, transfer, whole_classes, whole_tasks)


def provenance_of(datasets: Sequence[Dataset], transfer: Mapping[str, Dataset]) -> dict[str, Any]:
    each = [dataset.provenance for dataset in datasets]
    own = each[0] if len(each) == 1 else {"fingerprint": "+".join(one["fingerprint"] for one in each), "each": each}
    others = {root: other.provenance["fingerprint"] for root, other in transfer.items()}
    return own | ({"transfer": others} if others else {})


def cut_classes(recipe: Recipe, classes: int, stops: Sequence[int] = ()) -> list[range]:
    """All tasks, of which the first end at `stops`."""
    scenario = recipe.scenario
    base = scenario.base or scenario.increment
    if scenario.kind == "data" and scenario.tasks:
        return [range(classes)] * scenario.tasks
    if base > classes:
        key = "base" if scenario.base else "increment"
        raise UserError(f"scenario.{key}={base} is more than the {classes} classes of {recipe.data.root}")
    *earlier, last = stops or [base]
    bounds = [0, *earlier, *range(last, classes, scenario.increment), classes]
    tasks = [range(start, stop) for start, stop in pairwise(bounds)]
    return [range(classes)] * len(tasks) if scenario.kind == "data" else tasks


def arrivals(dataset: Dataset, order: Sequence[int], first: int) -> np.ndarray:
    """The run's label for each of the data set's. The last entry serves samples that are `UNUSED` already."""
    arrival = np.full(len(dataset.class_names) + 1, UNUSED)
    arrival[list(order)] = range(first, first + len(order))
    return arrival


def relabel(
    root: str, dataset: Dataset, order: Sequence[int], first: int = 0, test_per_class: int | None = None
) -> Part:
    if len(order) < 2:
        raise UserError(
            f"only one class of {root} would be tested, '{dataset.class_names[order[0]]}', so any model would score "
            "100%: at least two classes are needed. Check the folder, data.classes and the `scenario` keys."
        )
    classes, arrival = range(first, first + len(order)), arrivals(dataset, order, first)
    train, test = (Labelled(split, arrival[split.labels]) for split in (dataset.train, dataset.test))
    if test_per_class:
        domains = np.unique(test.split.origins).tolist() if isinstance(test.split, Joined) else [None]
        for label, domain in product(classes, domains):
            surplus = np.flatnonzero(test.in_task(Scope(range(label, label + 1), domain)))[test_per_class:]
            test.labels[surplus] = UNUSED
    for source in train, test:
        source.split.measure(source.samples)  # finds a bad image now, and not hours into the run
    return Part(classes, train, test)


def make_stages(recipe: Recipe, train: Labelled, tasks: list[range], generator: np.random.Generator) -> list[Stage]:
    scenario = recipe.scenario
    shuffled = [generator.permutation(np.flatnonzero(train.labels == c)) for c in range(tasks[0].start, tasks[-1].stop)]
    if scenario.kind == "domains":
        origins = cast(Joined, train.split).origins
        shuffled = [samples[origins[samples] == domain] for samples in shuffled for domain in range(len(tasks))]
    used = np.concatenate([samples[: max(1, round(scenario.fraction * len(samples)))] for samples in shuffled])
    if scenario.kind == "domains":
        shares = [used[origins[used] == domain] for domain in range(len(tasks))]
    elif scenario.kind == "data":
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
    if order == "seed1993":  # as PyCIL shuffles
        return np.random.RandomState(1993).permutation(classes).tolist()
    if isinstance(order, str):
        if order not in ORDERS:
            hint = suggestion(order, ["natural", "seed", "seed1993", *ORDERS])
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


def class_labels(wanted: Sequence[str], names: Sequence[str]) -> list[int]:
    label_of = {name: label for label, name in enumerate(names)}
    if missing := [name for name in wanted if name not in label_of]:
        raise UserError(f"the data has no class '{missing[0]}', which the earlier run has learned: add its images")
    return [label_of[name] for name in wanted]
