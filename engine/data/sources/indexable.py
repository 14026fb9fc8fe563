"""Any map-style data set: `len(data)`, and `data[i]` as an (image, label) pair or a mapping with those keys."""

import io
import operator
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from PIL import Image

from ...errors import UserError
from ..dataset import Listing, digest
from ..decoding import BadImage, Scan, Source, SourceSplit, scan_array, scan_file
from ..parallel import map_on_cores
from ..pixels import is_deep
from ..text import bullets, tidy
from .files import scan_path


class Indexable(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


def list_indexable(train: Indexable, test: Indexable | None, class_names: Sequence[str] | None) -> Listing[SourceSplit]:
    sources = [Items(name, data) for name, data in (("train", train), ("test", test)) if data is not None]
    values = [source.labels() for source in sources]
    found = {value for column in values for value in column}
    if len({type(value) for value in found}) > 1:
        raise UserError("Some labels are numbers and some are names. Use one kind.")
    if class_names is None:
        label_of = {value: label for label, value in enumerate(sorted(found))}
        names = [str(value) for value in label_of]
    else:
        names = [tidy(name) for name in class_names]
        if len(set(names)) < len(names):
            raise UserError("`class_names` holds a name twice. Give each class its own.")
        label_of = {value: label for label, name in enumerate(names) for value in (label, name)}
        if unknown := found - label_of.keys():
            raise UserError(f"These labels are not among the {len(names)} `class_names`:{bullets(sorted(unknown))}")
    splits = [
        SourceSplit(np.arange(len(column)), np.array([label_of[value] for value in column], np.int64), source)
        for source, column in zip(sources, values, strict=True)
    ]
    provenance = {"root": type(train).__name__, "kind": "python", "test_split": {"made": False, "name": "test"}}
    return Listing(names, splits[0], splits[1] if test is not None else None, provenance)


class Items(Source):
    def __init__(self, split: str, data: Indexable) -> None:
        super().__init__(len(data))
        self.split, self.data = split, data

    def name(self, key: int) -> str:
        return f"{self.split}[{key}]"

    def _item(self, key: int) -> tuple[Any, Any]:
        item = self.data[key]
        return (item["image"], item["label"]) if isinstance(item, Mapping) else (item[0], item[1])

    def labels(self) -> list[int | str]:
        """Read from the items themselves: a `targets` attribute may not know of a subset or a transform."""
        results = list(map_on_cores(self._inspect, range(len(self.data)), f"{self.split} labels"))
        if bad := [result for result in results if isinstance(result, BadImage)]:
            raise UserError(
                f"{len(bad)} items gave no image and label (a whole number or a name). To have bad images skipped, "
                f"return their paths or bytes and let Onward open them:{bullets(bad)}"
            )
        found = [result for result in results if not isinstance(result, BadImage)]
        self._scans[:] = [scan for _, scan in found]  # while each item is at hand
        return [label for label, _ in found]

    def scan(self, keys: list[int]) -> Iterable[Scan]:
        return (scan_item(self._item(key)[0]) for key in keys)

    def _inspect(self, key: int) -> tuple[int | str, Scan] | BadImage:
        try:
            image, label = self._item(key)
            if getattr(label, "shape", None) == (1,):  # as MedMNIST has them
                label = label[0]
            return tidy(label) if isinstance(label, str) else operator.index(label), scan_item(image)
        except Exception as error:  # the user's own code
            return BadImage(self.name(key), repr(error))

    def open(self, key: int) -> Image.Image:
        image = self._item(key)[0]
        if isinstance(image, Image.Image):
            return image.copy()  # it is turned upright in place
        if isinstance(image, str | Path | bytes):
            return Image.open(io.BytesIO(image) if isinstance(image, bytes) else image)
        if isinstance(image, torch.Tensor) and image.ndim == 3 and image.shape[0] <= 4:
            image = image.permute(1, 2, 0)
        array = np.asarray(image)
        if array.dtype != np.uint8:
            raise ValueError(f"its pixels are {array.dtype}, not uint8; remove ToTensor and other transforms")
        return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)

    def fingerprint_v1(self, keys: np.ndarray) -> str:
        images = map(self.load, keys[:: max(1, len(keys) // 16)].tolist())
        return digest(keys, *(None if isinstance(image, BadImage) else image.tobytes() for image in images))


def scan_item(image: Any) -> Scan:
    if isinstance(image, str | Path):
        return scan_path(image)
    if isinstance(image, bytes):
        return scan_file(image)
    if not isinstance(image, Image.Image):
        return scan_array(np.asarray(image))._replace(is_deep=False)
    try:
        image = image.copy()
    except OSError:  # a cut file, which decoding reports
        return scan_file(b"")
    return scan_array(np.asarray(image.convert("RGBA") if image.mode == "P" else image))._replace(
        is_deep=is_deep(image)
    )
