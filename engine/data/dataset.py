"""What every data set looks like once it is open, wherever its pixels are."""

import hashlib
import json
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, Generic, Self, TypeVar

import numpy as np


@dataclass(eq=False)
class Split(ABC):
    """Labelled images. A sample is a position in `labels`."""

    keys: np.ndarray  # int64: where the underlying files keep each sample
    labels: np.ndarray  # int64

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, samples: np.ndarray) -> Self:
        return replace(self, keys=self.keys[samples], labels=self.labels[samples])

    @abstractmethod
    def fingerprint(self) -> str:
        """Tells these images from others without decoding them. Copying or moving the files does not change it."""

    @abstractmethod
    def measure(self, samples: np.ndarray) -> np.ndarray:
        """Each sample's (height, width). Checks a sample when it is first asked for; `UserError` names bad ones."""

    @abstractmethod
    def read(self, samples: np.ndarray, offsets: np.ndarray, pixels: np.ndarray) -> None:
        """Write the RGB bytes of measured samples into `pixels`, each at its offset. Threads may call it at once."""


SplitT = TypeVar("SplitT", bound=Split)


@dataclass(frozen=True)
class Listing(Generic[SplitT]):
    """All that a source holds, before classes are chosen and samples ordered."""

    class_names: list[str]
    train: SplitT
    test: SplitT | None
    provenance: dict[str, Any]


@dataclass(frozen=True)
class Dataset(Generic[SplitT]):
    """Two class-ordered splits, each with at least one image of every class."""

    class_names: list[str]
    train: SplitT
    test: SplitT
    provenance: dict[str, Any]

    @property
    def splits(self) -> dict[str, SplitT]:
        return {"train": self.train, "test": self.test}

    def verify(self) -> None:
        """Find bad images now, not at the task that first needs them. `hold` does not repeat the work."""
        for split in self.splits.values():
            split.measure(np.arange(len(split)))


def digest(*parts: Any) -> str:
    """A short hash of arrays, bytes and JSON-able values."""
    total = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            part = np.ascontiguousarray(part).data
        elif not isinstance(part, bytes):
            part = json.dumps(part).encode()
        total.update(hashlib.sha256(part).digest())
    return total.hexdigest()[:32]
