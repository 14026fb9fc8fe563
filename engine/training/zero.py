"""A training step under DeepSpeed's ZeRO, whose optimiser sees flat shards in place of the model's parameters."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from deepspeed.utils import (
    logger,
    safe_get_full_optimizer_state,
    safe_set_full_optimizer_state,
    safe_set_local_optimizer_state,
)
from torch import Tensor

from .. import ranks
from ..methods.base import Phase
from ..runtime.hardware import Hardware
from .optimizer import Layers, make_optimizer, stepped
from .step import MOMENTUM, Objective, Step

# DeepSpeed would say these in every phase, of plain SGD and of its own hooks.
logger.addFilter(lambda record: "untested optimizer" not in record.getMessage())
warnings.filterwarnings("ignore", "Full backward hook is firing", module="deepspeed")


class ZeroStep(Step):
    def __init__(self, phase: Phase, hardware: Hardware) -> None:
        self.shards_weights = hardware.zero_stage == 3
        self.attributes = [dict(vars(parameter)) for parameter in phase.parameters]
        super().__init__(phase, hardware)
        self.gather_weights()
        self.pieces = self.find_pieces() if phase.optimization.optimizer == "lars" else {}

    def prepare(self, objective: Objective, phase: Phase) -> tuple[Any, torch.optim.Optimizer]:
        optimizer = make_optimizer(phase, self.layers)
        engine, _ = self.hardware.accelerator.prepare(objective, optimizer)
        self.shards = engine.optimizer.fp32_partitioned_groups_flat if self.shards_weights else stepped(optimizer)
        for shard in self.shards:
            optimizer.state[shard][MOMENTUM] = torch.zeros_like(shard)
        if not self.shards_weights:
            engine.optimizer._lazy_init_hp_params_optimizer_state()  # it would wait for the first step
        return engine, optimizer

    def update(self, loss: Tensor) -> None:
        self.hardware.accelerator.backward(loss)  # which also steps
        self.gather_weights()

    def gather_weights(self) -> None:
        """The loss is one graph that needs them all, and so do checkpoints, probes and moving averages."""
        if self.shards_weights:
            parameters: Sequence[Any] = self.parameters
            parameters[0].all_gather_coalesced(parameters).wait()

    def momentum(self) -> list[Tensor]:
        return [safe_get_full_optimizer_state(parameter, MOMENTUM) for parameter in self.parameters]

    def set_momentum(self, momentum: Sequence[Tensor]) -> None:
        for parameter, value in zip(self.parameters, momentum, strict=False):
            flat = value.to(parameter.device).flatten()
            if self.shards_weights:  # where the setter of whole values fails on sizes that do not divide
                shares = F.pad(flat, (0, -len(flat) % ranks.count())).chunk(ranks.count())
                safe_set_local_optimizer_state(parameter, shares[ranks.index()], MOMENTUM)
            else:
                safe_set_full_optimizer_state(parameter, flat, MOMENTUM)

    def find_pieces(self) -> dict[Tensor, tuple[list[slice], Tensor]]:
        """For each shard, where its pieces of weight matrices lie and which parameters they are of.

        Each stage has a layout of its own. Sending every parameter's number through the momentum reveals it.
        """
        self.set_momentum([torch.full_like(p, i + 1 if p.ndim > 1 else 0) for i, p in enumerate(self.parameters)])
        pieces = {}
        for shard in self.shards:
            marks = self.optimizer.state[shard][MOMENTUM]
            numbers, sizes = marks.unique_consecutive(return_counts=True)
            stops = sizes.cumsum(0)
            spans = torch.stack([stops - sizes, stops], 1)[numbers > 0].tolist()
            pieces[shard] = [slice(*span) for span in spans], numbers[numbers > 0].long() - 1
            marks.zero_()
        return pieces

    def layers(self, shards: list[Tensor]) -> Layers:
        """This rank's pieces, each with the norms of the whole layer."""
        (shard,) = shards
        assert shard.grad is not None
        spans, owners = self.pieces[shard]
        weights, gradients = [shard[span] for span in spans], [shard.grad[span] for span in spans]
        squares = shard.new_zeros(2, len(self.parameters))
        if spans:
            squares[:, owners] = torch.stack(torch._foreach_norm(weights + gradients)).view(2, -1).square()
        weight_norms, gradient_norms = (ranks.mean(squares) * ranks.count()).sqrt()[:, owners]
        return Layers(weights, gradients, weight_norms, gradient_norms)

    def close(self) -> None:
        """Make the parameters plain again. As DeepSpeed leaves them, they would keep its buffers alive."""
        weights = [parameter.detach().clone() for parameter in self.parameters]
        super().close()
        for parameter, weight, attributes in zip(self.parameters, weights, self.attributes, strict=True):
            parameter.data, parameter.grad, parameter.__dict__ = weight, None, attributes
