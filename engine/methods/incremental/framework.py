"""Murata, Ito and Ohara's framework (2022), around any class-incremental baseline.

The two-stream gates and the attention loss are reconstructed from the paper's supplement; see docs/methods.md.
"""

from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn

from ...errors import UserError
from ...models.mlp import MLP, PROJECTORS, simsiam_predictor
from ...recipe import Framework
from ..base import Wrapper
from ..losses import cosine_to_other_view, mean_cosine
from ..phase import Losses, Phase
from ..task import Task
from .baseline import Baseline, Pass
from .gates import GatedOutput, GatedResNet


class SimSiamBranch(nn.Module):
    def __init__(self, feature_width: int, width: int) -> None:
        super().__init__()
        self.projector = MLP(feature_width, replace(PROJECTORS["simsiam"], hidden=width, output=width, depth=1))
        self.predictor = simsiam_predictor(width)

    def forward(self, features: Tensor) -> Tensor:
        p = self.projector(features, views=2)
        return -cosine_to_other_view(self.predictor(p, views=2), p)


class MurataFramework(Wrapper):
    """L = beta_cls ((1 - alpha) L_ssl + alpha L_cls) + beta_kdl (L_kdl + L_attn) + L_other."""

    def __init__(self, method: Baseline, options: Framework) -> None:
        super().__init__()
        if method.refuses_framework:
            raise UserError(
                f"the framework cannot wrap {method.options.name}, because it {method.refuses_framework}: set "
                "framework=null"
            )
        self.options = options
        width = options.projector_width or 32 * method.recipe.model.width
        self.simsiam = SimSiamBranch(method.backbone.feature_width, width) if options.alpha < 1 else None
        if not method.distills:
            method.add_teacher()  # for the attention loss

    def extend(self, method: Baseline, phase: Phase, task: Task) -> Phase:
        if phase.replays or phase.order is not None or phase.sizes or phase.second_loss:
            raise UserError(
                f"the framework extends a phase with one batch of one size and one loss, and {method.options.name} has "
                "more: set framework=null"
            )
        alpha = self.options.alpha
        beta_cls, beta_kdl = method.betas(task)
        loss_weights = {
            **phase.loss_weights,
            "classification": phase.loss_weights.get("classification", 1) * alpha,
            "simsiam": beta_cls * (1 - alpha),
            "attention_source": beta_kdl * self.options.attention_source,
            "attention_new": beta_kdl * self.options.attention_new,
            "attention_old": beta_kdl * self.options.attention_old,
        }
        if self.simsiam is None:
            return replace(phase, loss_weights=loss_weights)
        # SimSiam does not reach these, so they are given back what alpha took.
        supervised = [p for module in (*gates_of(method.backbone), method.head) for p in module.parameters()]
        return replace(
            phase,
            views=[*phase.views, *[method.recipe.views[self.options.view]] * 2],
            parameters=[*phase.parameters, *self.simsiam.parameters()],
            training=[*phase.training, self.simsiam],
            loss_weights=loss_weights,
            gradient_scale={**phase.gradient_scale, **{p: phase.gradient_scale.get(p, 1) / alpha for p in supervised}},
        )

    def terms(self, method: Baseline, images: Tensor, targets: Tensor) -> tuple[Tensor, tuple, Losses]:
        ssl_rows = 0 if self.simsiam is None else 2 * len(targets)
        encoding = cast(GatedResNet, method.backbone)(images, ssl_rows=ssl_rows)
        supervised = images[: len(images) - ssl_rows]
        student, teacher = method.passes(supervised, encoding)
        terms = {} if self.simsiam is None else {"simsiam": self.simsiam(encoding.ssl_features)}
        if teacher is not None:
            terms.update(attention(method, student, teacher))
        return supervised, (student, teacher), terms


def gates_of(backbone: object) -> list:
    return cast(GatedResNet, backbone).gates


def attention(method: Baseline, student: Pass, teacher: Pass) -> Losses:
    """Holds each gate's input still, and the gate itself at both models' inputs."""
    sources = [cast(GatedOutput, one.encoding).sources for one in (student, teacher)]
    blocks = zip(gates_of(method.backbone), gates_of(method.teacher_backbone), *sources, strict=True)
    per_block = []
    for gate, gate_bar, z, z_bar in blocks:
        inputs = torch.stack([z.detach(), z_bar])
        pairs = [(z, z_bar), *zip(gate(inputs), gate_bar(inputs), strict=True)]
        per_block.append(torch.stack([1 - mean_cosine(a, b) for a, b in pairs]))
    source, new, old = torch.stack(per_block).mean(0)
    return {"attention_source": source, "attention_new": new, "attention_old": old}
