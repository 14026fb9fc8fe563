"""Runs of one experiment, and their mean over seeds."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean, stdev
from typing import NamedTuple

from .runs import Keys, Run, as_typed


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
    averaged: list[Run] = field(default_factory=list)  # finished, one of each seed
    repeated: list[Run] = field(default_factory=list)
    unfinished: list[Run] = field(default_factory=list)

    @property
    def keys(self) -> Keys:
        return self.first.keys

    @property
    def data(self) -> str:
        return self.first.summary.provenance.data.fingerprint

    @property
    def scenario(self) -> str:
        """Equal for groups that face the same tasks."""
        return repr([self.data, sorted(item for item in self.keys.items() if item[0].startswith("scenario."))])

    @cached_property
    def figures(self) -> dict[str, Spread]:
        """Only those that every averaged run has, so that all are means over the same seeds."""
        each = [run.figures for run in self.averaged]
        shared = [name for name in (each[0] if each else ()) if all(name in figures for figures in each)]
        return {name: Spread.of([figures[name] for figures in each]) for name in shared}

    def statuses(self) -> list[tuple[Run, str]]:
        kinds = {"averaged": self.averaged, "repeated seed": self.repeated, "unfinished": self.unfinished}
        return [(run, status) for status, runs in kinds.items() for run in runs]


def group_runs(runs: Iterable[Run]) -> list[Group]:
    groups: dict[Hashable, Group] = {}
    seeds: dict[Group, set[int]] = defaultdict(set)
    for run in sorted(runs, key=lambda run: run.seed):
        keys = frozenset((key, as_typed(value)) for key, value in run.keys.items())
        # A list of one data set makes it a single task, so it is another experiment than the data set alone.
        group = groups.setdefault((run.summary.provenance.data.fingerprint, type(run.root), keys), Group(run))
        if not run.summary.finished:
            group.unfinished.append(run)
        elif run.seed in seeds[group]:
            group.repeated.append(run)
        else:
            group.averaged.append(run)
            seeds[group].add(run.seed)
    return list(groups.values())
