"""Fused augmentation: `draw` decides what each view looks like, and `render` builds the views from a `Pool`."""

from .batch import render
from .mixing import mixed_labels
from .pool import Pool
from .sampler import draw
from .view import View

__all__ = ["Pool", "View", "draw", "mixed_labels", "render"]
