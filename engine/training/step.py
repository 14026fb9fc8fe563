"""One training step of a phase: forward, backward and update, on whichever engine, with no wait for the device."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn

from .. import ranks
from ..methods.base import Method
from ..methods.phase import Losses, Phase
from ..models.randomness import rank_share
from ..runtime.candidates import InUse
from ..runtime.hardware import Hardware
from ..storage.checkpoint import OptimizerState
from ..storage.state import on_host, overlay
from .feed import Views
from .forward import PhaseModule
from .optimizer import initialise_state, make_optimizer, moments_of


@contextmanager
def in_phase(method: Method, phase: Phase) -> Iterator[None]:
    """Modules are in the phase's modes, and only what it trains takes gradients."""
    resting = {parameter for parameter in method.parameters() if parameter.requires_grad} - {*phase.trained}
    method.eval().zero_grad()
    for module in phase.training:
        module.train()
    if method.recipe.model.frozen:
        for name, module in cast(nn.Module, method.backbone).named_modules():
            if not (name and any(parameter.requires_grad for parameter in module.parameters())):
                module.training = False  # adapters that the method has added keep their mode
    for parameter in resting:
        parameter.requires_grad_(False)
    try:
        with rank_share(phase.batch_size // phase.optimization.micro_batches // ranks.count()):
            yield
    finally:
        method.eval()
        for parameter in resting:
            parameter.requires_grad_(True)


class Step:
    """On one device or under DDP."""

    def __init__(self, method: Method, phase: Phase, hardware: Hardware, resumed: OptimizerState) -> None:
        self.hardware, self.phase, self.parameters = hardware, phase, phase.trained
        self.names = {parameter: name for name, parameter in method.named_parameters()}
        self.holds_resources = hardware.device.type != "cpu" or hardware.deepspeed or ranks.count() > 1
        self.moments = moments_of(phase.optimization)
        self.scaler = torch.amp.GradScaler(hardware.device.type, enabled=hardware.precision == "fp16")
        self.totals: Losses = {}  # each term, summed over steps on the device
        saved = {
            p: resumed.get(self.names[p]) or resumed.get(position, {}) for position, p in enumerate(self.parameters)
        }
        ages = {parameter: float(state["step"]) for parameter, state in saved.items() if "step" in state}
        self.module, self.optimizer = self.prepare(PhaseModule(phase, hardware, self.scaler.scale), ages)
        for parameter, state in saved.items():
            for name in self.moments:
                # A parameter that has gained rows since the task before keeps the state of its earlier ones.
                if name in state and state[name].ndim == parameter.ndim:
                    whole = torch.zeros_like(parameter)
                    overlay(whole, state[name])
                    self.set_moment(parameter, name, whole)

    def prepare(self, module: PhaseModule, ages: Mapping[Any, float]) -> tuple[Any, torch.optim.Optimizer]:
        optimizer = make_optimizer(self.phase, ages=ages)
        initialise_state(optimizer, self.phase.optimization, [group["params"] for group in optimizer.param_groups])
        if InUse.overlapped_collectives:  # the compiled backward pass averages the gradients itself
            ranks.copy_from_first(parameter.detach() for parameter in self.parameters)
            return module, optimizer
        return self.hardware.accelerator.prepare(module) if self.holds_resources else module, optimizer

    def __call__(self, images: Views, targets: Tensor) -> None:
        loss, terms = self.module(images, targets)
        self.update(loss)
        if self.phase.after_step:
            self.phase.after_step()
        self.forget_gradients()
        self.totals = self.totals or {name: torch.zeros_like(term) for name, term in terms.items()}
        torch._foreach_add_([self.totals[name] for name in terms], list(terms.values()))

    def update(self, loss: Tensor) -> None:
        self.hardware.accelerator.backward(self.scaler.scale(loss))
        self.scaler.unscale_(self.optimizer)
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def forget_gradients(self) -> None:
        self.optimizer.zero_grad()

    def optimizer_state(self) -> OptimizerState:
        """Whole, on the CPU, and the same on every engine."""
        return {self.names[p]: {key: on_host(t) for key, t in self.state_of(p).items()} for p in self.parameters}

    def state_of(self, parameter: Tensor) -> dict[str, Tensor]:
        return self.optimizer.state[parameter]

    def set_moment(self, parameter: Tensor, name: str, value: Tensor) -> None:
        self.optimizer.state[parameter][name].copy_(value)

    def close(self) -> None:
        del self.module
        if self.holds_resources:  # the collection that frees them can take longer than a short phase
            self.hardware.accelerator.free_memory()
