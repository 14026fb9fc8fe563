"""Finding runs and reading them. A recipe is read as plain data, so no code that it names is imported."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError

from ...errors import UserError
from ...loading.differences import FREE_KEYS, flatten
from ...runtime.files import typed_path
from ...storage.provenance import LAST_RECIPE_KEY, Data
from ...storage.summary import Analyses, Summary, has_results, read_analyses, read_summary
from .text import printable

Keys = dict[str, Any]

SUMMARY_FIGURES = (
    "aia",
    "last",
    "aa_old",
    "aa_new",
    "forgetting",
    "average_forgetting",
    "bwt",
    "fwt",
    "task_il",
    "top5",
    "memory_mb",
)
NEEDED_KEYS: Keys = {
    "seed": int,
    "data.root": str | list,
    "method.name": str,
    "scenario.skip": int,
    LAST_RECIPE_KEY: list,
}
# What a run did in place of the keys that were added after it. Those that are null by default need no entry.
NEWER_KEYS: Keys = {"data.allow_test_copies": False, "model.frozen": False, "train.groups": []}
NEWER_KEYS |= {"memory.round_down": False, "model.head_init": "torch"}
NEWER_OPTIMIZER_KEYS: Keys = {"micro_batches": 1, "betas": [0.9, 0.999], "eps": 1e-8, "schedule_by": "epoch"}
NEWER_OPTIMIZER_KEYS |= {"lars_vectors": False}
NEWER_VIEW_KEYS: Keys = {"policy": "none", "policy_fill": 0, "rand_operations": 2, "rand_magnitude": 9, "cutout": 0}
NEWER_VIEW_KEYS |= {"max_area": 1.0, "mixup": 0.0, "cutmix": 0.0}


@dataclass(frozen=True)
class Run:
    path: Path
    seed: int
    root: str | list[str]
    keys: Keys  # those that define the experiment
    null_keys: set[str]  # left out of `keys`, though the recipe has them
    summary: Summary
    analyses: Analyses  # `onward eval`'s, or else the run's own

    @property
    def figures(self) -> dict[str, float]:
        summary, last = self.summary, self.analyses["tasks"][-1]
        found: dict[str, Any] = {
            **{name: summary.get(name) for name in SUMMARY_FIGURES},
            "parameters": summary["parameters"] / 1e6 if "parameters" in summary else None,
            "nme_aia": summary.get("nme", {}).get("aia"),
            "nme_last": summary.get("nme", {}).get("last"),
            "best_knn_last": summary.get("best_knn", {}).get("last"),
            "nmc_old_means": last["nmc"].get("old_means") if "nmc" in last else None,
            "holding_95_percent": last["spectrum"]["holding_95_percent"] if "spectrum" in last else None,
            "forward_transfer": self.analyses.get("forward_transfer"),
            "task_exclusion_difference": self.analyses.get("task_exclusion_difference"),
        }
        return {name: float(value) for name, value in found.items() if value is not None}

    @property
    def augmentation(self) -> str:
        """Equal for runs whose methods train on the same view."""
        prefix = f"views.{self.keys.get('method.view')}."
        return repr(sorted((k.removeprefix(prefix), as_typed(v)) for k, v in self.keys.items() if k.startswith(prefix)))

    @property
    def data(self) -> Data:
        return self.summary["provenance"]["data"]


def read_runs(arguments: Sequence[str], problems: list[str]) -> list[Run]:
    """Each run once. One that cannot be read is an error if it was named, and one of the `problems` if it was found."""
    named = [typed_path(argument) for argument in arguments]
    folders: dict[Path, Path] = {}
    for top in named:
        if not top.is_dir():
            raise UserError(f"{top} is not a folder: give a run's `out`, or a folder that holds runs")
        if not (found := list(find_runs(top, problems))):
            raise UserError(f"there is no run in {top}: no folder in it has a summary.json")
        for folder in found:
            folders.setdefault(folder.resolve(), folder)
    runs, required = [], {top.resolve() for top in named}
    for real, folder in folders.items():
        try:
            runs.append(read_run(folder, problems))
        except UserError as error:
            if real in required:
                raise
            problems.append(f"Left out: {error}.")
    if not runs:
        raise UserError("\n".join(["no run could be read", *map(printable, problems)]))
    return runs


def find_runs(top: Path, problems: list[str]) -> Iterator[Path]:
    def note(error: OSError) -> None:
        problems.append(f"Left out: cannot search {error.filename}: {error.strerror}.")

    visited = set()  # links may lead in a circle
    for folder, children, files in os.walk(top, onerror=note, followlinks=True):
        real = os.path.realpath(folder)
        children[:] = [] if real in visited else sorted(name for name in children if not name.startswith("."))
        visited.add(real)
        if "summary.json" in files or ("recipe.yaml" in files and has_results(Path(folder))):
            yield Path(folder)


def read_run(folder: Path, problems: list[str]) -> Run:
    summary = read_summary(folder)
    with reading(folder / "recipe.yaml"):
        # Parsing is most of a report's time, and a sweep's recipes have most sections in common.
        sections = re.split(r"(?m)^(?=\w)", (folder / "recipe.yaml").read_text("utf-8"))
        keys = dict(item for section in sections for item in parse_section(section))
        for key, kind in NEEDED_KEYS.items():
            if not isinstance(keys.get(key), kind):
                raise ValueError(f"it has no {key}")
    keys, data = with_newer_keys(keys), summary["provenance"]["data"]
    if "parent" in data:  # each seed goes on from a folder and weights of its own
        keys |= {key: f"run {data['parent']}" for key in ("continue_from", "model.weights") if keys.get(key)}
        data.pop("weights", None)
    if keys.get("train.batch_norm") == "per_rank":  # which makes their number a part of the experiment
        keys["ranks"] = summary["provenance"]["hardware"].get("ranks")
    analyses: Analyses = summary
    if (evaluation := folder / "evaluation.json").exists():
        try:
            analyses = read_analyses(evaluation)
        except UserError as error:
            problems.append(f"Left out: {error}. Run `onward eval` again.")
    for task in (*summary["tasks"][:-1], *analyses["tasks"][:-1]):
        for key in task.keys() - {"cka"}:  # the rest is most of a run's bytes, and is not shown
            del task[key]  # type: ignore[misc]
    null_keys = {key for key, value in keys.items() if value is None}
    return Run(folder, keys["seed"], keys["data.root"], experiment_keys(keys), null_keys, summary, analyses)


def with_newer_keys(keys: Keys) -> Keys:
    """So that a run of an earlier release is averaged with today's further seeds."""
    newer = {**NEWER_KEYS}
    for mark, added in (".last_batch", NEWER_OPTIMIZER_KEYS), (".blur_window", NEWER_VIEW_KEYS):
        sections = [key.removesuffix(mark) for key in keys if key.endswith(mark)]
        newer |= {f"{section}.{key}": value for section in sections for key, value in added.items()}
    return keys | {key: value for key, value in newer.items() if key not in keys}


@cache
def parse_section(text: str) -> list[tuple[str, Any]]:
    tree = YAML(typ="safe").load(text) or {}
    if not isinstance(tree, dict):
        raise ValueError("it does not hold `key: value` lines")
    return list(flatten(tree))


def experiment_keys(keys: Keys) -> Keys:
    """Null is left out, so that it equals a key that an older run does not have."""
    return {key: value for key, value in keys.items() if key not in FREE_KEYS and key != "seed" and value is not None}


def as_typed(value: Any) -> str:
    """A value as an override gives it."""
    if isinstance(value, list):
        return f"[{','.join(map(as_typed, value))}]"
    if isinstance(value, int | float):
        return str(value).lower().removesuffix(".0")
    return "null" if value is None else str(value)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, YAMLError) as error:
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0]
        raise UserError(f"cannot read {path} ({cause})") from None
