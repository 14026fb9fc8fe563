"""One training step of a phase: forward, backward and update, on whichever engine, with no wait for the device."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..methods.base import Losses, Method, Phase
from ..runtime.hardware import Hardware
from .optimizer import make_optimizer

MOMENTUM = "momentum_buffer"
# In torch 2.11 that fusion fails an assertion on some backward passes through wide projectors.
INDUCTOR_OPTIONS: dict[str, Any] = {"triton.mix_order_reduction": False}


def weighed(
    loss: Callable[[Tensor, Tensor], Losses], weights: Losses, images: Tensor, labels: Tensor
) -> tuple[Tensor, Losses]:
    """The loss to differentiate and, for the log, its unweighted terms."""
    terms = {name: term.float() for name, term in loss(images, labels).items()}
    total = torch.stack([weights.get(name, 1) * term for name, term in terms.items()]).sum()
    return total, {name: term.detach() for name, term in {**terms, "loss": total}.items()}


class Objective(nn.Module):
    """A phase as DDP and DeepSpeed see it: the parameters that it trains, and a forward pass."""

    def __init__(self, phase: Phase, hardware: Hardware) -> None:
        super().__init__()
        self.trained = nn.ParameterList(phase.parameters)
        self.loss, self.autocast, self.weighed = phase.loss, hardware.autocast, weighed
        # As tensors, so that other weights need no other compiled graph.
        self.weights = {name: torch.tensor(float(w), device=hardware.device) for name, w in phase.loss_weights.items()}
        if hardware.compiler:
            options = INDUCTOR_OPTIONS if hardware.compiler == "inductor" else None
            self.weighed = torch.compile(
                weighed, backend=hardware.compiler, options=options, fullgraph=True, dynamic=False
            )

    def forward(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Losses]:
        with self.autocast():
            return self.weighed(self.loss, self.weights, images, labels)


def enter_phase(method: Method, phase: Phase) -> None:
    method.eval().requires_grad_(False)
    for module in phase.training:
        module.train()
    for parameter in phase.parameters:
        parameter.requires_grad_(True)


class Step:
    """On one device or under DDP."""

    def __init__(self, phase: Phase, hardware: Hardware) -> None:
        self.hardware, self.parameters, self.after_step = hardware, phase.parameters, phase.after_step
        self.objective, self.optimizer = self.prepare(Objective(phase, hardware), phase)
        self.scaler = torch.amp.GradScaler(hardware.device.type, enabled=hardware.precision == "fp16")
        self.totals: Losses = {}  # each term, summed over steps on the device

    def prepare(self, objective: Objective, phase: Phase) -> tuple[Any, torch.optim.Optimizer]:
        optimizer = make_optimizer(phase)
        for parameter in self.parameters:  # now, so that the first step is like any other
            optimizer.state[parameter][MOMENTUM] = torch.zeros_like(parameter)
        return self.hardware.accelerator.prepare(objective), optimizer

    def __call__(self, images: Tensor, labels: Tensor) -> None:
        loss, terms = self.objective(images, labels)
        self.update(loss)
        if self.after_step:
            self.after_step()
        self.totals = self.totals or {name: torch.zeros_like(term) for name, term in terms.items()}
        torch._foreach_add_([self.totals[name] for name in terms], list(terms.values()))

    def update(self, loss: Tensor) -> None:
        self.hardware.accelerator.backward(self.scaler.scale(loss))
        self.scaler.unscale_(self.optimizer)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()

    def momentum(self) -> list[Tensor]:
        """Whole, for each of the phase's parameters."""
        return [self.optimizer.state[parameter][MOMENTUM] for parameter in self.parameters]

    def set_momentum(self, momentum: Sequence[Tensor]) -> None:
        """Of the first parameters: a later task may train more than the one whose momentum it takes over."""
        for buffer, value in zip(self.momentum(), momentum, strict=False):
            buffer.copy_(value)

    def close(self) -> None:
        del self.objective
        self.hardware.accelerator.free_memory()


@contextmanager
def prepared_step(method: Method, phase: Phase, hardware: Hardware) -> Iterator[Step]:
    """The engine lives for one phase, so between phases the model's weights are plain tensors that may be edited."""
    enter_phase(method, phase)
    kind = Step
    if hardware.deepspeed:
        from .zero import ZeroStep  # DeepSpeed is optional

        kind = ZeroStep
    with closing(kind(phase, hardware)) as step:
        yield step
