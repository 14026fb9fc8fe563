"""SimCLR (Chen et al., 2020) and SupCon (Khosla et al., 2020)."""

from dataclasses import replace

from pydantic import PositiveFloat
from torch import Tensor

from ...kernels import contrastive_distill, supcon
from ...models.mlp import Layout
from ...models.randomness import global_rows
from ...ranks import over_all_pairs
from ..phase import Losses
from .objective import Distillable, ObjectiveOptions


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
        """For this rank's images. Those of the global batch are positives where these are equal."""
        return labels

    def objective(self, images: Tensor, z: Tensor, labels: Tensor) -> Losses:
        identities = self.identities(labels).repeat(2)
        return {"contrastive": over_all_pairs(supcon, z, identities, temperature=self.options.temperature)}

    def distill(self, p: Tensor, z_bar: Tensor) -> Tensor:
        return over_all_pairs(contrastive_distill, p, z_bar, temperature=self.options.temperature)


class SimCLR(SupCon):
    def identities(self, labels: Tensor) -> Tensor:
        return global_rows(labels)
