"""`evaluation.json`, which gathers what each `onward eval` of a run has found."""

from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock

from ..errors import UserError
from ..runtime.files import explained_write_errors, replacing
from .summary import as_json, read_analyses

Findings = dict[str, Any]


def add_evaluation(path: Path, found: Findings, same_run: bool = True) -> tuple[Findings, Path | None]:
    """Returns all that the file now holds. If that is not all that it held, also the name of a copy of the old file."""
    with explained_write_errors(path), FileLock(path.with_name(".evaluation.lock")):
        kept = None
        if path.exists():
            try:
                earlier: Findings | None = dict(read_analyses(path)) if same_run else None
            except UserError:
                earlier = None
            found = merged(earlier, found)
            if earlier is None or merged(found, earlier) != found:
                kept = next(name for n in count(1) if not (name := path.with_stem(f"{path.stem}-{n}")).exists())
                with replacing(kept) as file:
                    file.write(path.read_bytes())
        with replacing(path) as file:
            file.write(as_json(found))
    return found, kept


def merged(earlier: Any, later: Any) -> Any:
    """Where both have a figure, the later one counts."""
    if isinstance(earlier, dict) and isinstance(later, dict):
        return earlier | {key: merged(earlier.get(key), value) for key, value in later.items()}
    if isinstance(earlier, list) and isinstance(later, list) and len(earlier) == len(later):
        return [merged(*pair) for pair in zip(earlier, later, strict=True)]
    return later
