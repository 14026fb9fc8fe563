"""All that a method keeps: its parameters, its buffers, and the attributes that differ from a new method's.

A snapshot holds values and no modules, so it does not depend on how a release lays out its classes. The modules come
from building the method and growing it again.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import chain, count
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import BrokenRule, described
from ..loading.building import adopt_layers
from ..methods.base import Method, grows
from ..models.watching import addresses
from ..runtime.seeding import seeded
from .packing import Packed, Packer, Unpacker

PYTORCHS_OWN = frozenset(vars(nn.Module()))
GROWTH = 2**20  # sets the seeds for growing apart from those for a task's other code


@dataclass
class Snapshot:
    """On the CPU, and of types that `torch.load` accepts with `weights_only`."""

    tensors: dict[str, Tensor]
    kinds: dict[str, str] = field(default_factory=dict)  # parameter, frozen, buffer, transient or absent
    resized: list[str] = field(default_factory=list)  # during a task, so their size does not follow from the plan
    attributes: bytes = b""
    attribute_tensors: list[Tensor] = field(default_factory=list)
    plan: dict[str, int] = field(default_factory=dict)


class MethodState:
    """Made from a method that has just been built."""

    def __init__(self, method: Method) -> None:
        self.method, self.own_module = method, type(method).__module__
        self.grown: list[range] = []
        self.constants: dict[str, Any] = {}
        self.forms: dict[str, tuple] = {}
        self.resized: set[str] = set()
        self.initial: dict[nn.Module, dict[str, bytes]] = {module: {} for module in method.modules()}
        for module, name, packed in self.take_stock():
            self.initial[module][name] = packed.content

    @property
    def device(self) -> torch.device:
        tensors = chain(self.method.parameters(), self.method.buffers())
        return next((tensor.device for tensor in tensors), torch.device("cpu"))

    def grow(self, classes: range) -> None:
        """For the next task."""
        task, device = len(self.grown), self.device
        self.grown.append(classes)
        if not grows(self.method):
            return
        self.resized = self.present_resized()
        with seeded(self.method.recipe.seed, GROWTH, task):
            self.method.grow(task, classes)
        adopt_layers(self.method)
        self.method.to(device)
        self.initial = {module: self.initial.get(module, {}) for module in self.method.modules()}
        for module, name, packed in self.take_stock():
            if packed.content != self.initial[module].get(name):
                self.initial[module][name] = b""  # saved from now on, even if it returns to its first value

    def take_stock(self) -> list[tuple[nn.Module, str, Packed]]:
        """Note what building and growing the method will give again."""
        self.structure, names = structure_of(self.method), self.names()
        self.forms |= self.present_forms()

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
            derived = {getattr(hook, "name", None) for hook in module._forward_pre_hooks.values()}  # as by weight_norm
            for name in vars(module):
                if name not in PYTORCHS_OWN and name not in derived:
                    yield joined(prefix, name), module, name

    def present_forms(self) -> dict[str, tuple]:
        values = {path: vars(module)[name] for path, module, name in self.attributes()} | self.registered()
        return {path: form for path, value in values.items() if (form := form_of(value))}

    def present_resized(self) -> set[str]:
        return self.resized | {path for path, form in self.present_forms().items() if form != self.forms.get(path)}

    def named(self) -> dict[str, Any]:
        modules = {f"module {name}": module for name, module in self.method.named_modules()}
        return self.constants | modules | self.registered()

    def names(self) -> dict[int, str]:
        return {id(value): name for name, value in self.named().items()}

    def packed(self, path: str, value: Any, names: Mapping[int, str], on_constant: Callable | None = None) -> Packed:
        try:
            return Packer(names, self.own_module, self.device, on_constant).pack(value)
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

    def snapshot(self, keeps: Callable[[str, Tensor | None], bool] = lambda path, tensor: True) -> Snapshot:
        """`keeps` chooses among tensors, and among attributes. A tensor within an attribute comes with no path."""
        self.refuse_what_a_resume_would_lose()
        present, persistent = self.registered(), self.method.state_dict().keys()
        tensors = {path: tensor for path, tensor in present.items() if keeps(path, tensor)}
        places = {path: vars(module)[name] for path, module, name in self.attributes()}
        kinds = {path: kind_of(tensor, path in persistent) for path, tensor in tensors.items()}
        kinds |= dict.fromkeys(sorted(self.forms.keys() - present.keys() - places.keys()), "absent")
        values = {path: places[path] for path in self.changed_attributes() if keeps(path, None)}
        modules = self.method.named_modules()
        deleted = {joined(path, name) for path, one in modules for name in self.initial.get(one, ())} - places.keys()
        packed = self.packed("its attributes", (values, sorted(deleted)), self.names())
        return Snapshot(
            {path: on_host(tensor) for path, tensor in tensors.items()},
            kinds,
            sorted(self.present_resized()),
            packed.content,
            [on_host(t if keeps("", t) else t[(slice(0),) * t.ndim]) for t in packed.tensors],
            asdict(self.method.plan),
        )

    def refuse_what_a_resume_would_lose(self) -> None:
        name = self.method.options.name
        if strays := structure_of(self.method).items() ^ self.structure.items():
            raise BrokenRule(
                f"{name}: the module `{min(strays)[0]}` was added, removed, swapped or hooked during a task, so a "
                "checkpoint could not be loaded. Do that in `grow(self, task, classes)`."
            )
        owners = {address: path for path, tensor in self.registered().items() for address in addresses(tensor)}
        for path, packed in self.changed_attributes().items():
            for address in addresses(packed.tensors) & owners.keys():
                raise BrokenRule(
                    f"{name}: `{path}` shares its memory with `{owners[address]}`, and would be a copy after a resume. "
                    "Keep that parameter or buffer itself, or a `.clone()` of it."
                )

    @torch.no_grad()
    def restore(self, snapshot: Snapshot) -> None:
        """Into a method that has grown as far. Under another plan, only the rows that both have are restored."""
        device, present = self.device, self.registered()
        replanned = snapshot.plan != asdict(self.method.plan)

        def fits_into(path: str, target: Any, saved: Any) -> bool:
            ours, theirs = form_of(target), form_of(saved)
            return bool(ours and theirs) and replanned and path not in snapshot.resized and ours[1:] == theirs[1:]

        for path, saved in snapshot.tensors.items():
            if (target := present.get(path)) is None:
                register(*self.owner_of(path), saved.to(device, copy=True), snapshot.kinds[path])
            elif (form_of(target) == form_of(saved) or fits_into(path, target, saved)) and 0 not in target.stride():
                overlay(target, saved)
            else:
                target.data = saved.to(device, copy=True)
        for path, kind in snapshot.kinds.items():
            if kind == "absent" and path in present:
                setattr(*self.owner_of(path), None)
            elif kind in ("parameter", "frozen"):
                self.method.get_parameter(path).requires_grad_(kind == "parameter")
        values, deleted = self.unpacked(snapshot, device) if snapshot.attributes else ({}, [])
        for module, name in map(self.owner_of, deleted):
            vars(module).pop(name, None)
        for path, value in values.items():
            module, name = self.owner_of(path)
            if form_of(target := vars(module).get(name)) != form_of(value) and fits_into(path, target, value):
                overlay(target, value)
            else:
                vars(module)[name] = value
        self.resized |= {*snapshot.resized}

    def unpacked(self, snapshot: Snapshot, device: torch.device) -> tuple[dict[str, Any], list[str]]:
        own_module = self.own_module if self.method.recipe.has_foreign_code else None
        return Unpacker(
            Packed(snapshot.attributes, snapshot.attribute_tensors), self.named(), own_module, device
        ).load()

    def owner_of(self, path: str) -> tuple[nn.Module, str]:
        prefix, _, name = path.rpartition(".")
        return self.method.get_submodule(prefix), name


def structure_of(method: Method) -> dict[str, tuple[str, int]]:
    return {name: (type(one).__qualname__, hooks_on(one)) for name, one in method.named_modules(remove_duplicate=False)}


def hooks_on(module: nn.Module) -> int:
    own = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return sum(len(hooks or ()) for hooks in (*own, *(p._backward_hooks for p in module.parameters(recurse=False))))


def form_of(value: Any) -> tuple:
    """The shape, and then what must be equal for one value to fit into another. Empty for a value with no shape."""
    if isinstance(value, Tensor | np.ndarray):
        return tuple(value.shape), value.ndim, str(value.dtype)
    return ((len(value),), list) if isinstance(value, list) else ()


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
    """Copy the leading part that two tensors, arrays or lists have in common."""
    common = tuple(slice(min(sizes)) for sizes in zip(form_of(target)[0], form_of(saved)[0], strict=True))
    if isinstance(target, Tensor):
        target.detach()[common] = saved[common].to(target.device)
    elif isinstance(target, list):
        target[common[0]] = saved[common[0]]
    else:
        target[common] = saved[common]
