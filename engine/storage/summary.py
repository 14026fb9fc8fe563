"""What a run's `summary.json` and `evaluation.json` hold. Reports read them without torch.

At run time these are plain dicts. They may have further keys, such as a score that a method adds.
"""

import json
from pathlib import Path
from typing import Annotated, Any, NotRequired, Required, TypeVar

from pydantic import Field, FiniteFloat, TypeAdapter, ValidationError
from typing_extensions import TypedDict

from ..errors import UserError
from .provenance import Provenance

FORMAT = 2

T = TypeVar("T")


class Spectrum(TypedDict):
    eigenvalues: list[FiniteFloat]
    holding_95_percent: int


class NearestMean(TypedDict):
    old_means: NotRequired[FiniteFloat]  # unless the features have grown since
    new_means: NotRequired[FiniteFloat]


class TaskResult(TypedDict, total=False):
    classes: int  # seen so far
    seconds: FiniteFloat
    top5: FiniteFloat
    task_il: list[FiniteFloat]  # on each task so far
    accuracy_before: FiniteFloat  # on this task, before it was learned
    accuracy_untrained: FiniteFloat
    cka: list[FiniteFloat]
    spectrum: Spectrum
    nmc: NearestMean
    linear_probe: list[FiniteFloat]
    linear_probe_by_domain: list[FiniteFloat]
    semi_supervised: dict[str, list[dict[str, Any]]]  # by the share of labels, for each data set
    transfer: dict[str, dict[str, Any]]
    on: dict[str, dict[str, Any]]  # by the data that `onward eval --on` was given


class Score(TypedDict, total=False):
    """In percent. A run has these from its first finished task on."""

    accuracy: list[FiniteFloat]
    aia: FiniteFloat
    last: FiniteFloat
    accuracy_matrix: list[Annotated[list[FiniteFloat], Field(min_length=1)]]


class Analyses(Score, total=False):
    """`evaluation.json`, and what a summary has in common with it."""

    tasks: Required[list[TaskResult]]
    accuracy_of: str
    best_knn: Score
    forgetting: FiniteFloat
    forward_transfer: FiniteFloat
    task_exclusion_difference: FiniteFloat


class Summary(Analyses, total=False):
    onward_run_format: int
    finished: Required[bool]
    class_names: Required[list[str]]
    provenance: Required[Provenance]
    aa_old: FiniteFloat
    aa_new: FiniteFloat
    average_forgetting: FiniteFloat
    bwt: FiniteFloat
    fwt: FiniteFloat
    task_il: FiniteFloat
    top5: FiniteFloat
    nme: Score
    parameters: int
    memory_mb: FiniteFloat


SUMMARY, ANALYSES = TypeAdapter(Summary), TypeAdapter(Analyses)


def read_summary(folder: Path) -> Summary:
    path = folder / "summary.json"
    summary = read_json(path)
    if not (isinstance(summary, dict) and isinstance(summary.get("onward_run_format"), int)):
        raise UserError(without_summary(folder))
    if summary["onward_run_format"] > FORMAT:
        raise UserError(f"{folder} was written by a newer Onward: upgrade to open it")
    checked = validated(SUMMARY, summary, path)
    lengths = {len(checked["tasks"]), len(checked.get("accuracy", ())), len(checked.get("accuracy_matrix", ()))}
    if checked["finished"] and not (checked["tasks"] and len(lengths) == 1 and {"aia", "last"} <= checked.keys()):
        raise UserError(f"{path} is damaged (it says finished, but lacks results)")
    return checked


def read_analyses(path: Path) -> Analyses:
    analyses = validated(ANALYSES, read_json(path), path)
    if not analyses["tasks"]:
        raise UserError(f"{path} is damaged (it has no tasks)")
    return analyses


def as_json(content: dict[str, Any]) -> bytes:
    """A line for each key and each task. One for each number would treble a long run's file."""

    def spelt(key: str, value: Any) -> str:
        return "[\n    " + ",\n    ".join(map(json.dumps, value)) + "\n  ]" if key == "tasks" else json.dumps(value)

    return ("{\n" + ",\n".join(f"  {json.dumps(k)}: {spelt(k, v)}" for k, v in content.items()) + "\n}\n").encode()


def read_json(path: Path) -> Any:
    """None for a file that is missing or is not JSON."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError, RecursionError):
        return None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None


def validated(kind: TypeAdapter[T], content: Any, path: Path) -> T:
    """The content itself, so that keys beyond its type are kept."""
    try:
        kind.validate_python(content, strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"{'.'.join(map(str, first['loc']))}: {first['msg']}" if first["loc"] else "it is not a JSON object"
        raise UserError(f"{path} is damaged ({cause})") from None
    return content


def has_results(folder: Path) -> bool:
    """Whether a run has been at work here, even if its summary is lost."""
    return (folder / "recipe.yaml").exists() and any((folder / n).exists() for n in ("metrics.parquet", "checkpoints"))


def without_summary(folder: Path) -> str:
    if has_results(folder):
        state = "damaged" if (folder / "summary.json").exists() else "missing"
        return f"{folder / 'summary.json'} is {state}: put it back, or move the run away and train it again"
    inside = min([*folder.glob("*/summary.json"), *folder.glob("*/*/summary.json")], default=None)
    hint = f". Did you mean {inside.parent}?" if inside else ""
    return f"{folder} is not a run folder: it has no summary.json of Onward's{hint}"
