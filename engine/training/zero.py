"""A training step under DeepSpeed's ZeRO, whose optimiser sees flat shards in place of the model's parameters."""

import warnings
from collections.abc import Mapping, Sequence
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
from ..methods.base import Method
from ..methods.phase import Phase
from ..runtime.hardware import Hardware
from ..storage.checkpoint import OptimizerState
from .forward import PhaseModule
from .optimizer import Layers, initialise_state, is_layer, make_optimizer, stepped
from .step import Step

# DeepSpeed would say these in every phase, of plain SGD and of its own hooks.
logger.addFilter(lambda record: "untested optimizer" not in record.getMessage())
warnings.filterwarnings("ignore", "Full backward hook is firing", module="deepspeed")


class ZeroStep(Step):
    def __init__(self, method: Method, phase: Phase, hardware: Hardware, resumed: OptimizerState) -> None:
        self.shards_weights = hardware.zero_stage == 3
        self.attributes = [dict(vars(parameter)) for parameter in phase.trained]
        super().__init__(method, phase, hardware, resumed)

    def prepare(self, module: PhaseModule, ages: Mapping[Any, float]) -> tuple[Any, torch.optim.Optimizer]:
        options, accelerator = self.phase.optimization, self.hardware.accelerator
        # DeepSpeed clips, as only it sees the gradients of all groups and shards at once.
        accelerator.deepspeed_plugin.deepspeed_config["gradient_clipping"] = options.clip_norm or 0
        self.optimizer = optimizer = make_optimizer(self.phase, self.layers, ages, clips=False)
        groups = [[*group["params"]] for group in optimizer.param_groups]
        engine, _ = accelerator.prepare(module, optimizer)
        if self.shards_weights:
            self.shards, owners = engine.optimizer.fp32_partitioned_groups_flat, engine.optimizer.sub_group_to_group_id
        else:
            self.shards, owners = stepped(optimizer), range(len(groups))
        of_group = [[s for i, s in enumerate(self.shards) if owners[i] == group] for group in range(len(groups))]
        initialise_state(optimizer, options, of_group)
        self.shard_of = {p: shards[0] for group, shards in zip(groups, of_group, strict=True) for p in group}
        if not self.shards_weights:
            engine.optimizer._lazy_init_hp_params_optimizer_state()  # it would wait for the first step
        self.gather_weights()
        self.pieces = self.find_pieces() if options.optimizer == "lars" else {}
        return engine, optimizer

    def update(self, loss: Tensor) -> None:
        self.hardware.accelerator.backward(loss)  # which also steps
        self.gather_weights()

    def forget_gradients(self) -> None:
        """DeepSpeed has."""

    def gather_weights(self) -> None:
        """The loss is one graph that needs them all, and so do checkpoints, probes and moving averages."""
        if self.shards_weights:
            parameters: Sequence[Any] = self.parameters
            parameters[0].all_gather_coalesced(parameters).wait()

    def state_of(self, parameter: Tensor) -> dict[str, Tensor]:
        moments = {name: safe_get_full_optimizer_state(parameter, name) for name in self.moments}
        return self.optimizer.state[self.shard_of[parameter]] | moments

    def set_moment(self, parameter: Tensor, name: str, value: Tensor) -> None:
        flat = value.flatten()
        if self.shards_weights:  # where the setter of whole values fails on sizes that do not divide
            shares = F.pad(flat, (0, -len(flat) % ranks.count())).chunk(ranks.count())
            safe_set_local_optimizer_state(parameter, shares[ranks.index()], name)
        else:
            safe_set_full_optimizer_state(parameter, flat, name)

    def find_pieces(self) -> dict[Tensor, tuple[list[slice], Tensor]]:
        """For each shard, where its pieces of weight matrices lie and which parameters they are of.

        Each stage has a layout of its own. Sending every parameter's number through the momentum reveals it.
        """
        (momentum,), vectors = self.moments, self.phase.optimization.lars_vectors
        for number, parameter in enumerate(self.parameters, 1):
            self.set_moment(parameter, momentum, torch.full_like(parameter, number * is_layer(parameter, vectors)))
        pieces = {}
        for shard in self.shards:
            marks = self.optimizer.state[shard][momentum]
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
