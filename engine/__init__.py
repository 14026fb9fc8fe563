"""Onward: a fast training engine for continual learning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .storage.models import load
    from .workflows.train import train

__all__ = ["load", "train"]

HOMES = {"load": ".storage.models", "train": ".workflows.train"}


def __getattr__(name: str) -> Any:
    # Lazy, so that `onward.kernels` and `onward --help` load nothing of the engine.
    if name in HOMES:
        return getattr(import_module(HOMES[name], __name__), name)
    raise AttributeError(f"module 'onward' has no attribute {name!r}")
