"""Open a shard folder. No byte reaches the decoder before it has been checked against the index."""

import zlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import UserError
from ..dataset import Listing, StoredSplit, content_hash, digest
from ..parallel import cores, map_on_cores, threads
from ..splits import splits_in_paths
from .layout import BETONS, damaged, read_index, read_manifest

if TYPE_CHECKING:
    from .beton import Decoder


def list_shards(folder: Path) -> Listing["ShardSplit"]:
    manifest = read_manifest(folder)
    index = read_index(folder, manifest)
    if "xxh3" not in index.column_names and manifest["source"]["test_split"]["made"]:
        refuse_mixed_splits(folder, index)
    splits = []
    for split, name in BETONS.items():
        shard = Shard(
            folder.absolute() / name, index.filter((pc.field("split") == split) & pc.field("skipped").is_null())
        )
        splits.append(ShardSplit(np.arange(len(shard.index)), shard.column("label"), shard))
    source = {key: value for key, value in manifest["source"].items() if key not in ("stamp", "test_split")}
    provenance = {
        "root": str(folder),
        "kind": "shards",
        "format_version": manifest["format_version"],
        "encoding": manifest["encoding"],
        "test_split": manifest["source"]["test_split"],
        "skipped": manifest["skipped"],
        "source": source,
        **{key: source[key] for key in ("bit_depth",) if key in source},
    }
    return Listing(manifest["class_names"], splits[0], splits[1], provenance)


def refuse_mixed_splits(folder: Path, index: pa.Table) -> None:
    """Release 0.1 overlooked some marks in paths, and made a split of training and test images alike."""
    names = index["name"].to_pylist()
    if splits := splits_in_paths(names, index["label"].to_pylist()):
        marked = next(name for name, split in zip(names, splits, strict=True) if split != "train")
        raise UserError(
            f"The shards in {folder} ignore the split that their images' paths give, as in {marked}, so test images "
            "would be trained on. Convert the images again with `onward convert --overwrite`."
        )


class Shard:
    """One `.beton` file and its rows of the index."""

    def __init__(self, path: Path, index: pa.Table) -> None:
        self.path, self.index = path, index
        self.sizes = np.stack([self.column("height"), self.column("width")], axis=1)
        self.checked = np.zeros(len(index), bool)
        self.check_tables()
        self._is_hashed = np.full(len(index), "xxh3" in index.column_names)
        self._hashes = self.column("xxh3") if "xxh3" in index.column_names else np.zeros(len(index), np.uint64)

    def hashes(self, positions: np.ndarray) -> np.ndarray:
        """The index of release 0.1 lacks them, so there they are computed when first needed."""
        if len(new := np.unique(positions[~self._is_hashed[positions]])):
            contents = np.memmap(self.path, mode="r").data
            starts, ends = self.column("offset"), self.column("offset") + self.column("bytes")
            found = map_on_cores(lambda row: content_hash(contents[starts[row] : ends[row]]), new.tolist(), "hashing")
            self._hashes[new], self._is_hashed[new] = np.fromiter(found, np.uint64), True
        return self._hashes[positions]

    def column(self, name: str) -> np.ndarray:
        return self.index[name].to_numpy()

    def check_tables(self) -> None:
        """FFCV trusts these numbers, and would read or write out of bounds for a wrong one."""
        from .beton import read_tables

        try:
            tables = read_tables(self.path)
        except Exception as error:  # whatever NumPy makes of a wrong count or offset
            raise damaged(self.path, f"FFCV cannot read it ({error})") from None
        if not all(np.array_equal(values, self.column(name)) for name, values in tables.items()):
            raise damaged(self.path, "its tables do not match the index")

    @cached_property
    def decoder(self) -> "Decoder":
        from .beton import Decoder

        decoder = Decoder(self.path)
        self.check_tables()  # the folder may have been replaced since it was opened
        return decoder

    def check_images(self, positions: np.ndarray) -> None:
        """FFCV ignores JPEG errors, and raw pixels have none to show."""
        new = positions[~self.checked[positions]]
        if not len(new):
            return
        contents = self.decoder.file_bytes
        offsets, lengths, checksums = (self.column(name) for name in ("offset", "bytes", "crc32"))

        def failures(part: np.ndarray) -> np.ndarray:
            spans = zip(offsets[part].tolist(), lengths[part].tolist(), strict=True)
            found = [zlib.crc32(contents[offset : offset + length]) for offset, length in spans]
            return part[checksums[part] != found]

        bad = np.concatenate(list(threads().map(failures, np.array_split(np.sort(new), cores()))))
        if len(bad):
            raise damaged(self.path, f"{len(bad)} images fail their checksum", self.index["name"].take(bad).to_pylist())
        self.checked[new] = True


@dataclass(eq=False)
class ShardSplit(StoredSplit):
    shard: Shard

    def name(self, sample: int) -> str:
        return self.shard.index["name"][int(self.keys[sample])].as_py()

    def hashes(self, samples: np.ndarray) -> np.ndarray:
        return self.shard.hashes(self.keys[samples])

    def fingerprint_v1(self) -> str:
        return digest(self.shard.column("crc32")[self.keys], self.shard.sizes[self.keys])

    def measure(self, samples: np.ndarray) -> np.ndarray:
        self.shard.check_images(self.keys[samples])
        return self.shard.sizes[self.keys[samples]]

    def read(self, samples: np.ndarray, offsets: np.ndarray, pixels: np.ndarray) -> None:
        failed = self.shard.decoder(self.keys[samples], np.ascontiguousarray(offsets), pixels)
        if failed >= 0:
            raise damaged(self.shard.path, f"{self.shard.index['name'][failed]} cannot be decoded")
