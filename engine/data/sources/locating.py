"""Finding the image that a table means."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from pathlib import Path

from ..splits import TRAIN, plain, split_of
from ..text import on_disk, tidy
from .walking import has_image_suffix, walk

PROBED_ROWS = 20
# From a written path and its split to the files that it may mean.
Locate = Callable[[str, str], list[str]]


class Locator:
    """Paths start from the table's own folder. If they do not, they are looked for among the images below `root`."""

    def __init__(self, root: Path, is_given: bool = False) -> None:
        self.root, self.is_given = root, is_given
        self.by_ending = cache(self._by_ending)

    def for_table(self, file: Path, paths: Sequence[str]) -> Locate | None:
        """None if the table lists no image that is there."""
        probed = [path for path in paths[:: max(1, len(paths) // PROBED_ROWS)] if path]
        if found := starting_from(file.parent, probed) or starting_from(self.root, probed):
            return found
        if any(self.search(path, TRAIN) for path in probed):
            return self.search
        # A list that was given as the data may lie in a folder such as `splits/`.
        return starting_from(file.parent / "..", probed) if self.is_given else None

    def search(self, written: str, split: str) -> list[str]:
        ending = tidy(written).replace("\\", "/").removeprefix("./").lstrip("/")
        found = self.by_ending(ending.count("/") + 1).get(ending, [])
        if len(found) > 1:  # train/1.png and test/1.png
            return [path for path in found if plain(split) in self.splits_of(path)] or found
        return found

    def splits_of(self, path: str) -> set[str]:
        return {plain(split_of(name) or "") for name in Path(path).relative_to(self.root).parts[:-1]}

    @cached_property
    def images(self) -> list[str]:
        return [os.path.normpath(path) for path in walk(self.root) if has_image_suffix(path)]

    def _by_ending(self, names: int) -> dict[str, list[str]]:
        """The images by their last few names, with the suffix and without."""
        found = defaultdict(list)
        for path in self.images:
            ending = tidy("/".join(path.rsplit("/", names)[-names:]))
            found[ending].append(path)
            found[ending.rpartition(".")[0]].append(path)
        return found


def starting_from(folder: Path, probed: Sequence[str]) -> Locate | None:
    start = str(folder)
    if any(Path(join(start, path)).is_file() for path in probed if len(path) < 256 or "/" in path):
        return lambda path, _split: [join(start, path)]
    return None


def join(folder: str, written: str) -> str:
    """The file that a cell means, though it was written on Windows, or on macOS with its decomposed accents."""
    written = written.replace("\\", "/")
    forms = [written] if written.isascii() else [written, *(unicodedata.normalize(f, written) for f in ("NFC", "NFD"))]
    # A Path for each of a million rows takes seconds.
    paths = [os.path.normpath(os.path.join(folder, on_disk(form))) for form in forms]  # noqa: PTH118
    return paths[0] if len(paths) == 1 else next(filter(os.path.exists, paths), paths[0])
