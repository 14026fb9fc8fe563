"""A method's Python attributes as bytes, with its modules and tensors referred to by name."""

import io
import pickle
import sys
from collections.abc import Callable, Mapping
from functools import reduce
from types import FunctionType, GeneratorType
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn

PROTOCOL = 5
PLAIN = type(None), bool, int, float, str, bytes, tuple, list, dict, set, frozenset


class Packed(NamedTuple):
    content: bytes
    tensors: list[Tensor]  # those that are neither parameters nor buffers


class Packer(pickle.Pickler):
    def __init__(
        self,
        names: Mapping[int, str],
        own_module: str,
        device: torch.device,
        on_constant: Callable[[Any], str] | None = None,
    ):
        """`names` is keyed by `id`. `on_constant` names what cannot be pickled, if a new method has it too."""
        self.file = io.BytesIO()
        super().__init__(self.file, PROTOCOL)
        self.names, self.own_module, self.device, self.on_constant = names, own_module, device, on_constant
        self.tensors: dict[int, Tensor] = {}
        self.references: dict[int, tuple[Any, tuple]] = {}  # holds each value, so that its id is not reused

    def pack(self, value: Any) -> Packed:
        self.dump(value)
        return Packed(self.file.getvalue(), [*self.tensors.values()])

    def persistent_id(self, value: Any) -> tuple | None:
        if type(value) in PLAIN:
            return None
        if id(value) not in self.references and (reference := self.reference_to(value)):
            self.references[id(value)] = value, (len(self.references), *reference)
        return self.references[id(value)][1] if id(value) in self.references else None

    def reference_to(self, value: Any) -> tuple | None:
        if id(value) in self.names:
            return "named", self.names[id(value)]
        if isinstance(value, Tensor):
            if value.grad_fn is not None:
                raise TypeError("it holds a tensor that is still part of an autograd graph, and needs `.detach()`")
            self.tensors[id(value)] = value
            return "tensor", len(self.tensors) - 1, value.device == self.device, value.requires_grad
        if type(value) is np.ndarray and value.dtype.kind in "biufU":
            return "array", value.dtype.str, value.shape, value.tobytes()
        if isinstance(value, nn.Module) and value.state_dict():
            raise TypeError("it holds a module that is not registered, and needs an nn.ModuleList or nn.ModuleDict")
        if self.on_constant and is_constant(value):
            return "named", self.on_constant(value)
        # The module of a user's file is named by its path, which may change.
        if isinstance(value, type | FunctionType) and value.__module__ == self.own_module and is_importable(value):
            return "own", value.__qualname__
        return None


def is_constant(value: Any) -> bool:
    """Recipes, local functions, open files and their like."""
    if isinstance(value, type | FunctionType):
        return not is_importable(value)
    if isinstance(value, GeneratorType):  # whose position is state
        return False
    try:
        value.__reduce_ex__(PROTOCOL)
    except Exception:
        return True
    return isinstance(value, BaseModel | nn.Module)


def is_importable(value: type | FunctionType) -> bool:
    return member(value.__module__, value.__qualname__) is value


def member(module: str, qualified_name: str) -> Any:
    return reduce(lambda owner, name: getattr(owner, name, None), qualified_name.split("."), sys.modules.get(module))


class Unpacker(pickle.Unpickler):
    def __init__(self, packed: Packed, named: Mapping[str, Any], own_module: str | None, device: torch.device):
        """`own_module` is None where the recipe names no code of the user's. Loading then imports and calls nothing."""
        super().__init__(io.BytesIO(packed.content))
        self.tensors, self.named, self.own_module, self.device = packed.tensors, named, own_module, device
        self.loaded: dict[int, Any] = {}

    def find_class(self, module: str, name: str) -> Any:
        if self.own_module is None:
            raise pickle.UnpicklingError(f"Onward's own methods keep no {module}.{name}")
        return super().find_class(module, name)

    def persistent_load(self, reference: tuple) -> Any:
        if reference[0] not in self.loaded:
            self.loaded[reference[0]] = self.referred_to(*reference[1:])
        return self.loaded[reference[0]]

    def referred_to(self, *reference: Any) -> Any:
        match reference:
            case "named", name:
                return self.named[name]
            case "tensor", index, with_method, requires_grad:
                return (
                    self.tensors[index]
                    .to(self.device if with_method else "cpu", copy=True)
                    .requires_grad_(requires_grad)
                )
            case "array", dtype, shape, content:
                return np.frombuffer(content, dtype).reshape(shape).copy()
            case "own", qualified_name if self.own_module:
                return member(self.own_module, qualified_name)
        raise pickle.UnpicklingError(f"unknown reference {reference[0]}")
