"""From files to batches on the device: `open_dataset` lists the samples, and `hold` decodes those of a task."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .conversion import convert
    from .dataset import Dataset, Split
    from .holding import Images, hold
    from .opening import open_dataset
    from .shards.layout import Encoding

__all__ = ["Dataset", "Encoding", "Images", "Split", "convert", "hold", "open_dataset"]

_MODULES = {
    "Dataset": "dataset",
    "Encoding": "shards.layout",
    "Images": "holding",
    "Split": "dataset",
    "convert": "conversion",
    "hold": "holding",
    "open_dataset": "opening",
}


def __getattr__(name: str) -> Any:
    # Lazy, so that reading `protocols` does not load torch.
    if name in _MODULES:
        return getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
