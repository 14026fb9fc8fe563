"""A phase's optimiser, and its learning rate at each step.

Whatever acts on gradients is a group option or a pre-step hook, because DeepSpeed steps inside `backward`.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..methods.base import Method, saved_name
from ..methods.phase import Group, Phase
from ..recipe import Optimization

LARS_TRUST = 0.02
ADAMS = "adam", "adamw"


def learning_rate(options: Optimization, epoch: int, step: int = 0, steps: int = 1) -> float:
    """At `step` of the epoch's `steps`."""
    ticks = steps if options.schedule_by == "step" else 1  # how often in an epoch the schedule moves
    now, length = epoch * ticks + step % ticks, options.epochs * ticks
    warmup = options.warmup_epochs * ticks if options.warmup_epochs < options.epochs else length // 2
    if now < warmup:
        return options.warmup_lr + (options.lr - options.warmup_lr) * now / max(1, warmup - 1)
    if options.schedule == "step":
        passed = sum(now >= max(1, round(share * length)) for share in options.milestones)
        return options.lr * options.step_factor**passed
    if options.schedule == "quarter_cosine":
        cosine = math.cos(0.495 * math.pi * max(now - warmup - ticks, 0) / max(length - warmup - ticks, ticks))
    else:
        cosine = (1 + math.cos(math.pi * (now - warmup) / (length - warmup))) / 2
    return options.final_lr + (options.lr - options.final_lr) * cosine


def with_recipe_groups(phase: Phase, method: Method) -> Phase:
    """`train.groups` act on every phase that is optimised as `train` says, on top of the method's own groups."""
    patterns = getattr(phase.optimization, "groups", ())
    if not patterns:
        return phase
    names = {parameter: saved_name(name) for name, parameter in method.named_parameters()}
    groups = []
    for parameter, group in groups_by_parameter(phase).items():
        lr, decay = group.lr, group.weight_decay
        if match := next((entry for entry in patterns if fnmatchcase(names[parameter], entry.parameters)), None):
            lr = match.lr_factor * (phase.optimization.lr if lr is None else lr)
            decay = decay if match.weight_decay is None else match.weight_decay
        groups.append(Group([parameter], lr, decay))
    return replace(phase, groups=groups)


def groups_by_parameter(phase: Phase) -> dict[nn.Parameter, Group]:
    own = {parameter: group for group in reversed(phase.groups) for parameter in group.parameters}
    return {parameter: own.get(parameter, Group([])) for parameter in phase.trained}


class Layers(NamedTuple):
    """What LARS acts on. Vectors, such as biases, are left out unless `lars_vectors` is set."""

    weights: list[Tensor]
    gradients: list[Tensor]
    weight_norms: Tensor
    gradient_norms: Tensor


FindLayers = Callable[[list[Tensor]], Layers]


def is_layer(parameter: Tensor, vectors: bool) -> bool:
    return vectors or parameter.ndim > 1


def whole_layers(parameters: list[Tensor], vectors: bool) -> Layers:
    weights = [parameter for parameter in parameters if is_layer(parameter, vectors)]
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    return Layers(weights, gradients, *(torch.stack(torch._foreach_norm(tensors)) for tensors in (weights, gradients)))


def make_optimizer(
    phase: Phase, layers: FindLayers | None = None, ages: Mapping[Any, float] | None = None, clips: bool = True
) -> torch.optim.Optimizer:
    """`ages` count Adam's steps on each parameter. ZeRO has one count for a group, so they split groups."""
    options = phase.optimization
    alike: dict[tuple[float, ...], list[nn.Parameter]] = {}
    for parameter, group in groups_by_parameter(phase).items():
        share = 1 if group.lr is None else group.lr / options.lr
        decay = options.weight_decay if group.weight_decay is None else group.weight_decay
        key = share, decay, phase.gradient_scale.get(parameter, 1), (ages or {}).get(parameter, 0)
        alike.setdefault(key, []).append(parameter)
    device = phase.trained[0].device
    groups = [
        # The rate is a tensor, which a CUDA graph reads anew each time.
        {"params": parameters, "lr": torch.zeros((), device=device), "age": age, **group_options(options, *settings)}
        for (*settings, age), parameters in alike.items()
    ]
    optimizer: torch.optim.Optimizer
    if options.optimizer in ADAMS:
        kind = torch.optim.AdamW if options.optimizer == "adamw" else torch.optim.Adam
        optimizer = kind(groups, betas=options.betas, fused=True, capturable=device.type == "cuda")
    else:
        optimizer = torch.optim.SGD(groups, momentum=options.momentum, fused=True)

    def before_step(*_: Any) -> None:
        if clips and options.clip_norm is not None:
            torch.nn.utils.clip_grad_norm_(stepped(optimizer), options.clip_norm)
        if phase.gradient_limit is not None:
            torch.nn.utils.clip_grad_value_(stepped(optimizer), phase.gradient_limit)
        if options.optimizer == "lars":
            apply_lars(optimizer, layers or partial(whole_layers, vectors=options.lars_vectors))

    optimizer.register_step_pre_hook(before_step)
    return optimizer


def group_options(options: Optimization, share: float, decay: float, scale: float) -> dict[str, float]:
    """The update that gradients times `scale` would give, at no cost."""
    match options.optimizer:
        case "sgd":
            return {"share": share * scale, "weight_decay": decay / scale}
        case "lars":
            return {"share": share * scale, "weight_decay": 0, "layer_decay": decay}
        case "adam":
            return {"share": share, "weight_decay": decay / scale, "eps": options.eps / scale}
        case "adamw":
            return {"share": share, "weight_decay": decay, "eps": options.eps / scale}


def moments_of(options: Optimization) -> tuple[str, ...]:
    """The optimiser's names for the state that is shaped as its parameter."""
    return ("exp_avg", "exp_avg_sq") if options.optimizer in ADAMS else ("momentum_buffer",)


def initialise_state(optimizer: torch.optim.Optimizer, options: Optimization, tensors: list[list[Tensor]]) -> None:
    """Now, so that the first step is like any other. `tensors` are what each group steps."""
    for group, members in zip(optimizer.param_groups, tensors, strict=True):
        for tensor in members:
            optimizer.state[tensor] = {name: torch.zeros_like(tensor) for name in moments_of(options)}
            if options.optimizer in ADAMS:
                optimizer.state[tensor]["step"] = torch.tensor(float(group["age"]), device=tensor.device)


@torch.no_grad()
def apply_lars(optimizer: torch.optim.Optimizer, layers: FindLayers) -> None:
    """Decay and rescale each weight's gradient, as CaSSLe's clipped LARS does."""
    for group in optimizer.param_groups:
        if not group["params"]:  # ZeRO-3 steps one group at a time
            continue
        weights, gradients, w, g = layers(group["params"])
        if not weights:
            continue
        decay = group["layer_decay"]
        ratio = (LARS_TRUST * w / (g + decay * w + 1e-8) / group["lr"]).clamp_max(1)
        torch._foreach_add_(gradients, weights, alpha=decay)
        # A zero weight must be able to grow, and one with no gradient is not decayed.
        torch._foreach_mul_(gradients, torch.where(w > 0, ratio * (g > 0), 1).unbind())


def stepped(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    """The tensors that the optimiser updates. Under ZeRO they are flat shards, not the model's parameters."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def set_learning_rate(optimizer: torch.optim.Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"].fill_(lr * group["share"])
