"""Images of any format to upright RGB bytes, through Pillow."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ..errors import UserError
from .dataset import Split
from .parallel import map_on_cores
from .text import bullets

MAX_PIXELS = 80_000_000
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


class Source(ABC):
    """Unconverted images, each known by an integer key."""

    @abstractmethod
    def name(self, key: int) -> str:
        """How messages and the shard index refer to an image."""

    @abstractmethod
    def open(self, key: int) -> Image.Image: ...

    @abstractmethod
    def fingerprint(self, keys: np.ndarray) -> str: ...

    def stamp(self, keys: np.ndarray) -> str | None:
        """Changes whenever the images may have changed. None if only reading them can tell."""
        return None

    def prepare(self, keys: np.ndarray, scratch: Path | None = None) -> None:  # noqa: B027
        """Get ready to open these images in any order, from any thread or forked process."""

    def load(self, key: int) -> Image.Image | BadImage:
        try:
            return to_rgb(self.open(key))
        except MemoryError:
            raise
        except UnidentifiedImageError:
            return BadImage(self.name(key), "not an image in a format that Pillow reads")
        except Image.DecompressionBombError:
            return BadImage(self.name(key), f"more than the limit of {MAX_PIXELS:,} pixels")
        except Exception as error:  # Pillow's decoders raise many kinds on damaged files
            return BadImage(self.name(key), str(error) or type(error).__name__)


def to_rgb(image: Image.Image) -> Image.Image:
    """The picture as a viewer shows it: upright, 8 bits a channel, and on white where it is transparent."""
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I") or image.mode == "F":
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() > 0xFFFF:
            raise ValueError("floating-point or 32-bit pixels have no standard range; save it with 8 or 16 bits")
        # `convert` would clip 16-bit values at 255 and turn the picture white.
        image = Image.fromarray((values >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


@dataclass(eq=False)
class SourceSplit(Split):
    """A split that is read where it lies, without converting."""

    source: Source

    @cached_property
    def _sizes(self) -> np.ndarray:
        return np.zeros((len(self), 2), np.int32)  # zero until measured

    @cached_property
    def _kept(self) -> dict[int, bytes]:
        return {}

    def fingerprint(self) -> str:
        return self.source.fingerprint(self.keys)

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
