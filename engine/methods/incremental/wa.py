"""Weight aligning (Zhao et al., 2020), as PyCIL computes it."""

from collections.abc import Iterator

import torch

from ...models.heads import LinearHead
from ..phase import Phase
from ..task import Task
from .il import ILBaseline


@torch.no_grad()
def align_weights(head: LinearHead, new: range) -> None:
    """Give the new classes' rows the mean length of the old ones. The biases stay as they are."""
    if new.start > 0:
        old_rows, new_rows = head.weight.values[: new.start], head.weight.values[new.start : new.stop]
        new_rows *= old_rows.norm(dim=1).mean() / new_rows.norm(dim=1).mean()


class WA(ILBaseline):
    """The new classes have most of the images, so their rows grow longer. They are scaled back after each task."""

    head: LinearHead
    begins_as = "replay"
    revisits_classes = False
    takes_mixed_labels = True

    def phases(self, task: Task) -> Iterator[Phase]:
        yield from super().phases(task)
        align_weights(self.head, task.classes)
