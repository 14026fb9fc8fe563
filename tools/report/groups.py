"""Runs of one experiment, and their mean over seeds."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from statistics import fmean, stdev
from typing import NamedTuple

from ...storage.provenance import Data, data_differences, fingerprint_v1, images_of
from .runs import Keys, Run, as_typed
from .splits import split_choice


class Spread(NamedTuple):
    mean: float
    std: float | None  # the sample's, so one run has none

    @classmethod
    def of(cls, values: list[float]) -> "Spread":
        return cls(fmean(values), stdev(values) if len(values) > 1 else None)

    def __str__(self) -> str:
        return f"{self.mean:.2f}" if self.std is None else f"{self.mean:.2f} ± {self.std:.2f}"


@dataclass(eq=False)
class Group:
    first: Run  # stands for the keys and the data, which all share
    data: str  # the fingerprint of its images
    inputs: str | None = None  # tells apart groups that differ only in their transfer sets or starting weights
    averaged: list[Run] = field(default_factory=list)  # finished, one of each seed
    repeated: list[Run] = field(default_factory=list)
    unfinished: list[Run] = field(default_factory=list)

    @property
    def keys(self) -> Keys:
        return self.first.keys | {"inputs": self.inputs} if self.inputs else self.first.keys

    @property
    def scenario(self) -> str:
        """Equal for groups that face the same tasks."""
        keys = sorted(item for item in self.keys.items() if item[0].startswith("scenario."))
        return repr([self.data, type(self.first.root), split_choice(self.first), keys])

    @cached_property
    def figures(self) -> dict[str, Spread]:
        """Only those that every averaged run has, so that all are means over the same seeds."""
        each = [run.figures for run in self.averaged]
        shared = [name for name in (each[0] if each else ()) if all(name in figures for figures in each)]
        return {name: Spread.of([figures[name] for figures in each]) for name in shared}

    def add(self, run: Run) -> None:
        """Runs come in the order of their seeds."""
        if not run.summary["finished"]:
            self.unfinished.append(run)
        elif self.averaged and self.averaged[-1].seed == run.seed:
            self.repeated.append(run)
        else:
            self.averaged.append(run)

    def statuses(self) -> list[tuple[Run, str]]:
        kinds = {"averaged": self.averaged, "repeated seed": self.repeated, "unfinished": self.unfinished}
        return [(run, status) for status, runs in kinds.items() for run in runs]


def group_runs(runs: Iterable[Run]) -> list[Group]:
    ordered = sorted(runs, key=lambda run: run.seed)
    alike: dict[tuple[str, Hashable], list[Run]] = defaultdict(list)
    for run, images in zip(ordered, fullest_records([images_of(run.data) for run in ordered]), strict=True):
        keys = frozenset((key, as_typed(value)) for key, value in run.keys.items())
        # A list of one data set makes it a single task, so it is another experiment than the data set alone.
        alike[images["fingerprint"], (type(run.root), keys)].append(run)
    return [group for (fingerprint, _), same in alike.items() for group in split_by_inputs(same, fingerprint)]


def split_by_inputs(runs: list[Run], fingerprint: str) -> Iterator[Group]:
    groups: dict[str, Group] = {}
    for run, data in zip(runs, fullest_records([run.data for run in runs]), strict=True):
        groups.setdefault(signature(data), Group(run, fingerprint)).add(run)
    for name, group in groups.items():
        group.inputs = name[:6] if len(groups) > 1 else None
        yield group


def fullest_records(records: list[Data]) -> list[Data]:
    """For each record, the one that says most about the same data.

    An older record says less, and so may fit two that differ from each other. It is then taken for neither.
    """
    distinct = {signature(record): record for record in records}
    fullest = {}
    for name, record in distinct.items():
        fitting = [other for other in distinct.values() if not data_differences(record, other)]
        is_ambiguous = any(data_differences(*pair) for pair in combinations(fitting, 2))
        fullest[name] = record if is_ambiguous else max(fitting, key=lambda other: len(facts(other)))
    return [fullest[signature(record)] for record in records]


def facts(data: Data) -> list[object]:
    recorded = data["fingerprint"], fingerprint_v1(data), data.get("weights")
    return [*filter(None, recorded), *sorted(data.get("transfer", {}).items())]


def signature(data: Data) -> str:
    return hashlib.sha256(json.dumps(facts(data)).encode()).hexdigest()
