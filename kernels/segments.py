"""The passes that a normalisation layer makes over its maps: their moments, and then one multiply-add.

Whatever is constant along a segment (statistics, scale, shift, a gate) folds into that multiply-add, so each direction
needs one reduction. On a GPU that is a kernel. The pointwise work is plain PyTorch, which `torch.compile` fuses with
the additions, ReLUs and pooling around it.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .operators import backend, ceil_div, define, next_power_of_2, working_dtype

TILE_ELEMENTS, TILE_CHANNELS = 2048, 64
PROGRAMS = 1056  # eight for each of an H100's multiprocessors


class Segments:
    """Maps of the shape (rows, channels, ...), cut into `count` equal runs of rows."""

    def __init__(self, maps: Tensor, count: int) -> None:
        channels_last = maps.movedim(1, -1)
        self.shape = channels_last.shape
        stored = channels_last.reshape(count, -1, maps.shape[1]).contiguous()
        # Gradients flow to the wide copy, where the moments' small share is not rounded away. Nothing reads it.
        self.stored, self.wide = stored.detach(), stored.to(working_dtype(maps))

    def moments(self) -> tuple[Tensor, Tensor]:
        """The mean and the mean square of each segment and channel."""
        total, squares = _Sums.apply(self.wide, self.stored)
        return total / self.stored.shape[1], squares / self.stored.shape[1]

    def affine(self, scale: Tensor, shift: Tensor, relu: bool = False) -> Tensor:
        """The maps times `scale` plus `shift`, both of the shape (segments, channels)."""
        return _Affine.apply(self.wide, self.stored, scale, shift, relu).reshape(self.shape).movedim(-1, 1)


def multiply_add(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return x * scale[:, None] + shift[:, None]


def relu_gradient(upstream: Tensor, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    # Not spelt as `multiply_add`, or the compiler would share that with the forward pass and store the mask.
    return torch.where(scale[:, None] * x + shift[:, None] > 0, upstream, 0)


class _Sums(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, wide: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x)
        return _sums(x, None, None, None)

    @staticmethod
    def backward(ctx: Any, of_total: Tensor, of_squares: Tensor) -> tuple[Tensor, None]:
        return multiply_add(ctx.saved_tensors[0], 2 * of_squares, of_total), None


class _Affine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, wide: Tensor, x: Tensor, scale: Tensor, shift: Tensor, relu: bool) -> Tensor:
        ctx.save_for_backward(x, scale, shift)
        ctx.relu = relu
        y = multiply_add(x, scale, shift)
        return (y.relu() if relu else y).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, Tensor, Tensor, None]:
        x, scale, shift = ctx.saved_tensors
        upstream = upstream.contiguous()
        if ctx.relu:  # its mask is worked out again from `x`, which is read anyway
            of_shift, of_scale = _sums(x, upstream, scale.contiguous(), shift.contiguous())
            upstream = relu_gradient(upstream, x, scale, shift)
        else:
            of_shift, of_scale = _sums(x, upstream, None, None)
        return upstream * scale[:, None], None, of_scale, of_shift, None


class Parts(NamedTuple):
    """How a segment is cut so that its sums fill a GPU."""

    tile_length: int
    tile_channels: int
    length: int
    number: int


def parts_of(segments: int, length: int, channels: int) -> Parts:
    tile_channels = min(next_power_of_2(channels), TILE_CHANNELS)
    tile_length = min(next_power_of_2(length), TILE_ELEMENTS // tile_channels)
    tiles, wanted = ceil_div(length, tile_length), max(1, PROGRAMS // (segments * ceil_div(channels, tile_channels)))
    part = tile_length * min(max(4, ceil_div(tiles, wanted)), tiles)
    return Parts(tile_length, tile_channels, part, ceil_div(length, part))


def _sums(x: Tensor, weights: Tensor | None, scale: Tensor | None, shift: Tensor | None) -> tuple[Tensor, Tensor]:
    """Along each segment, the sums of w and of w x. Without `weights` w is x; with a `scale`, a ReLU masks w."""
    totals, products = _part_sums(x, weights, scale, shift).sum(2)
    return totals, products


def _launch(x: Tensor, weights: Tensor | None, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    if x.is_cuda:
        return backend("segments", x).part_sums(x, weights, scale, shift)
    sums = _empty(x).zero_()
    x = x.to(sums.dtype)
    w = x if weights is None else weights.to(x.dtype)
    if scale is not None and shift is not None:
        w = relu_gradient(w, x, scale, shift)
    sums[0, :, 0], sums[1, :, 0] = w.sum(1), (w * x).sum(1)
    return sums


def _empty(x: Tensor, *_: Tensor | None) -> Tensor:
    return x.new_empty(2, x.shape[0], parts_of(*x.shape).number, x.shape[2], dtype=working_dtype(x))


_part_sums = define("segment_part_sums", _launch, _empty)
