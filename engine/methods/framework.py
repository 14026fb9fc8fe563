"""Murata, Ito and Ohara's framework (2022), around any class-incremental baseline.

The two-stream gates and the attention loss are reconstructed from the paper's supplement; see docs/methods.md.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..models.resnet import Encoding
from ..models.simsiam import SimSiam, mean_cosine
from ..recipe import Framework
from .base import Losses, Method, Phase, Scorer, Task
from .baseline import Baseline


class WithFramework(Method):
    def __init__(self, baseline: Baseline, options: Framework) -> None:
        super().__init__()
        self.baseline, self.backbone, self.options = baseline, baseline.backbone, options
        width = options.projector_width or 32 * baseline.recipe.model.width
        self.simsiam = SimSiam(self.backbone.feature_width, width) if options.alpha < 1 else None

    def phases(self, task: Task) -> Iterator[Phase]:
        for phase in self.baseline.phases(task):
            yield self.extend(phase, task) if phase.loss == self.baseline.loss else phase

    def extend(self, phase: Phase, task: Task) -> Phase:
        """L = beta_cls ((1 - alpha) L_ssl + alpha L_cls) + beta_kdl (L_kdl + L_attn) + L_other."""
        alpha = self.options.alpha
        beta_cls, beta_kdl = self.baseline.betas(task)
        loss_weights = {
            **phase.loss_weights,
            "classification": beta_cls * alpha,
            "simsiam": beta_cls * (1 - alpha),
            "attention_source": beta_kdl * self.options.attention_source,
            "attention_new": beta_kdl * self.options.attention_new,
            "attention_old": beta_kdl * self.options.attention_old,
        }
        phase = replace(phase, loss=self.loss, loss_weights=loss_weights)
        if self.simsiam is None:
            return phase
        # SimSiam does not reach these, so they are given back what alpha took.
        supervised = [p for module in (*self.backbone.gates, self.baseline.head) for p in module.parameters()]
        return replace(
            phase,
            views=[*phase.views, *[self.baseline.recipe.views[self.options.view]] * 2],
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

    def scorers(self, task: Task) -> dict[str, Scorer]:
        return self.baseline.scorers(task)

    def weights(self) -> dict[str, Tensor]:
        return self.baseline.weights() | ({} if self.simsiam is None else self.simsiam.state_dict(prefix="simsiam."))
