"""What a run's files say about it, and whether two runs are one experiment. Reports read this without torch."""

from collections.abc import Iterator, Mapping
from json import dumps
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from .errors import UserError

FORMAT = 1
# These change a run's place, its logs or its speed, and not the experiment.
INCIDENTAL_KEYS = "out", "trackers", "data.budget_gb", "train.compile", "train.cuda_graph", "train.checkpoint_minutes"
# A run may go on with other values for these. Data is told apart by its fingerprint.
FREE_KEYS = {*INCIDENTAL_KEYS, "data.root"}

Summary = dict[str, Any]


def read_summary(folder: Path) -> Summary:
    try:
        summary = from_json((folder / "summary.json").read_bytes())
        newer = summary["onward_run_format"] > FORMAT
    except (OSError, ValueError, LookupError, TypeError):
        inside = min([*folder.glob("*/summary.json"), *folder.glob("*/*/summary.json")], default=None)
        hint = f". Did you mean {inside.parent}?" if inside else ""
        raise UserError(f"{folder} is not a run folder: it has no summary.json of Onward's{hint}") from None
    if newer:
        raise UserError(f"{folder} was written by a newer Onward: upgrade to open it")
    return summary


def differing_keys(there: Mapping[str, Any], here: Mapping[str, Any]) -> Iterator[str]:
    old, new = dict(flatten(there)), dict(flatten(here))
    for key in old | new:
        if key not in FREE_KEYS and old.get(key) != new.get(key):
            yield f"{key} is {dumps(old.get(key))} there and {dumps(new.get(key))} here"


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
