"""A phase's forward pass, from a batch to the one scalar whose gradient the optimiser steps on."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import ranks
from ..methods.phase import Loss, Losses, Phase
from ..runtime.candidates import InUse
from ..runtime.hardware import Hardware
from .feed import Batch, Views


def inductor_options() -> dict[str, Any]:
    options: dict[str, Any] = {
        "triton.mix_order_reduction": False,  # in torch 2.11 it fails an assertion on some wide projectors
        "fallback_random": True,  # the same draws as without compiling
    }
    if ranks.count() > 1:
        # Inductor does not know that our collectives must keep their order, and pads by each rank's own timings.
        options |= {"reorder_for_peak_memory": False, "shape_padding": False}
    if InUse.overlapped_collectives:
        from .collectives import OverlapCollectives  # late, as Inductor is slow to import

        options["post_grad_custom_post_pass"] = OverlapCollectives.of_ranks()
    if InUse.merged_launches:
        options |= {"combo_kernels": True, "combo_kernel_allow_mixed_sizes": 2}
    return options


def weighed(loss: Loss, weights: Losses, images: Views, targets: Tensor) -> tuple[Tensor, Losses]:
    """The loss to differentiate and, for the log, its unweighted terms."""
    terms = {name: term.float() for name, term in loss(images, targets).items()}
    total = torch.stack([weights.get(name, 1) * term for name, term in terms.items()]).sum()
    return total, {name: term.detach() for name, term in {**terms, "loss": total}.items()}


def compiled(backend: str | Callable[..., Any]) -> Callable[[Loss, Losses, Views, Tensor], tuple[Tensor, Losses]]:
    options = inductor_options() if backend == "inductor" else None
    return torch.compile(weighed, backend=backend, options=options, fullgraph=True, dynamic=False)


def weight_tensors(phase: Phase, device: torch.device) -> Losses:
    """As tensors, other loss weights need no other compiled graph."""
    return {name: torch.tensor(float(weight), device=device) for name, weight in phase.loss_weights.items()}


def micro_batches(images: Views, targets: Tensor, count: int) -> Iterator[Batch]:
    """Within each view, the feed has put each micro-batch's rows together."""
    if count == 1:
        yield images, targets
        return
    rows = len(targets) // count
    for part in range(count):
        stacks = [
            torch.cat(stack.split(rows)[part::count]) for stack in (images if isinstance(images, tuple) else [images])
        ]
        yield tuple(stacks) if isinstance(images, tuple) else stacks[0], targets.split(rows)[part]


class PhaseModule(nn.Module):
    """A phase as DDP and DeepSpeed see it: the parameters that it trains, and a forward pass."""

    def __init__(self, phase: Phase, hardware: Hardware, scaled: Callable[[Tensor], Tensor]) -> None:
        """`scaled` applies fp16's loss scale."""
        super().__init__()
        self.trained = nn.ParameterList(phase.trained)
        self.phase, self.autocast, self.scaled = phase, hardware.autocast, scaled
        self.weights = weight_tensors(phase, hardware.device)
        self.weighed = compiled(hardware.compiler) if hardware.compiler else weighed

    def forward(self, images: Views, targets: Tensor) -> tuple[Tensor, Losses]:
        phase = self.phase
        if phase.optimization.micro_batches == 1 and phase.second_loss is None:
            return self.evaluate(phase.loss, images, targets)
        gradients, terms = self.differentiate(phase.loss, images, targets)
        if phase.second_loss and phase.combine:
            others, other_terms = self.differentiate(phase.second_loss, images, targets)
            combined = phase.combine(*(ranks.mean(flat(one)) for one in (gradients, others)))
            gradients = [part.view(p.shape) for p, part in zip(self.trained, combined.split(self.sizes()), strict=True)]
            terms = other_terms | terms
        # A stand-in loss with that gradient, so that every engine takes its usual single backward pass.
        return torch.stack([(p * g).sum() for p, g in zip(self.trained, gradients, strict=True)]).sum(), terms

    def evaluate(self, loss: Loss, images: Views, targets: Tensor) -> tuple[Tensor, Losses]:
        with self.autocast():
            return self.weighed(loss, self.weights, images, targets)

    def differentiate(self, loss: Loss, images: Views, targets: Tensor) -> tuple[list[Tensor], Losses]:
        """The gradient and the terms on this rank's share, as means over the micro-batches."""
        count, parameters = self.phase.optimization.micro_batches, [*self.trained]
        gradients: list[Tensor] = [torch.zeros_like(parameter) for parameter in parameters]
        means: Losses = {}
        for batch in micro_batches(images, targets, count):
            total, terms = self.evaluate(loss, *batch)
            torch._foreach_add_(gradients, torch.autograd.grad(self.scaled(total), parameters, materialize_grads=True))
            means = {name: means.get(name, 0) + term / count for name, term in terms.items()}
        torch._foreach_div_(gradients, self.scaled(total.new_full((), count)))
        return gradients, means

    def sizes(self) -> list[int]:
        return [parameter.numel() for parameter in self.trained]


def flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])
