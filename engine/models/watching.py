"""What code does with tensors, as seen from outside it."""

import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# These wait for the device, for a value or for the shape of their result.
READS = {"item", "tolist", "numpy", "cpu", "__array__", "__bool__", "__int__", "__float__", "__index__"}
READS |= {"nonzero", "argwhere", "unique", "unique_consecutive", "masked_select", "bincount"}


class Operands(TorchFunctionMode):
    """Notes every tensor that code uses."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: set[Tensor] = set()

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        self.tensors.update(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
        return func(*args, **(kwargs or {}))


class Reads(TorchFunctionMode):
    """Notes where code reads from a tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.places: list[str] = []
        self.reads_gradients = False

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name = getattr(func, "__name__", "")
        self.reads_gradients |= getattr(func, "__self__", None) is Tensor.grad
        if name in READS or (name == "__getitem__" and has_mask(args[1])) or (name == "where" and len(args) == 1):
            self.places.append(calling_line())
        return func(*args, **(kwargs or {}))


class Writes(TorchDispatchMode):
    """Notes where code writes to memory that it has not allocated itself."""

    def __init__(self) -> None:
        super().__init__()
        self.fresh: set[int] = set()
        self.places: dict[int, str] = {}  # by the storage's address

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | (kwargs or {})
        for argument in func._schema.arguments:
            if argument.alias_info and argument.alias_info.is_write:
                for address in addresses(given.get(argument.name)) - self.fresh:
                    self.places.setdefault(address, calling_line())
        result = func(*args, **(kwargs or {}))
        is_constant = func is torch.ops.aten.lift_fresh.default  # as from torch.tensor
        self.fresh |= addresses(result) - (set() if is_constant else addresses(given))
        return result


def addresses(values: Any) -> set[int]:
    tensors = (leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and leaf.layout == torch.strided)
    return {tensor.untyped_storage().data_ptr() for tensor in tensors if tensor.numel()}


def has_mask(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return any(isinstance(part, Tensor) and part.dtype == torch.bool for part in parts)


def calling_line() -> str:
    frames = reversed(traceback.extract_stack())
    caller = next(frame for frame in frames if not frame.filename.startswith((torch.__path__[0], __file__)))
    return f"{caller.filename}, line {caller.lineno}: `{caller.line}`"
