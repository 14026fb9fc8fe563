"""A finished run's `state.pt`, and the images that its model has learned, which no later test should hold."""

from typing import Any

import numpy as np

from ..data.dataset import NO_CONTENT, Split
from ..data.holdout import TOLERATED_COPIES
from ..errors import UserError
from .checkpoint import read_if_whole
from .run_folder import RunFolder

FILE = "state.pt"


def read_final_state(folder: RunFolder) -> dict[str, Any] | None:
    path = folder.path / FILE
    return read_if_whole(path) if path.is_file() else None


def learned_hashes(folder: RunFolder) -> np.ndarray:
    """Those of the runs that it went on from too. A run of release 0.1 has recorded none."""
    content = read_final_state(folder)
    return content["learned"].numpy().view(np.uint64) if content else np.empty(0, np.uint64)


def refuse_learned(folder: RunFolder, tested: Split, samples: np.ndarray, remedy: str) -> None:
    hashes = tested.hashes(samples)
    copies = np.count_nonzero(np.isin(hashes, learned_hashes(folder)) & (hashes != NO_CONTENT))
    if copies > TOLERATED_COPIES * len(samples):
        raise UserError(
            f"{folder.path} was trained on {copies:,} of these {len(samples):,} test images, so accuracy would come "
            f"out too high: take them out of the test split{remedy}"
        )
