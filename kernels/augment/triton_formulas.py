"""`formulas.py`, compiled by Triton: the same code objects, looking their names up in this module."""

from types import FunctionType
from typing import Any

import triton
import triton.language as tl

from . import columns, formulas  # noqa: F401  (the formulas look `columns` up here)

Row = Flag = RGB = tl.tensor


@triton.jit
def f32(value: tl.tensor) -> tl.tensor:
    return value


@triton.jit
def floor(value: tl.tensor) -> tl.tensor:
    return tl.floor(value)


@triton.jit
def exp(value: tl.tensor) -> tl.tensor:
    return tl.exp(value)


@triton.jit
def sin(value: tl.tensor) -> tl.tensor:
    return tl.sin(value)


@triton.jit
def cos(value: tl.tensor) -> tl.tensor:
    return tl.cos(value)


@triton.jit
def minimum(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.minimum(first, second)


@triton.jit
def maximum(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.maximum(first, second)


@triton.jit
def where(condition: tl.tensor, if_true: tl.tensor, if_false: tl.tensor) -> tl.tensor:
    return tl.where(condition, if_true, if_false)


@triton.jit
def read(parameters: tl.tensor, column: tl.tensor) -> tl.tensor:
    return tl.load(parameters + column)


def _port(formula: Any) -> Any:
    return triton.jit(FunctionType(formula.py_func.__code__, globals()))


filter_reach = _port(formulas.filter_reach)
footprint = _port(formulas.footprint)
filter_weight = _port(formulas.filter_weight)
clamp = _port(formulas.clamp)
luma = _port(formulas.luma)
blend = _port(formulas.blend)
turn_hue = _port(formulas.turn_hue)
primary_share = _port(formulas.primary_share)
level = _port(formulas.level)
retone = _port(formulas.retone)
stretched = _port(formulas.stretched)
equalised = _port(formulas.equalised)
sharpened = _port(formulas.sharpened)
warp_source = _port(formulas.warp_source)
is_cut_out = _port(formulas.is_cut_out)
gaussian = _port(formulas.gaussian)
reflect = _port(formulas.reflect)
finish = _port(formulas.finish)
