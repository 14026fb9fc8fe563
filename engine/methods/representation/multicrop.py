"""Multi-crop (Caron et al., 2020): small views beside the two large ones, all from one decoded image."""

from dataclasses import replace
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from ...errors import UserError
from ...recipe import ImageSize
from ..phase import Losses, Phase
from ..task import Task
from .objective import Objective, ObjectiveOptions

SMALL_AREAS = {"crop": "resized", "min_area": 0.05, "max_area": 0.14}


class MultiCropOptions(ObjectiveOptions):
    small_crops: Annotated[int, Field(ge=1, le=32)] | None = None
    """How many small views join the two large ones. They are `views.small`, or else the first view with SwAV's areas of
    0.05 to 0.14."""
    small_size: ImageSize | None = None
    """Their side in pixels. Null is 3/7 of `data.image_size`, so 96 at 224."""


class MultiCrop(Objective):
    """Its `objective` gets the small views' projections after the large ones'. Strategies see only the large."""

    options: MultiCropOptions

    def main_phase(self, task: Task) -> Phase:
        phase, count, large = super().main_phase(task), self.options.small_crops, self.recipe.data.image_size
        if not count:
            return phase
        size = self.options.small_size or round(3 / 7 * large)
        if size >= large:
            raise UserError(f"method.small_size={size} must be less than data.image_size={large}")
        view = self.recipe.views.get("small") or replace(phase.views[0], **SMALL_AREAS)  # type: ignore[arg-type]
        sizes = [large, large, *[size] * count]
        return replace(phase, views=[*phase.views, *[view] * count], sizes=sizes, loss=self.multi_crop_loss)

    def multi_crop_loss(self, images: Any, labels: Tensor) -> Losses:
        (large, small), count = images, len(images[1]) // len(labels)
        of_large = self.unless_shared(self.encode, large)[1]
        of_small = self.projector(self.backbone(small, views=count).features, views=count)
        return self.objective(large, torch.cat([of_large, of_small]), labels)
