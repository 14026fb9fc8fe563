"""Finding the image that a table means."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from pathlib import Path

from ..splits import TRAIN, plain, split_of
from ..text import on_disk, tidy
from .walking import has_image_suffix, walk

PROBED_ROWS = 20


class Locator:
    """Paths start from the table's own folder. If they do not, they are looked for among the images below `root`."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.by_ending = cache(self._by_ending)

    def for_table(self, file: Path, paths: Sequence[str]) -> Callable[[str, str], list[str]] | None:
        """A function from a written path and its split to the files that it may mean. None if it lists no image."""
        probed = [path for path in paths[:: max(1, len(paths) // PROBED_ROWS)] if path]
        for folder in file.parent, self.root:
            if any(Path(join(str(folder), path)).is_file() for path in probed if len(path) < 256 or "/" in path):
                return partial(lambda folder, path, _split: [join(folder, path)], str(folder))
        return self.search if any(self.search(path, TRAIN) for path in probed) else None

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


def join(folder: str, written: str) -> str:
    """The file that a cell means, though it was written on Windows, or on macOS with its decomposed accents."""
    written = written.replace("\\", "/")
    forms = [written] if written.isascii() else [written, *(unicodedata.normalize(f, written) for f in ("NFC", "NFD"))]
    # A Path for each of a million rows takes seconds.
    paths = [os.path.normpath(os.path.join(folder, on_disk(form))) for form in forms]  # noqa: PTH118
    return paths[0] if len(paths) == 1 else next(filter(os.path.exists, paths), paths[0])
