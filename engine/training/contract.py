"""Holds a user's method or backbone to the rules that give it speed, several ranks and exact resumes."""

import difflib
import pickle
import random
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..errors import UserError
from ..methods.base import Method, Phase
from ..runtime.hardware import Hardware
from ..storage.checkpoint import tensors_of
from .feed import Feed
from .step import enter_phase

# These wait for the device, for a value or for the shape of their result.
READS = {"item", "tolist", "numpy", "cpu", "__array__", "__bool__", "__int__", "__float__", "__index__"}
READS |= {"nonzero", "argwhere", "unique", "unique_consecutive", "masked_select", "bincount"}


class Reads(TorchFunctionMode):
    """Notes where code reads from a tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.places: list[str] = []

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in READS or (name == "__getitem__" and has_mask(args[1])) or (name == "where" and len(args) == 1):
            caller = next(f for f in traceback.extract_stack()[-2::-1] if not f.filename.startswith(torch.__path__[0]))
            self.places.append(f"{caller.filename}, line {caller.lineno}: `{caller.line}`")
        return func(*args, **(kwargs or {}))


def has_mask(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return any(isinstance(part, Tensor) and part.dtype == torch.bool for part in parts)


def random_state(device: torch.device) -> bytes:
    on_device = torch.cuda.get_rng_state(device).tolist() if device.type == "cuda" else []
    return pickle.dumps((torch.get_rng_state().tolist(), on_device, np.random.get_state(), random.getstate()))


def plain_numbers(method: Method) -> dict[str, Any]:
    return {name: value for name, value in vars(method).items() if isinstance(value, int | float)}


class Contract:
    """Made before the first task. Onward's own methods and ResNets are held to the same rules by its tests."""

    def __init__(self, method: Method, hardware: Hardware) -> None:
        self.method, self.hardware = method, hardware
        self.shapes = self.present_shapes()

    def present_shapes(self) -> set[tuple[str, torch.Size]]:
        return {(name, tensor.shape) for name, tensor in tensors_of(self.method).items()}

    def check(self, phase: Phase, feed: Feed) -> None:
        """Try the phase on one batch, and leave everything as it was."""
        if not self.method.recipe.has_foreign_code:
            return
        if not isinstance(phase, Phase):
            raise UserError(f"{self.method.options.name}: `phases` must yield a Phase, not a {type(phase).__name__}")
        if problem := self.problem_of_state(phase, feed) or self.problem_of_loss(phase, feed):
            raise UserError(f"{self.method.options.name}, phase '{phase.name}': {problem}")

    def problem_of_state(self, phase: Phase, feed: Feed) -> str | None:
        if changed := self.shapes ^ self.present_shapes():
            return (
                f"`{min(changed)[0]}` was added or resized after __init__, so a checkpoint could not be loaded. "
                "Allocate it there, for all of `plan.classes` and `plan.tasks`."
            )
        if loose := [name for name, value in vars(self.method).items() if isinstance(value, Tensor)]:
            return f"checkpoints would miss the tensor `{loose[0]}`. Give it to `register_buffer` in __init__."
        if not isinstance(phase.parameters, list | tuple) or not phase.parameters:
            return "`parameters` must be a list of the parameters to train, such as [*self.backbone.parameters()]"
        if not set(phase.parameters) <= set(self.method.parameters()):
            return "it trains parameters that checkpoints would miss. Make their module an attribute in __init__."
        if not len(phase.samples) or not np.isin(phase.samples, feed.samples).all():
            return "`samples` must hold some of `task.samples` and `remembered()`, and no others"
        if phase.replays and not len(self.method.remembered()):
            return "it replays, but nothing is remembered. Set `replays` from the second task on, and keep a memory."
        return None

    def problem_of_loss(self, phase: Phase, feed: Feed) -> str | None:
        method, device, train = self.method, self.hardware.device, self.method.recipe.train
        enter_phase(method, phase)
        images, targets = next(feed.epoch(phase, method.remembered(), key=[0]))
        buffers = [(buffer, buffer.clone()) for buffer in method.buffers()]
        drawn, numbers, reads = random_state(device), plain_numbers(method), Reads()
        with self.hardware.autocast(), reads:
            terms = phase.loss(images, targets)
        if not (
            isinstance(terms, Mapping) and terms and all(torch.is_tensor(t) and not t.ndim for t in terms.values())
        ):
            return "the loss must return a dict of scalar tensors, such as {'classification': F.cross_entropy(...)}"
        for name in phase.loss_weights.keys() - terms.keys():  # unless it is a slip, its term starts at a later task
            if meant := difflib.get_close_matches(name, terms.keys() - phase.loss_weights.keys(), cutoff=0.85):
                return f"a weight is named `{name}`, and the term is `{meant[0]}`. Spell them alike, or weigh both."
        if reads.places and (train.compile is not False or train.cuda_graph):
            return (
                f"the loss reads from a tensor ({reads.places[0]}), so it could not be compiled or replayed on a GPU. "
                "Use masks and torch.where, or set train.compile=false train.cuda_graph=false."
            )
        if random_state(device) != drawn:
            return (
                "the loss draws random numbers, so results would depend on the ranks and on resumes. Set the "
                "backbone's dropout and drop-path rates to 0 (timm: model.arguments.drop_rate and drop_path_rate)."
            )
        if moved := [name for name, value in plain_numbers(method).items() if value != numbers.get(name)]:
            return f"the loss changes `{moved[0]}`, which compiled code and checkpoints would miss. Make it a buffer."
        if unused := self.unused_parameters(phase, sum(terms.values(), torch.zeros((), device=device))):
            return (
                f"the loss does not use {', '.join(unused[:3])}, and several ranks would wait for a gradient. "
                "Take what is unused out of `parameters`, or out of the backbone."
            )
        for buffer, before in buffers:
            buffer.detach().copy_(before)
        return None

    def unused_parameters(self, phase: Phase, loss: Tensor) -> list[str]:
        names = {parameter: name for name, parameter in self.method.named_parameters()}
        if not loss.requires_grad:
            return [names[parameter] for parameter in phase.parameters]
        gradients = torch.autograd.grad(loss, phase.parameters, allow_unused=True)
        return [names[p] for p, gradient in zip(phase.parameters, gradients, strict=True) if gradient is None]
