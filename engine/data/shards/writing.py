"""Write a data set as a shard folder. All cores encode, and one process writes, so the bytes are reproducible."""

import io
import logging
import zlib
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from ..classes import require_every_class
from ..dataset import Dataset, content_hash
from ..decoding import BadImage, SourceSplit, refuse
from ..parallel import map_on_cores
from ..text import tidy
from .beton import Writer
from .layout import BETONS, INDEX, INDEX_SCHEMA, Encoding, write_manifest

logger = logging.getLogger("onward")

INDEX_GROUP_ROWS = 16384


class Encoded(NamedTuple):
    contents: bytes
    jpeg: bool
    height: int
    width: int


def encode(image: Image.Image, encoding: Encoding) -> Encoded:
    if (scale := encoding.max_side / max(image.size)) < 1:
        size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
        image = image.resize(size, Image.Resampling.BICUBIC, reducing_gap=3)
    pixels = image.width * image.height
    if pixels > encoding.lossless_side**2:
        file = io.BytesIO()
        image.save(file, "JPEG", quality=encoding.jpeg_quality, subsampling="4:2:0", comment=b"", xmp=b"")
        if file.tell() < 3 * pixels:
            return Encoded(file.getvalue(), True, image.height, image.width)
    return Encoded(image.tobytes(), False, image.height, image.width)


def write_shards(folder: Path, dataset: Dataset[SourceSplit], encoding: Encoding, skip_bad: bool) -> None:
    # Arrow cannot open a path that is not UTF-8.
    with (folder / INDEX).open("wb") as file, pq.ParquetWriter(file, INDEX_SCHEMA, compression="zstd") as index:
        bad = {name: write_split(folder, name, split, index, encoding) for name, split in dataset.splits.items()}
    skipped = [image for images in bad.values() for image in images.values()]
    if not skip_bad:
        refuse(skipped)
    train_labels, test_labels = (np.delete(split.labels, list(bad[name])) for name, split in dataset.splits.items())
    require_every_class(dataset.class_names, train_labels, test_labels)
    source = {key: value for key, value in dataset.provenance.items() if key != "encoding"}
    source["root"] = tidy(source["root"])
    contents = {"class_names": dataset.class_names, "encoding": asdict(encoding), "source": source}
    write_manifest(folder, {**contents, "skipped": len(skipped)})


def write_split(
    folder: Path, name: str, split: SourceSplit, index: pq.ParquetWriter, encoding: Encoding
) -> dict[int, BadImage]:
    """Returns the samples that were left out."""

    def load_and_encode(sample: int) -> Encoded | BadImage:
        image = split.source.load(int(split.keys[sample]))
        return image if isinstance(image, BadImage) else encode(image, encoding)

    split.source.prepare(split.keys, folder)
    bad: dict[int, BadImage] = {}
    rows = []
    with (folder / BETONS[name]).open("wb") as file:
        writer = Writer(file, capacity=len(split), largest_bytes=3 * encoding.max_side**2)
        for sample, image in enumerate(map_on_cores(load_and_encode, range(len(split)), name, delay=0)):
            label = int(split.labels[sample])
            row: dict[str, Any] = {"split": name, "name": split.name(sample), "label": label}
            if isinstance(image, BadImage):
                if not bad:  # said at once, because the full list may be an hour away
                    logger.warning(f"Cannot read {image}")
                bad[sample] = image
                row["skipped"] = tidy(image.reason)
            else:
                row |= {"height": image.height, "width": image.width, "jpeg": image.jpeg, "bytes": len(image.contents)}
                row |= {"offset": writer.add(*image, label), "crc32": zlib.crc32(image.contents)}
                row["xxh3"] = content_hash(image.contents)
            rows.append(row)
            if len(rows) == INDEX_GROUP_ROWS or sample == len(split) - 1:
                index.write_table(pa.Table.from_pylist(rows, INDEX_SCHEMA))
                rows.clear()
        writer.finish()
    return bad
