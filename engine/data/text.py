"""Names as people write them, and lists of names in messages."""

import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from ..errors import UserError

SHOWN_ITEMS = 20
# In order of preference: a validation split keeps the test split unseen, and ImageNet's test split has no labels.
TEST_WORDS = ("val", "valid", "validation", "dev", "eval", "test", "testing")
TRAIN_WORDS = ("train", "training")


def tidy(name: str) -> str:
    """One spelling for a name: macOS stores accents decomposed, and a Linux file name need not be UTF-8."""
    return unicodedata.normalize("NFC", name.encode(errors="backslashreplace").decode()).strip()


def heading(cell: str) -> str:
    """A column's heading, less case, quotes, spaces and underscores."""
    return re.sub(r"[\W_]", "", cell.lower())


def split_word(name: str) -> str | None:
    """The word by which a name such as `TrainSet` or `val-00000-of-00002` names a split. `train_test` names none."""
    words = (re.sub("(dataset|set|data|images)$", "", word) for word in re.findall(r"[^\W\d_]+", name.lower()))
    found = [word for word in words if word in TRAIN_WORDS + TEST_WORDS]
    return found[0] if len({word in TRAIN_WORDS for word in found}) == 1 else None


def bullets(items: Iterable[object]) -> str:
    lines = [f"\n  {item}" for item in items]
    hidden = len(lines) - SHOWN_ITEMS
    return "".join(lines[:SHOWN_ITEMS]) + (f"\n  and {hidden} more" if hidden > 0 else "")


def read_lines(path: Path) -> list[str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            return list(file)
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet: 'CSV UTF-8').") from None
