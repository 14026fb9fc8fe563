"""What a run's files say about it. Reports read this without torch."""

from pathlib import Path
from typing import Any

from pydantic_core import from_json

from ..errors import UserError

FORMAT = 1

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
