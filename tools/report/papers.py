"""The papers' figures, for the groups that repeat a paper's experiment."""

from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

from ruamel.yaml import YAML

from ...loading.differences import flatten
from .runs import Keys, Run, experiment_keys


@dataclass(frozen=True)
class Published:
    command: str  # the arguments of `onward run`
    metric: str
    figure: str  # as printed, with its own number of decimals
    source: str
    second_hand: bool


@cache
def papers() -> dict[str, Any]:
    return YAML(typ="safe").load((files(__package__) / "papers.yaml").read_bytes())


@cache
def all_published() -> list[Published]:
    return [
        Published(command, table["metric"], str(figure), table["source"], table.get("second_hand", False))
        for table in papers()["tables"]
        for command, figure in table["figures"].items()
    ]


def published_for(run: Run) -> dict[str, Published]:
    """By metric. A recipe's name says its data and method, so that only likely recipes are loaded."""
    likely = [[prefix, run.keys["method.name"]] for prefix, parts in papers()["data"].items() if is_data(run, parts)]
    return {
        entry.metric: entry
        for entry in all_published()
        if entry.command.split()[0].split("_")[:2] in likely and is_recipe(run, entry.command)
    }


def is_data(run: Run, parts: list[dict[str, Any]]) -> bool:
    """By class names and sizes, as a fingerprint also changes with the files' format."""
    data, names = run.data, run.summary["class_names"]
    if len(data.get("each", [data])) != len(parts) or isinstance(run.root, list) != (len(parts) > 1):
        return False
    for ours, theirs in zip(data.get("each", [data]), parts, strict=True):
        own_names, names = names[: theirs["classes"]], names[theirs["classes"] :]
        fewest, most = theirs["train"]
        images = ours.get("images", {})
        sizes_fit = fewest <= images.get("train", 0) <= most and images.get("test") == theirs["test"]
        if not (sizes_fit and len(own_names) == theirs["classes"] and set(theirs["among_them"]) <= set(own_names)):
            return False
    return not names


def is_download(run: Run) -> bool:
    """torchvision checks those files' digests, so they are the very images that the papers used."""
    data = run.data
    return all(part.get("kind") in ("cifar10", "cifar100") for part in data.get("each", [data]))


def is_recipe(run: Run, command: str) -> bool:
    """A key that is newer than the run counts as its default. Further measurements do not change the figures."""
    every_key, chosen_keys = shipped_keys(command)
    compared = [key for key in (*run.keys, *run.null_keys, *chosen_keys) if not key.startswith("evaluation.")]
    return all(run.keys.get(key) == every_key.get(key) for key in compared)


@cache
def shipped_keys(command: str) -> tuple[Keys, Keys]:
    """All of them, and those that are not at their default."""
    from ...loading.recipes import SHIPPED, load_recipe  # here, because it imports torch

    name, *overrides = command.split()
    recipe = load_recipe(SHIPPED / f"{name}.yaml", overrides)
    every, chosen = (recipe.model_dump(mode="json", exclude_defaults=exclude) for exclude in (False, True))
    return experiment_keys(dict(flatten(every))), experiment_keys(dict(flatten(chosen)))
