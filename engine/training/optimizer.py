"""SGD for a phase, and its learning rate by epoch.

Whatever acts on gradients is a group option or a pre-step hook, because DeepSpeed steps inside `backward`.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..methods.base import Phase
from ..recipe import Optimization

LARS_TRUST = 0.02


def learning_rate(options: Optimization, epoch: int) -> float:
    warmup = options.warmup_epochs if options.warmup_epochs < options.epochs else options.epochs // 2
    if epoch < warmup:
        return options.warmup_lr + (options.lr - options.warmup_lr) * epoch / max(1, warmup - 1)
    if options.schedule == "step":
        passed = sum(epoch >= max(1, round(share * options.epochs)) for share in options.milestones)
        return options.lr * options.step_factor**passed
    cosine = (1 + math.cos(math.pi * (epoch - warmup) / (options.epochs - warmup))) / 2
    return options.final_lr + (options.lr - options.final_lr) * cosine


class Layers(NamedTuple):
    """What LARS acts on. Vectors, such as biases, are left out."""

    weights: list[Tensor]
    gradients: list[Tensor]
    weight_norms: Tensor
    gradient_norms: Tensor


FindLayers = Callable[[list[Tensor]], Layers]


def whole_layers(parameters: list[Tensor]) -> Layers:
    weights = [parameter for parameter in parameters if parameter.ndim > 1]
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    return Layers(weights, gradients, *(torch.stack(torch._foreach_norm(tensors)) for tensors in (weights, gradients)))


def make_optimizer(phase: Phase, layers: FindLayers = whole_layers) -> torch.optim.SGD:
    options = phase.optimization
    by_scale: dict[float, list[torch.nn.Parameter]] = {}
    for parameter in phase.parameters:
        by_scale.setdefault(phase.gradient_scale.get(parameter, 1), []).append(parameter)
    groups = [
        {
            "params": parameters,
            "scale": scale,  # the rate times s with the decay over s equals the gradient times s
            "weight_decay": options.weight_decay / scale if options.optimizer == "sgd" else 0,
            "lr": torch.zeros((), device=parameters[0].device),  # a tensor, which a CUDA graph reads anew each time
        }
        for scale, parameters in by_scale.items()
    ]
    optimizer = torch.optim.SGD(groups, momentum=options.momentum, fused=True)
    if (limit := phase.gradient_limit) is not None:
        optimizer.register_step_pre_hook(lambda *_: torch.nn.utils.clip_grad_value_(stepped(optimizer), limit))
    if options.optimizer == "lars":
        optimizer.register_step_pre_hook(lambda *_: apply_lars(optimizer, options.weight_decay, layers))
    return optimizer


@torch.no_grad()
def apply_lars(optimizer: torch.optim.Optimizer, decay: float, layers: FindLayers = whole_layers) -> None:
    """Decay and rescale each weight's gradient, as CaSSLe's clipped LARS does. Vectors get neither."""
    for group in optimizer.param_groups:
        if not group["params"]:  # ZeRO-3 steps one group at a time
            continue
        weights, gradients, w, g = layers(group["params"])
        if not weights:
            continue
        ratio = (LARS_TRUST * w / (g + decay * w + 1e-8) / group["lr"]).clamp_max(1)
        torch._foreach_add_(gradients, weights, alpha=decay)
        torch._foreach_mul_(gradients, torch.where(w * g > 0, ratio, 1).unbind())  # a zero weight must be able to grow


def stepped(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    """The tensors that the optimiser updates. Under ZeRO they are flat shards, not the model's parameters."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def set_learning_rate(optimizer: torch.optim.Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"].fill_(lr * group["scale"])
