"""Several splits as one: the domains of a sequence, or the training and validation images of a transfer set."""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import UserError, suggestion
from .dataset import Dataset, Split, StoredSplit, digest
from .text import bullets

logger = logging.getLogger("onward")

UNKNOWN = -1


@dataclass(eq=False)
class Joined(StoredSplit):
    """Its keys are (samples, 2): the number of a part, and a sample of that."""

    parts: Sequence[Any]
    roots: Sequence[str]

    @classmethod
    def of(cls, roots: Sequence[str], parts: Sequence[Split], labels: Sequence[np.ndarray]) -> "Joined":
        """`labels` take each part's labels to the joint ones. Images of `UNKNOWN` classes are left out."""
        keys = [np.column_stack([np.full(len(part), index), np.arange(len(part))]) for index, part in enumerate(parts)]
        joint = np.concatenate([new[part.labels] for part, new in zip(parts, labels, strict=True)])
        return cls(np.concatenate(keys), joint, parts, roots).take(np.flatnonzero(joint != UNKNOWN))

    @property
    def origins(self) -> np.ndarray:
        return self.keys[:, 0]

    def by_part(self, samples: np.ndarray) -> Iterator[tuple[Any, np.ndarray, np.ndarray]]:
        """Each part that holds some of them, a mask of those, and its own numbers for them."""
        origins, own = self.keys[samples].T
        for origin in np.unique(origins):
            yield self.parts[origin], origins == origin, own[origins == origin]

    def hashes(self, samples: np.ndarray) -> np.ndarray:
        found = np.empty(len(samples), np.uint64)
        for part, chosen, own in self.by_part(samples):
            found[chosen] = part.hashes(own)
        return found

    def measure(self, samples: np.ndarray) -> np.ndarray:
        sizes = np.empty((len(samples), 2), np.int32)
        for part, chosen, own in self.by_part(samples):
            sizes[chosen] = part.measure(own)
        return sizes

    def read(self, samples: np.ndarray, offsets: np.ndarray, pixels: np.ndarray) -> None:
        for part, chosen, own in self.by_part(samples):
            part.read(own, offsets[chosen], pixels)

    def name(self, sample: int) -> str:
        origin, own = self.keys[sample].tolist()
        return f"{self.parts[origin].name(own)} of {self.roots[origin]}"

    def fingerprint_v1(self) -> str:
        return digest([part.fingerprint_v1() for part in self.parts])


def labels_by_name(theirs: Sequence[str], ours: Sequence[str]) -> np.ndarray:
    """Our label for each of their classes, or `UNKNOWN`. Case and separators count only where they tell two apart."""

    def folded(name: str) -> str:
        return re.sub(r"[\s_-]+", " ", name.casefold())

    uses = Counter(map(folded, ours)) | Counter(map(folded, theirs))
    exact = {name: label for label, name in enumerate(ours)}
    loose = {folded(name): label for label, name in enumerate(ours) if uses[folded(name)] == 1}
    return np.array([exact.get(name, loose.get(folded(name), UNKNOWN)) for name in theirs], np.int64)


def joined_domains(roots: Sequence[str], domains: Sequence[Dataset], drops_others: bool) -> Dataset[Joined]:
    """The first domain names the classes. A later one may lack some; it may have others only if they are dropped."""
    names = domains[0].class_names
    labels = [labels_by_name(domain.class_names, names) for domain in domains]
    for root, domain, found in zip(roots, domains, labels, strict=True):
        others = [name for name, label in zip(domain.class_names, found, strict=True) if label == UNKNOWN]
        trained = {*found[np.unique(domain.train.labels)].tolist()} - {UNKNOWN}
        if others and not (drops_others and trained):
            raise UserError(
                f"scenario.kind=domains matches classes by name, and {root} has some that {roots[0]} lacks. Rename "
                f"them, or list the classes to use in data.classes:"
                f"{bullets(f'{name!r}. {suggestion(name, names)}' for name in others)}"
            )
        if not trained or (found[domain.test.labels] == UNKNOWN).all():
            raise UserError(f"{root} needs both training and test images of some of the classes of {roots[0]}")
        if absent := [name for label, name in enumerate(names) if label not in trained]:
            logger.warning(f"{root} has no training images of {len(absent)} of the classes:{bullets(absent)}")
    train, test = (
        Joined.of(roots, [domain.splits[split] for domain in domains], labels) for split in ("train", "test")
    )
    return Dataset(names, train, test, {})
