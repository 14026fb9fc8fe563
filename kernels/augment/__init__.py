"""Fused augmentation: `draw` decides what each view looks like, and `render` builds the views from a `Pool`."""

from .batch import render
from .pool import Pool
from .sampler import draw
from .view import View

__all__ = ["Pool", "View", "draw", "render"]
