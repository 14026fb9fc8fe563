"""Whether two recipes are one experiment. Reports use this without torch."""

from collections.abc import Iterator, Mapping
from json import dumps
from typing import Any

# These change a run's place, its logs or its speed, and not the experiment.
INCIDENTAL_KEYS = (
    "out",
    "trackers",
    "data.budget_gb",
    "train.compile",
    "train.cuda_graph",
    "train.candidates",
    "train.checkpoint_minutes",
)
# A run may go on with other values for these. Data is told apart by its fingerprint.
FREE_KEYS = {*INCIDENTAL_KEYS, "data.root"}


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
