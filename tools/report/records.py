"""What a run's files say about it, read without torch."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from ...errors import UserError

FORMAT = 1
# A run may go on with other values for these: they change its place or its speed, not the experiment.
FREE_KEYS = {
    "out",
    "trackers",
    "data.root",
    "data.budget_gb",
    "train.compile",
    "train.cuda_graph",
    "train.checkpoint_minutes",
}


def read_summary(folder: Path) -> dict[str, Any]:
    try:
        summary = from_json((folder / "summary.json").read_bytes())
        newer = summary["onward_run_format"] > FORMAT
    except (OSError, ValueError, LookupError, TypeError):
        raise UserError(f"{folder} is not a run folder: it has no summary.json of Onward's") from None
    if newer:
        raise UserError(f"{folder} was written by a newer Onward: upgrade to open it")
    return summary


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
