"""Features of frozen networks on disk, shared by tasks, runs and methods.

Each way to compute features has a folder of pieces. A piece holds some images' identities and their features. It
appears whole under a name of its own and never changes, so runs need no lock, and a kill loses one piece at most.
"""

import math
import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from uuid import uuid4
from zipfile import BadZipFile

import numpy as np

from ..errors import UserError
from ..runtime.files import cache_folder, replacing, typed_path
from ..runtime.progress import log

FOLDER, LIMIT, DEFAULT_LIMIT_GB = "ONWARD_FEATURES", "ONWARD_FEATURES_GB", 10
SUFFIX = ".onward-features"


def limit_bytes() -> float:
    text = os.environ.get(LIMIT) or DEFAULT_LIMIT_GB
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text) * 1e9
    raise UserError(f"{LIMIT}={text} must be the feature cache's size in gigabytes, such as 10, or 0 for no cache")


class FeatureCache:
    def __init__(self, key: str) -> None:
        self.root = typed_path(os.environ.get(FOLDER) or cache_folder() / "features")
        self.folder, self.limit = self.root / key, limit_bytes()

    def read(self, images: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
        """The features of these sorted identities, and a mask of those that were found."""
        features, found = np.zeros((len(images), width), np.float32), np.zeros(len(images), bool)
        for path in sorted(self.folder.glob(f"*{SUFFIX}")) if self.limit and os.access(self.folder, os.R_OK) else ():
            # Another run may have just removed it. A damaged one fails its checksum, and ages out.
            with suppress(OSError, ValueError, LookupError, EOFError, BadZipFile), path.open("rb") as file:
                piece = np.load(file)
                held = piece["images"]
                rows = np.searchsorted(images, held).clip(max=len(images) - 1)
                if (wanted := (images[rows] == held) & ~found[rows]).any():
                    features[rows[wanted]] = piece["features"][wanted]
                    found[rows[wanted]] = True
                    os.utime(path)
        return features, found

    def write(self, images: np.ndarray, features: np.ndarray) -> None:
        """A run does not depend on its cache, so it goes on if this fails."""
        if not self.limit:
            return
        try:
            with replacing(self.folder / f"{uuid4().hex}{SUFFIX}") as file:
                np.savez(file, images=images, features=features)
        except UserError as error:
            warn_once(self.root, str(error).partition(": ")[2].partition(".")[0])
        self.trim()

    def trim(self) -> None:
        """Remove the pieces that were read longest ago, and what kills have left, until the rest fit the limit."""
        pieces = []
        for path in self.root.glob(f"*/*{SUFFIX}*") if os.access(self.root, os.W_OK) else ():
            with suppress(OSError):
                status = path.stat()
                pieces.append((status.st_mtime_ns, status.st_size, path))
        room = self.limit
        for _, size, path in sorted(pieces, reverse=True):
            if (room := room - size) < 0:
                with suppress(OSError):
                    path.unlink()


@cache
def warn_once(root: Path, why: str) -> None:
    log.warning("Cannot cache features in %s (%s), so they will be computed again. Set %s.", root, why, FOLDER)
