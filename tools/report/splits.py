"""Which images a run was scored on."""

from ...storage.provenance import Data
from .runs import Run, as_typed

SPLIT_KEYS = "data.test_split", "data.validation"


def parts_of(run: Run) -> list[Data]:
    return run.data.get("each", [run.data])


def is_validation(run: Run) -> bool:
    return any(part.get("scored_on") == "validation" for part in parts_of(run))


def split_choice(run: Run) -> str:
    """What the recipe chose, or nothing for each data set's usual test images."""
    return " ".join(f"{key.removeprefix('data.')}={as_typed(run.keys[key])}" for key in SPLIT_KEYS if key in run.keys)


def scored_on(run: Run) -> str:
    """Words that follow "scored on"."""
    return " and ".join(dict.fromkeys(map(split_name, parts_of(run))))


def split_name(data: Data) -> str:
    if data.get("scored_on") == "validation":
        return "validation images held out of the training split"
    split = data.get("test_split", {})
    return "a test split that Onward made" if split.get("made") else f"the {split.get('name') or 'test'} split"
