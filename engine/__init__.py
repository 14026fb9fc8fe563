"""Onward: a fast training engine for continual learning."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .workflows.train import train

__all__ = ["train"]


def __getattr__(name: str) -> Any:
    # Lazy, so that `onward.kernels` and `onward --help` load nothing of the engine.
    if name == "train":
        from .workflows.train import train

        return train
    raise AttributeError(f"module 'onward' has no attribute {name!r}")
