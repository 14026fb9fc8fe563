"""Images of any format to upright RGB bytes, through Pillow."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, UnidentifiedImageError

from ..errors import UserError
from .dataset import StoredSplit, content_hash, digest
from .parallel import map_on_cores
from .pixels import FULL_DEPTH, MAX_PIXELS, deep_values, is_deep_file, to_rgb
from .text import bullets

# A split whose pixels fit in this much host memory is decoded once in a run, however often it is held.
KEPT_BYTES = 2 << 30


class BadImage(NamedTuple):
    name: str
    reason: str

    def __str__(self) -> str:
        return f"{self.name}: {self.reason}"


def refuse(bad: list[BadImage]) -> None:
    if bad:
        raise UserError(
            f"{len(bad)} of the images cannot be read. Repair or remove them, or leave them out with "
            f"`onward convert --skip-bad`:{bullets(bad)}"
        )


class Scan(NamedTuple):
    """What an image's bytes tell without being decoded."""

    hash: int
    length: int
    is_deep: bool  # it has more than 8 bits a channel


SCAN_TYPE = np.dtype([("hash", np.uint64), ("length", np.int64), ("is_deep", bool)])


def scan_file(contents: bytes) -> Scan:
    return Scan(content_hash(contents), len(contents), is_deep_file(contents))


def scan_array(array: np.ndarray) -> Scan:
    shape = content_hash(str(array.shape).encode())
    return Scan(content_hash(array.tobytes(), seed=shape), array.nbytes, array.itemsize > 1)


class Source(ABC):
    """Unconverted images, each known by an integer key below `count`."""

    def __init__(self, count: int) -> None:
        self.bit_depth = FULL_DEPTH
        self._scans = np.full(count, np.array((0, -1, False), SCAN_TYPE))  # a length of -1 until scanned

    @abstractmethod
    def name(self, key: int) -> str:
        """How messages and the shard index refer to an image."""

    @abstractmethod
    def open(self, key: int) -> Image.Image: ...

    @abstractmethod
    def scan(self, keys: list[int]) -> Iterable[Scan]:
        """Read these images, whose keys ascend."""

    def fingerprint_v1(self, keys: np.ndarray) -> str:
        """Only the kinds of source that release 0.1 could read have one of their own."""
        return digest(self.scans(keys)["hash"])

    def scans(self, keys: np.ndarray) -> np.ndarray:
        """The `Scan` of each key, as a structured array. No image is read twice."""
        if len(new := np.unique(keys[self._scans["length"][keys] < 0])):
            self._scans[new] = np.array(list(self.scan(new.tolist())), SCAN_TYPE)
        return self._scans[keys]

    def largest_value(self, key: int) -> int:
        """Of a 16-bit image."""
        try:
            return int(deep_values(self.open(key), partial(self.open, key))[0].max())
        except Exception:  # `load` reports it
            return 0

    def prepare(self, keys: np.ndarray, scratch: Path | None = None) -> None:  # noqa: B027
        """Get ready to open these images in any order, from any thread or forked process."""

    def load(self, key: int) -> Image.Image | BadImage:
        try:
            return to_rgb(partial(self.open, key), self.bit_depth)
        except MemoryError:
            raise
        except UnidentifiedImageError:
            return BadImage(self.name(key), "not an image in a format that Pillow reads")
        except Image.DecompressionBombError:
            return BadImage(self.name(key), f"more than the limit of {MAX_PIXELS:,} pixels")
        except Exception as error:  # Pillow's decoders raise many kinds on damaged files
            return BadImage(self.name(key), str(error) or type(error).__name__)


@dataclass(eq=False)
class SourceSplit(StoredSplit):
    """A split that is read where it lies, without converting."""

    source: Source

    @cached_property
    def _sizes(self) -> np.ndarray:
        return np.zeros((len(self), 2), np.int32)  # zero until measured

    @cached_property
    def _kept(self) -> dict[int, bytes]:
        return {}

    def name(self, sample: int) -> str:
        return self.source.name(int(self.keys[sample]))

    def hashes(self, samples: np.ndarray) -> np.ndarray:
        return self.source.scans(self.keys[samples])["hash"].copy()

    def deep_keys(self) -> np.ndarray:
        return self.keys[self.source.scans(self.keys)["is_deep"]]

    def fingerprint_v1(self) -> str:
        return self.source.fingerprint_v1(self.keys)

    def measure(self, samples: np.ndarray) -> np.ndarray:
        new = samples[self._sizes[samples, 0] == 0].tolist()
        if new:
            self.source.prepare(self.keys)
            bad = []
            for sample, result in zip(new, map_on_cores(self._inspect, new, "reading"), strict=True):
                if isinstance(result, BadImage):
                    bad.append(result)
                    continue
                self._sizes[sample], pixels = result
                if pixels:
                    self._kept[sample] = pixels
            refuse(bad)
        return self._sizes[samples]

    def _inspect(self, sample: int) -> tuple[tuple[int, int], bytes | None] | BadImage:
        # The header would give the size, but only decoding finds a cut file.
        image = self.source.load(int(self.keys[sample]))
        if isinstance(image, BadImage):
            return image
        fits = 3 * image.height * image.width <= KEPT_BYTES // len(self)
        return (image.height, image.width), image.tobytes() if fits else None

    def read(self, samples: np.ndarray, offsets: np.ndarray, pixels: np.ndarray) -> None:
        destination = pixels.data
        for sample, offset in zip(samples.tolist(), offsets.tolist(), strict=True):
            decoded = self._kept.get(sample) or self._decode_again(sample)
            destination[offset : offset + len(decoded)] = decoded

    def _decode_again(self, sample: int) -> bytes:
        key = int(self.keys[sample])
        image = self.source.load(key)
        if isinstance(image, BadImage) or [image.height, image.width] != self._sizes[sample].tolist():
            cause = image.reason if isinstance(image, BadImage) else "it has another size now"
            raise UserError(f"{self.source.name(key)} changed during the run ({cause}). Restore it and run again.")
        return image.tobytes()
