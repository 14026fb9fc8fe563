"""One scale for all 16-bit images of a data set. Cameras and scanners often fill only 10 to 14 of the bits."""

from dataclasses import replace

import numpy as np

from ..errors import UserError
from .dataset import Dataset
from .decoding import SourceSplit
from .parallel import map_on_cores
from .pixels import FULL_DEPTH

# An image that is this many bits short of the scale keeps at most 16 gray levels.
DARK_BITS = 4


def scaled(dataset: Dataset[SourceSplit], bit_depth: int | None) -> Dataset[SourceSplit]:
    """The data set with its scale set and recorded, if it has any 16-bit image."""
    deep = [(split, keys) for split in dataset.splits.values() if len(keys := split.deep_keys())]
    if not deep:
        return dataset
    bit_depth = bit_depth or needed_bits(*deep[0])
    for split in dataset.splits.values():
        split.source.bit_depth = bit_depth
    dataset = replace(dataset, provenance={**dataset.provenance, "bit_depth": bit_depth})
    return dataset if bit_depth == FULL_DEPTH else dataset.marked(bit_depth)


def needed_bits(split: SourceSplit, keys: np.ndarray) -> int:
    split.source.prepare(keys)
    peaks = np.array(list(map_on_cores(split.source.largest_value, keys.tolist(), "16-bit images")))
    if not peaks.any():
        return FULL_DEPTH
    most, usual = (max(8, int(peak).bit_length()) for peak in (peaks.max(), np.median(peaks[peaks > 0])))
    if most - usual >= DARK_BITS:
        raise UserError(
            f"Most 16-bit images use {usual} bits, and would turn black on the scale of "
            f"{split.source.name(int(keys[peaks.argmax()]))}, which uses {most}. Set `data.bit_depth` or "
            f"`--bit-depth` to {usual}, which turns larger values white, or to {most}."
        )
    return most
