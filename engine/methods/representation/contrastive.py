"""SimCLR (Chen et al., 2020) and SupCon (Khosla et al., 2020)."""

from dataclasses import replace

import torch
from pydantic import PositiveFloat
from torch import Tensor

from ...kernels import contrastive_distill, supcon
from ...models.mlp import Layout
from ...ranks import whole_batch
from ..phase import Losses
from .objective import Distillable, ObjectiveOptions, whole_views


class SupCon(Distillable):
    class Options(ObjectiveOptions):
        temperature: PositiveFloat = 0.2
        """Divides the cosines."""

    options: Options
    default_projector = "simclr"

    def projector_layout(self) -> Layout | None:
        layout = super().projector_layout()
        # t-ReX's projector is half as wide at its end when no classifier follows.
        return (
            replace(layout, output=layout.output // 2) if layout and self.options.projector.kind == "trex" else layout
        )

    def identities(self, labels: Tensor) -> Tensor:
        """Images of the global batch are positives where these are equal."""
        return labels

    def objective(self, images: Tensor, z: Tensor, labels: Tensor) -> Losses:
        identities = self.identities(whole_batch(labels)).repeat(2)
        return {"contrastive": supcon(torch.cat(whole_views(z)), identities, temperature=self.options.temperature)}

    def distill(self, p: Tensor, z_bar: Tensor) -> Tensor:
        return contrastive_distill(whole_batch(p), whole_batch(z_bar), temperature=self.options.temperature)


class SimCLR(SupCon):
    def identities(self, labels: Tensor) -> Tensor:
        return torch.arange(len(labels), device=labels.device)
