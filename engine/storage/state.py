"""All that a method keeps: its parameters, its buffers, and the attributes that differ from a new method's.

A snapshot holds values and no modules, so it does not depend on how a release lays out its classes. The modules come
from building the method and growing it again.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import BrokenRule, described
from ..loading.building import adopt_layers
from ..methods.base import Method
from ..runtime.seeding import seeded
from .packing import Packed, Packer, Unpacker

PYTORCHS_OWN = frozenset(vars(nn.Module()))
GROWTH = 2**20  # sets the seeds for growing apart from those for a task's other code


@dataclass
class Snapshot:
    """On the CPU, and of types that `torch.load` accepts with `weights_only`."""

    tensors: dict[str, Tensor]
    kinds: dict[str, str] = field(default_factory=dict)  # parameter, frozen, buffer, transient or absent
    resized: list[str] = field(default_factory=list)  # by the method itself, and not by a larger plan
    attributes: bytes = b""
    attribute_tensors: list[Tensor] = field(default_factory=list)


class MethodState:
    """Made from a method that has just been built."""

    def __init__(self, method: Method) -> None:
        self.method, self.own_module = method, type(method).__module__
        self.grown: list[range] = []
        self.constants: dict[str, Any] = {}
        self.initial: dict[nn.Module, dict[str, bytes]] = {module: {} for module in method.modules()}
        for module, name, packed in self.take_stock():
            self.initial[module][name] = packed.content

    @property
    def device(self) -> torch.device:
        return next((tensor.device for tensor in self.registered().values()), torch.device("cpu"))

    def grow(self, classes: range) -> None:
        """For the next task."""
        task, device = len(self.grown), self.device
        self.grown.append(classes)
        if type(self.method).grow is not Method.grow:
            with seeded(self.method.recipe.seed, GROWTH, task):
                self.method.grow(task, classes)
            adopt_layers(self.method)
            self.method.to(device)
            self.take_stock()

    def take_stock(self) -> list[tuple[nn.Module, str, Packed]]:
        """Note what building and growing the method will give again."""
        self.structure, self.shapes, names = structure_of(self.method), self.present_shapes(), self.names()

        def name_constant(prefix: str, numbers: Iterator[int], value: Any) -> str:
            names[id(value)] = name = f"{prefix} {next(numbers)}"
            self.constants[name] = value
            return name

        stock = []
        for path, module, name in self.attributes():
            on_constant = partial(name_constant, f"constant {len(self.grown)} {path}", count())
            stock.append((module, name, self.packed(path, vars(module)[name], names, on_constant)))
        return stock

    def registered(self) -> dict[str, Tensor]:
        parameters, buffers = self.method.named_parameters, self.method.named_buffers
        return dict(parameters(remove_duplicate=False)) | dict(buffers(remove_duplicate=False))

    def attributes(self) -> Iterator[tuple[str, nn.Module, str]]:
        for prefix, module in self.method.named_modules():
            for name in vars(module):
                if name not in PYTORCHS_OWN:
                    yield joined(prefix, name), module, name

    def present_shapes(self) -> dict[str, tuple[int, ...]]:
        values = {path: vars(module)[name] for path, module, name in self.attributes()} | self.registered()
        return {path: tuple(value.shape) for path, value in values.items() if isinstance(value, Tensor | np.ndarray)}

    def named(self) -> dict[str, Any]:
        modules = {f"module {name}": module for name, module in self.method.named_modules()}
        return self.constants | modules | self.registered()

    def names(self) -> dict[int, str]:
        return {id(value): name for name, value in self.named().items()}

    def packed(self, path: str, value: Any, names: Mapping[int, str], on_constant: Callable | None = None) -> Packed:
        try:
            return Packer(names, self.own_module, on_constant).pack(value)
        except Exception as error:
            raise BrokenRule(
                f"{self.method.options.name}: checkpoints cannot hold `{path}` ({described(error)}). Keep numbers, "
                "arrays, tensors, and containers or picklable objects of these."
            ) from None

    def changed_attributes(self) -> dict[str, Packed]:
        """Tensors change in place, so an attribute that holds one always counts."""
        names, changed = self.names(), {}
        for path, module, name in self.attributes():
            packed = self.packed(path, vars(module)[name], names)
            if packed.tensors or packed.content != self.initial.get(module, {}).get(name):
                changed[path] = packed
        return changed

    def tensors(self) -> dict[str, Tensor]:
        """Every tensor that a step may write to."""
        attributes = self.changed_attributes().items()
        return self.registered() | {f"{path}#{i}": t for path, one in attributes for i, t in enumerate(one.tensors)}

    def snapshot(self, keeps: Callable[[str, list[Tensor]], bool] = lambda path, tensors: True) -> Snapshot:
        """`keeps` chooses among parameters, buffers and attributes, by their path and the tensors that they hold."""
        if strays := structure_of(self.method).items() ^ self.structure.items():
            raise BrokenRule(
                f"{self.method.options.name}: the module `{min(strays)[0]}` was added, removed, swapped or hooked "
                "during a task, so a checkpoint could not be loaded. Do that in `grow(self, task, classes)`."
            )
        present, persistent = self.registered(), self.method.state_dict().keys()
        tensors = {name: tensor for name, tensor in present.items() if keeps(name, [tensor])}
        kinds = {name: kind_of(tensor, name in persistent) for name, tensor in tensors.items()}
        shapes, changed = self.present_shapes(), self.changed_attributes()
        places = {path: vars(module)[name] for path, module, name in self.attributes()}
        kinds |= dict.fromkeys(sorted(self.shapes.keys() - present.keys() - places.keys()), "absent")
        values = {path: places[path] for path, one in changed.items() if keeps(path, one.tensors)}
        initial = {
            joined(path, name) for path, one in self.method.named_modules() for name in self.initial.get(one, ())
        }
        packed = self.packed("its attributes", (values, sorted(initial - places.keys())), self.names())
        return Snapshot(
            {name: on_host(tensor) for name, tensor in tensors.items()},
            kinds,
            [path for path, shape in shapes.items() if shape != self.shapes.get(path)],
            packed.content,
            [on_host(tensor) for tensor in packed.tensors],
        )

    @torch.no_grad()
    def restore(self, snapshot: Snapshot) -> None:
        """Into a method that has grown as far. Where the plan is larger now, the further rows stay as they are."""
        device, present = self.device, self.registered()
        for path, saved in snapshot.tensors.items():
            if path in present and path not in snapshot.resized:
                overlay(present[path], saved)
            elif path in present:
                present[path].data = saved.to(device, copy=True)
            else:
                register(*self.owner_of(path), saved.to(device, copy=True), snapshot.kinds[path])
        for path, kind in snapshot.kinds.items():
            module, name = self.owner_of(path)
            if kind == "absent":
                setattr(module, name, None)
            elif kind in ("parameter", "frozen"):
                module.get_parameter(name).requires_grad_(kind == "parameter")
        if snapshot.attributes:
            self.restore_attributes(snapshot, device)

    def restore_attributes(self, snapshot: Snapshot, device: torch.device) -> None:
        packed = Packed(snapshot.attributes, snapshot.attribute_tensors)
        own_module = self.own_module if self.method.recipe.has_foreign_code else None
        values, deleted = Unpacker(packed, self.named(), own_module, device).load()
        for path in deleted:
            module, name = self.owner_of(path)
            vars(module).pop(name, None)
        for path, value in values.items():
            module, name = self.owner_of(path)
            if path in self.shapes and path not in snapshot.resized and np.shape(value) != self.shapes[path]:
                overlay(vars(module)[name], value)
            else:
                vars(module)[name] = value

    def owner_of(self, path: str) -> tuple[nn.Module, str]:
        prefix, _, name = path.rpartition(".")
        return self.method.get_submodule(prefix), name


def structure_of(method: Method) -> dict[str, tuple[str, int]]:
    return {
        name: (type(module).__qualname__, len(module._forward_hooks) + len(module._forward_pre_hooks))
        for name, module in method.named_modules(remove_duplicate=False)
    }


def joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def kind_of(tensor: Tensor, is_persistent: bool) -> str:
    if isinstance(tensor, nn.Parameter):
        return "parameter" if tensor.requires_grad else "frozen"
    return "buffer" if is_persistent else "transient"


def register(module: nn.Module, name: str, tensor: Tensor, kind: str) -> None:
    vars(module).pop(name, None)
    if kind in ("parameter", "frozen"):
        module.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
    else:
        module.register_buffer(name, tensor, persistent=kind == "buffer")


def on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


def overlay(target: Any, saved: Any) -> None:
    """Copy a tensor or an array into the leading part of another."""
    if isinstance(target, Tensor):
        target, saved = target.detach(), saved.to(target.device)
    target[tuple(map(slice, saved.shape))] = saved
