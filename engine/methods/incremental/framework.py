"""Murata, Ito and Ohara's framework (2022), around any class-incremental baseline.

The two-stream gates and the attention loss are reconstructed from the paper's supplement; see docs/methods.md.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from ...errors import UserError
from ...models.mlp import MLP, PROJECTORS, simsiam_predictor
from ...models.resnet import Encoding
from ...recipe import Framework
from ..base import Losses, Method, Phase, Scorer, Task
from ..losses import cosine_to_other_view, mean_cosine
from .baseline import Baseline


class SimSiamBranch(nn.Module):
    def __init__(self, feature_width: int, width: int) -> None:
        super().__init__()
        self.projector = MLP(feature_width, replace(PROJECTORS["simsiam"], hidden=width, output=width, depth=1))
        self.predictor = simsiam_predictor(width)

    def forward(self, features: Tensor) -> Tensor:
        p = self.projector(features, views=2)
        return -cosine_to_other_view(self.predictor(p, views=2), p)


class WithFramework(Method):
    classifies = True

    def __init__(self, baseline: Baseline, framework: Framework) -> None:
        super().__init__(baseline.recipe, baseline.plan)
        self.baseline, self.backbone, self.framework = baseline, baseline.backbone, framework
        width = framework.projector_width or 32 * self.recipe.model.width
        self.simsiam = SimSiamBranch(self.backbone.feature_width, width) if framework.alpha < 1 else None

    def phases(self, task: Task) -> Iterator[Phase]:
        for index, phase in enumerate(self.baseline.phases(task)):
            is_main = getattr(phase.loss, "__func__", None) is Baseline.loss
            if index == 0 and (not is_main or phase.replays or phase.targets):
                raise UserError(
                    f"the framework extends Baseline's loss, and {self.options.name} trains with its own: set "
                    "framework=null, or give the terms in `classification` and `retention`"
                )
            yield self.extend(phase, task) if is_main else phase

    def extend(self, phase: Phase, task: Task) -> Phase:
        """L = beta_cls ((1 - alpha) L_ssl + alpha L_cls) + beta_kdl (L_kdl + L_attn) + L_other."""
        alpha = self.framework.alpha
        beta_cls, beta_kdl = self.baseline.betas(task)
        loss_weights = {
            **phase.loss_weights,
            "classification": beta_cls * alpha,
            "simsiam": beta_cls * (1 - alpha),
            "attention_source": beta_kdl * self.framework.attention_source,
            "attention_new": beta_kdl * self.framework.attention_new,
            "attention_old": beta_kdl * self.framework.attention_old,
        }
        phase = replace(phase, loss=self.loss, loss_weights=loss_weights)
        if self.simsiam is None:
            return phase
        # SimSiam does not reach these, so they are given back what alpha took.
        supervised = [p for module in (*self.backbone.gates, self.baseline.head) for p in module.parameters()]
        return replace(
            phase,
            views=[*phase.views, *[self.recipe.views[self.framework.view]] * 2],
            parameters=[*phase.parameters, *self.simsiam.parameters()],
            training=[*phase.training, self.simsiam],
            gradient_scale=dict.fromkeys(supervised, 1 / alpha),
        )

    def loss(self, images: Tensor, labels: Tensor) -> Losses:
        student, teacher = self.baseline.passes(images, ssl_rows=0 if self.simsiam is None else 2 * len(labels))
        terms = self.baseline.terms(student, teacher, labels)
        if self.simsiam is not None:
            terms["simsiam"] = self.simsiam(student.encoding.ssl_features)
        if teacher is not None:
            terms.update(self.attention(student.encoding, teacher.encoding))
        return terms

    def attention(self, student: Encoding, teacher: Encoding) -> Losses:
        """Holds each gate's input still, and the gate itself at both models' inputs."""
        gates = zip(self.backbone.gates, self.baseline.teacher_backbone.gates, strict=True)
        per_block = []
        for (gate, gate_bar), z, z_bar in zip(gates, student.sources, teacher.sources, strict=True):
            inputs = torch.stack([z.detach(), z_bar])
            pairs = [(z, z_bar), *zip(gate(inputs), gate_bar(inputs), strict=True)]
            per_block.append(torch.stack([1 - mean_cosine(a, b) for a, b in pairs]))
        source, new, old = torch.stack(per_block).mean(0)
        return {"attention_source": source, "attention_new": new, "attention_old": old}

    def remembered(self) -> np.ndarray:
        return self.baseline.remembered()

    def remember(self, samples: np.ndarray, labels: np.ndarray) -> None:
        self.baseline.remember(samples, labels)

    def classifiers(self) -> dict[str, Scorer]:
        return self.baseline.classifiers()

    def scorers(self, task: Task) -> dict[str, Scorer]:
        return self.baseline.scorers(task)

    def weights(self) -> dict[str, Tensor]:
        return self.baseline.weights() | ({} if self.simsiam is None else self.simsiam.state_dict(prefix="simsiam."))
