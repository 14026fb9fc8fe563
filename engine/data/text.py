"""Names as people write them, and lists of names in messages."""

import os
import re
import unicodedata
from collections.abc import Hashable, Iterable
from contextlib import suppress
from pathlib import Path

from ..errors import UserError
from ..runtime.files import typed_path

SHOWN_ITEMS = 20
# In order of preference: a validation split keeps the test split unseen, and ImageNet's test split has no labels.
TEST_WORDS = ("val", "valid", "validation", "dev", "eval", "test", "testing", "holdout")
TRAIN_WORDS = ("train", "training")
# Words that may stand beside a split's own in its name.
FILLERS = "dataset|set|data|images"
MORE_FILLERS = "split|image|imgs?|photos|pics|pictures|files|samples|public|private|final|(un)?labell?ed"
ANY_SPLIT_WORD = re.compile("|".join(TRAIN_WORDS + TEST_WORDS), re.IGNORECASE)


def tidy(name: str) -> str:
    """One spelling for a name: macOS stores accents decomposed, and a Linux file name need not be UTF-8."""
    if not name.isascii():
        with suppress(UnicodeError):  # in an ASCII locale, Python leaves a file name's UTF-8 undecoded
            name = name.encode(errors="surrogateescape").decode()
        name = unicodedata.normalize("NFC", name.encode(errors="backslashreplace").decode())
    return name.strip()


def on_disk(path: str) -> str:
    """A path from a text file, in a form that opens also in a locale that cannot spell it."""
    try:
        os.fsencode(path)
    except UnicodeEncodeError:
        return os.fsdecode(path.encode(errors="surrogateescape"))
    return path


def local_path(text: str | Path) -> Path:
    return typed_path(on_disk(str(text)))


def heading(cell: str) -> str:
    """A column's heading, less case, quotes, spaces and underscores."""
    return re.sub(r"[\W_]", "", cell.lower())


def split_word(name: str) -> str | None:
    """The word by which a name such as `TrainSet` or `val-00000-of-00002` names a split. `train_test` names none."""
    if not ANY_SPLIT_WORD.search(name):
        return None
    found = [word for word in words(name) if word in TRAIN_WORDS + TEST_WORDS]
    return found[0] if len({word in TRAIN_WORDS for word in found}) == 1 else None


def is_split_name(name: str) -> bool:
    """Whether a name can mean nothing but a split: `TestSet` and `val_images_2017`, but not `test tube`."""
    word = split_word(name)
    return word is not None and all(re.fullmatch(f"{word}|{MORE_FILLERS}|", other) for other in words(name))


def words(name: str) -> list[str]:
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return [re.sub(f"({FILLERS})$", "", word) for word in re.findall(r"[^\W\d_]+", spaced)]


def is_one_to_one(pairs: Iterable[tuple[Hashable, Hashable]]) -> bool:
    """Whether two ways to name things put the same things together."""
    distinct = set(pairs)
    return len(distinct) == len({one for one, _ in distinct}) == len({other for _, other in distinct})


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
