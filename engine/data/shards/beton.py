"""All that touches FFCV. Import it only when shards are read or written: FFCV is optional, and slow to load.

FFCV lays out the files, parses them and decodes the images, but Onward runs the workers. FFCV's own hang for ever when
one of them raises, leak threads when an epoch is abandoned, and cannot follow a given order.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO, ClassVar

import numba
import numpy as np
import torch

from ...errors import UserError


@contextmanager
def keeping_thread_counts() -> Iterator[None]:
    """FFCV sets torch's and numba's thread counts for the whole process: to 1 on import, and again in each loader."""
    torch_threads, numba_threads = torch.get_num_threads(), numba.get_num_threads()
    try:
        yield
    finally:
        numba.set_num_threads(numba_threads)
        torch.set_num_threads(torch_threads)


try:
    with keeping_thread_counts():
        from ffcv import DatasetWriter, Loader
        from ffcv.fields import IntField, RGBImageField
        from ffcv.fields.rgb_image import IMAGE_MODES
        from ffcv.libffcv import imdecode, memcpy
        from ffcv.memory_allocator import MemoryAllocator
        from ffcv.pipeline import Compiler, PipelineSpec
        from ffcv.pipeline.operation import Operation
        from ffcv.reader import Reader
        from ffcv.writer import MIN_PAGE_SIZE
except (ImportError, OSError) as error:
    raise UserError(
        f"Shards need FFCV, which cannot be loaded ({error}). In Onward's folder, run:\n"
        "  sudo apt-get install --no-install-recommends g++ pkg-config libopencv-dev libturbojpeg0-dev\n"
        "  pip install '.[ffcv]'\n"
        "An unconverted data set trains without it."
    ) from None

JPEG, RAW = IMAGE_MODES["jpg"], IMAGE_MODES["raw"]


class Writer:
    """Appends encoded images to a file with FFCV's stock `image` and `label` fields."""

    def __init__(self, file: BinaryIO, capacity: int, largest_bytes: int) -> None:
        page_size = max(MIN_PAGE_SIZE, 1 << largest_bytes.bit_length())  # an image cannot span two pages
        self.writer = DatasetWriter(file.name, {"image": RGBImageField(), "label": IntField()}, page_size)
        self.writer.num_samples = capacity
        self.writer.prepare()
        # With one writing process the table need not be in shared memory, which is scarce in containers.
        self.writer.metadata_sm.close()
        self.writer.metadata_sm.unlink()
        self.table = np.zeros(capacity, self.writer.metadata_type)
        self.allocator = MemoryAllocator(file.name, self.writer.data_region_start, page_size)
        self.allocator.fp = file  # FFCV's own is unbuffered, and takes a short write to a full disk for success
        self.count = 0

    def add(self, encoded: bytes, jpeg: bool, height: int, width: int, label: int) -> int:
        """Returns the image's offset in the file."""
        self.allocator.set_current_sample(self.count)
        offset, storage = self.allocator.malloc(len(encoded))
        storage.data[:] = encoded
        self.table[self.count] = (JPEG if jpeg else RAW, width, height, offset), label
        self.count += 1
        return offset

    def finish(self) -> None:
        self.allocator.flush_page()
        self.allocator.fp.flush()
        self.writer.header["num_samples"] = self.count
        self.writer.metadata_sm = SimpleNamespace(buf=self.table.tobytes())
        self.writer.finalize([self.allocator.allocations])  # as one item, or FFCV makes an array of each


def read_tables(path: Path) -> dict[str, np.ndarray]:
    """What FFCV finds in a file's own tables, under the names of the index's columns."""
    reader = Reader(str(path))
    images, spans = reader.metadata["f0"], reader.alloc_table
    consistent = np.array_equal(spans["ptr"], images["data_ptr"]) and np.isin(images["mode"], (JPEG, RAW)).all()
    if reader.field_names != ["image", "label"] or not consistent:
        raise ValueError("its tables contradict each other")
    return {
        "label": reader.metadata["f1"],
        "height": images["height"],
        "width": images["width"],
        "jpeg": images["mode"] == JPEG,
        "offset": images["data_ptr"],
        "bytes": spans["size"],
    }


class DecodeWhole(Operation):
    """Whole images of any sizes, packed at given offsets. FFCV's decoders crop, or need all images to be one size."""

    def declare_state_and_memory(self, previous_state: Any) -> tuple[Any, None]:
        return previous_state, None  # the caller brings the memory

    def generate_code(self) -> Callable[..., int]:
        read, decode_jpeg, copy = self.memory_read, Compiler.compile(imdecode), Compiler.compile(memcpy)

        def decode(positions: np.ndarray, destination: Any, table: np.ndarray, storage: Any) -> int:
            """Returns the position of an image that fails, or -1."""
            pixels, offsets = destination
            for row in range(len(positions)):
                image = table[positions[row]]
                stored, decoded = read(image["data_ptr"], storage), pixels[offsets[row] :]
                height, width = image["height"], image["width"]
                if image["mode"] == RAW:
                    copy(stored, decoded)
                elif decode_jpeg(stored, decoded, height, width, height, width, 0, 0, 1, 1, False, False) != 0:
                    return positions[row]
            return -1

        return decode


class Decoder:
    """The compiled pipeline of an FFCV loader. It releases the GIL, and any number of threads may call it."""

    # The compiled stage takes the file as an argument, so the first loader's serves all, and is compiled once.
    stage: ClassVar[Any] = None

    def __init__(self, path: Path) -> None:
        pipelines = {"image": PipelineSpec("image", decoder=DecodeWhole()), "label": None}
        with keeping_thread_counts():
            loader = Loader(str(path), batch_size=1, num_workers=1, os_cache=True, seed=0, pipelines=pipelines)
        if Decoder.stage is None:
            stages, _outputs = loader.code
            Decoder.stage, _results = stages[0]
        self.table = loader.reader.metadata
        with loader.memory_manager.schedule_epoch([]) as memory:
            self.storage = memory.state
        self.file_bytes: memoryview = self.storage[0].data

    def __call__(self, positions: np.ndarray, offsets: np.ndarray, pixels: np.ndarray) -> int:
        return Decoder.stage(positions, self.table, self.storage, (pixels, offsets), None)[0]
