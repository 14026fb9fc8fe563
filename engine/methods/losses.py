"""Small losses that several methods use. The large ones are fused, in `onward.kernels`."""

import torch.nn.functional as F
from torch import Tensor

from ..models.heads import among


def mean_cosine(a: Tensor, b: Tensor) -> Tensor:
    return (F.normalize(a.float(), dim=1) * F.normalize(b.float(), dim=1)).sum(1).mean()


def cosine_to_other_view(predictions: Tensor, targets: Tensor) -> Tensor:
    """For two stacked views, with no gradient into the targets: the heart of SimSiam and BYOL."""
    return mean_cosine(predictions, targets.detach().roll(len(targets) // 2, 0))


def soft_cross_entropy(student: Tensor, teacher: Tensor, classes: Tensor, temperature: float) -> Tensor:
    """Hinton's distillation among the masked classes, with no factor of T^2."""
    return F.cross_entropy(among(student / temperature, classes), among(teacher / temperature, classes).softmax(1))
