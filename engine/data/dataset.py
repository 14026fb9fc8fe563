"""What every data set looks like once it is open, wherever its pixels are."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Generic, Self, TypeVar

import numpy as np
from xxhash import xxh3_64_intdigest as content_hash

# The hash of an empty or missing file, which is a copy of nothing.
NO_CONTENT = content_hash(b"")


@dataclass(eq=False)
class Split(ABC):
    """Labelled images. A sample is a position in `labels`."""

    keys: np.ndarray  # int64: where the underlying files keep each sample
    labels: np.ndarray  # int64

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, samples: np.ndarray) -> Self:
        return replace(self, keys=self.keys[samples], labels=self.labels[samples])

    def hashes(self, samples: np.ndarray) -> np.ndarray:
        """A uint64 for each sample that depends on its content alone, and so is equal for copies."""
        found = np.empty(len(samples), np.uint64)
        for position, size in enumerate(self.measure(samples)):
            pixels = np.empty(3 * size.prod(), np.uint8)
            self.read(samples[position : position + 1], np.zeros(1, np.int64), pixels)
            found[position] = content_hash(pixels.data)
        return found

    @abstractmethod
    def measure(self, samples: np.ndarray) -> np.ndarray:
        """Each sample's (height, width). Checks a sample when it is first asked for; `UserError` names bad ones."""

    @abstractmethod
    def read(self, samples: np.ndarray, offsets: np.ndarray, pixels: np.ndarray) -> None:
        """Write the RGB bytes of measured samples into `pixels`, each at its offset. Threads may call it at once."""


class StoredSplit(Split):
    """A split that `open_dataset` found. Its hashes are those of the stored bytes, and need no decoding."""

    def all_hashes(self) -> np.ndarray:
        return self.hashes(np.arange(len(self)))

    @abstractmethod
    def name(self, sample: int) -> str:
        """How messages refer to an image."""

    @abstractmethod
    def fingerprint_v1(self) -> str:
        """What release 0.1 knew these images by, and wrote into its runs and shards. It covers only some content."""


SplitT = TypeVar("SplitT", bound=StoredSplit)
AnySplitT = TypeVar("AnySplitT", bound=Split)


@dataclass(frozen=True)
class Reading:
    """What the user has said about how to read a source. `open_dataset` explains each."""

    class_level: int | None = None
    bit_depth: int | None = None
    test_split: str | None = None
    allow_test_copies: bool = False
    optional_training: Collection[str] = ()
    may_lack_classes: bool = False


@dataclass(frozen=True)
class Listing(Generic[SplitT]):
    """All that a source holds, before classes are chosen and samples ordered."""

    class_names: list[str]
    train: SplitT
    test: SplitT | None
    provenance: dict[str, Any]


@dataclass(frozen=True)
class Dataset(Generic[AnySplitT]):
    """Two class-ordered splits. Each has an image of every class, but for those whose training images are optional."""

    class_names: list[str]
    train: AnySplitT
    test: AnySplitT
    provenance: dict[str, Any]

    @property
    def splits(self) -> dict[str, AnySplitT]:
        return {"train": self.train, "test": self.test}

    def marked(self, *change: Any) -> Self:
        """With fingerprints that tell it from the same files without this change."""
        fingerprints = {key: digest(self.provenance[key], *change) for key in ("fingerprint", "fingerprint_v1")}
        return replace(self, provenance=self.provenance | fingerprints)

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
