"""Holds a method or backbone to the rules that give it speed, several ranks and exact resumes."""

import difflib
import pickle
import random
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from pydantic import ValidationError
from torch import Tensor, nn

from .. import ranks
from ..errors import BrokenRule, UserError
from ..methods.base import Method
from ..methods.phase import Losses, Phase
from ..models.watching import Reads, Writes, addresses
from ..models.weights import tensor_hash
from ..runtime.hardware import Hardware
from ..runtime.seeding import seeded
from ..storage.state import MethodState, on_host, overlay
from .feed import Feed
from .forward import micro_batches
from .step import in_phase


def check_form(method: Method, phase: Any, feed: Feed) -> Phase:
    """What can be told without running the phase."""
    if not isinstance(phase, Phase):
        raise BrokenRule(f"{method.options.name}: `phases` must yield a Phase, not a {type(phase).__name__}")
    try:  # `model_copy` validates nothing
        phase = replace(phase, optimization=type(phase.optimization).model_validate(vars(phase.optimization)))
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, ("optimization", *first["loc"])))
        refuse(method, phase, iter([f"{key}={first['input']!r} is impossible. {first['msg']}."]))
    refuse(method, phase, problems_of_parameters(method, phase))
    refuse(method, phase, problems_of_batches(method, phase, feed), UserError)  # which may depend on the data
    return phase


def refuse(method: Method, phase: Phase, problems: Iterator[str], kind: type[UserError] = BrokenRule) -> None:
    for problem in problems:
        raise kind(f"{method.options.name}, phase '{phase.name}': {problem}")


def problems_of_parameters(method: Method, phase: Phase) -> Iterator[str]:
    lists = [phase.parameters, *(group.parameters for group in phase.groups)]
    if not all(isinstance(one, list | tuple) for one in lists) or not phase.listed:
        yield "`parameters` must be a list of the parameters to train, such as [*self.backbone.parameters()]"
    if not set(phase.listed) <= set(method.parameters()):
        yield "it trains parameters that checkpoints would miss. Make their module an attribute in __init__ or `grow`."
    if not phase.trained:
        yield "all of its parameters are frozen. Give some requires_grad=True, or yield no phase."
    grouped = [parameter for group in phase.groups for parameter in {*group.parameters}]
    if len(grouped) > len({*grouped}):
        yield "a parameter is in two of its `groups`. Put each in at most one."
    if any(not 0 <= (value or 0) < np.inf for group in phase.groups for value in (group.lr, group.weight_decay)):
        yield "a group's `lr` and `weight_decay` must be finite, and not negative"
    if (phase.second_loss is None) != (phase.combine is None):
        yield "`second_loss` and `combine` go together. Give both, or neither."


def problems_of_batches(method: Method, phase: Phase, feed: Feed) -> Iterator[str]:
    order, options = phase.order, phase.optimization
    if not len(phase.samples) or not np.isin(phase.samples, feed.samples).all():
        yield "`samples` must hold some of `task.samples` and `remembered()`, and no others"
    if phase.replays and not len(method.remembered()):
        yield "it replays, but nothing is remembered. Set `replays` from the second task on, and keep a memory."
    if order is not None:
        if order.ndim not in (3, 4) or len(order) != options.epochs or not order.size:
            yield f"`order` must be ({options.epochs} epochs, steps, batch size), or have batches before the last axis"
        if phase.replays or phase.class_balanced:
            yield "`order` says what every step holds, so leave out `replays` and `class_balanced`"
        if not np.isin(order, feed.samples).all():
            yield "`order` must hold some of `task.samples` and `remembered()`, and no others"
    if isinstance(phase.targets, np.ndarray) and (order is None or phase.targets.shape[: order.ndim] != order.shape):
        yield "an array of `targets` must start with the axes of `order`"
    if phase.sizes and len(phase.sizes) != len(phase.views):
        yield f"`sizes` must give a side for each of the {len(phase.views)} views"
    if any(view.mixes for view in phase.views[bool(phase.soft_labels) :]):
        yield "its loss takes no mixed labels for this view. Set the view's `mixup` and `cutmix` to 0."
    if phase.views[0].mixes and phase.batch_size % (2 * options.micro_batches * ranks.count()):
        yield "mixup and CutMix pair neighbouring images. Choose a batch size that gives each rank an even share."
    if problem := problem_of_batch_size(phase.batch_size, options.micro_batches):
        yield problem


def problem_of_batch_size(batch_size: int, parts: int) -> str | None:
    if batch_size % (parts * ranks.count()) == 0:
        return None
    among = [f"{count} {name}" for name, count in {"ranks": ranks.count(), "micro_batches": parts}.items() if count > 1]
    return f"a batch_size of {batch_size} does not divide among {' x '.join(among)}"


def try_step(state: MethodState, phase: Phase, feed: Feed, hardware: Hardware) -> None:
    """Try the phase on one batch, and leave everything as it was. Tests hold Onward's own code to the same rules."""
    tensors = state.tensors()
    before = {name: on_host(tensor) for name, tensor in tensors.items()}
    with seeded(0), in_phase(state.method, phase):
        refuse(state.method, phase, problems_of_step(state, phase, feed, hardware))
    state.method.zero_grad()
    changed = {name: tensor for name, tensor in tensors.items() if not tensor.cpu().equal(before[name])}
    refuse(state.method, phase, problems_across_ranks(state, changed))
    for name, tensor in changed.items():
        overlay(tensor, before[name])


def problems_of_step(state: MethodState, phase: Phase, feed: Feed, hardware: Hardware) -> Iterator[str]:
    method, train = state.method, state.method.recipe.train
    kept, drawn, reads, writes = identities(state), host_generators(), Reads(), Writes()
    batch = next(micro_batches(*next(feed.epoch(phase, method.remembered(), [0])), phase.optimization.micro_batches))
    with hardware.autocast(), reads, writes:
        results = [loss(*batch) for loss in (phase.loss, phase.second_loss) if loss]
    if not all(map(is_losses, results)):
        yield "the loss must return a dict of scalar tensors, such as {'classification': F.cross_entropy(...)}"
    terms = {name: term for result in results for name, term in result.items()}
    for name in phase.loss_weights.keys() - terms.keys():  # unless it is a slip, its term starts at a later task
        if meant := difflib.get_close_matches(name, terms.keys() - phase.loss_weights.keys(), cutoff=0.85):
            yield f"a weight is named `{name}`, and the term is `{meant[0]}`. Spell them alike, or weigh both."
    unused = unused_parameters(method, phase, sum(terms.values(), torch.zeros((), device=hardware.device)))
    loss_reads = [*reads.places]
    for parameter in phase.trained:
        parameter.grad = torch.zeros_like(parameter)
    with reads, writes:
        if phase.combine:
            phase.combine(*torch.ones(2, sum(p.numel() for p in phase.trained), device=hardware.device))
        if phase.after_step:
            phase.after_step()
    if reads.reads_gradients and hardware.deepspeed:
        yield "the step reads a parameter's `.grad`, which ZeRO shards and frees. Launch it under DDP."
    if (loss_reads and train.compile is not False) or (reads.places and train.cuda_graph):
        yield (
            f"the step reads from a tensor ({reads.places[0]}), so it could not be compiled or replayed on a GPU. "
            "Use masks and torch.where, or set train.compile=false train.cuda_graph=false."
        )
    if host_generators() != drawn:
        yield (
            "the step draws random numbers from NumPy or Python, which compiled code would draw only once. Draw them "
            "from torch, or use onward.models.randomness."
        )
    if moved := kept.items() ^ identities(state).items():
        yield (
            f"the step changes `{min(name for name, _ in moved)}`, which compiled code and checkpoints would miss. "
            "Make it a buffer, and write to that in place."
        )
    for address in writes.places.keys() - addresses([state.tensors(), batch, [p.grad for p in phase.trained]]):
        yield (
            f"the step writes to a tensor that checkpoints would miss ({writes.places[address]}). Make it a buffer or "
            "an attribute of the method."
        )
    if unused:
        yield (
            f"the loss does not use {', '.join(unused[:3])}, and several ranks would wait for a gradient. "
            "Take what is unused out of `parameters`, or give it requires_grad=False."
        )


def problems_across_ranks(state: MethodState, changed: Mapping[str, Tensor]) -> Iterator[str]:
    """A normalisation layer's running statistics may stay with their rank."""
    if ranks.count() > 1:
        layers = [
            layer for layer in state.method.modules() if layer is not state.method and hasattr(layer, "running_mean")
        ]
        statistics = {buffer for layer in layers for buffer in layer.buffers(recurse=False)}
        first, *others = ranks.from_each({name: tensor_hash(t) for name, t in changed.items() if t not in statistics})
        for name, _ in sorted(set().union(*(first.items() ^ other.items() for other in others))):
            yield (
                f"the step writes other values to `{name}` on each rank. Pass what it writes, and where, through "
                "onward.ranks.whole_batch."
            )


def is_losses(terms: Losses) -> bool:
    return isinstance(terms, Mapping) and bool(terms) and all(torch.is_tensor(t) and not t.ndim for t in terms.values())


def host_generators() -> bytes:
    return pickle.dumps((np.random.get_state(), random.getstate()))


def identities(state: MethodState) -> dict[str, tuple]:
    """These stay the same under a write to a tensor in place, and under nothing else."""
    attributes = {path: (one.content, *map(id, one.tensors)) for path, one in state.changed_attributes().items()}
    return attributes | {name: (id(tensor),) for name, tensor in state.registered().items()}


def unused_parameters(method: nn.Module, phase: Phase, loss: Tensor) -> list[str]:
    names = {parameter: name for name, parameter in method.named_parameters()}
    if not loss.requires_grad:
        return [names[parameter] for parameter in phase.trained]
    gradients = torch.autograd.grad(loss, phase.trained, allow_unused=True)
    return [names[p] for p, gradient in zip(phase.trained, gradients, strict=True) if gradient is None]
