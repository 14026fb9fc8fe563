"""Decoded images of any sizes, held in one tensor."""

from typing import NamedTuple

from torch import Tensor


class Pool(NamedTuple):
    """Image `i` is `pixels[offsets[i]:]`, read as `sizes[i]` = (height, width) by 3 RGB bytes."""

    pixels: Tensor  # uint8, flat
    offsets: Tensor  # int64, (images,)
    sizes: Tensor  # int32, (images, 2)
