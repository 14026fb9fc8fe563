"""mixup (Zhang et al., 2018) and CutMix (Yun et al., 2019), with a share and a box for each image.

Neighbouring images are partners. A batch is shuffled, so they are random ones, and no rank needs another's images.
"""

import numpy as np
import torch
from torch import Tensor

from . import columns
from .view import View

DRAWN = slice(columns.MIXED_SHARE, columns.MIXED_SHARE + 4)  # where the sampler leaves its uniform numbers
BOX = slice(columns.MIXED_BOX, columns.MIXED_BOX + 4)


def shape_draws(rows: np.ndarray, view: View, size: int) -> None:
    """Turn each row's uniform numbers into a share or a box."""
    from scipy.special import betaincinv  # slow to import

    quantile, kind, *place = rows[:, DRAWN].T.astype(np.float64)
    cuts = (kind < 0.5) if view.mixup and view.cutmix else np.full(len(rows), bool(view.cutmix))
    alpha = np.where(cuts, view.cutmix, view.mixup)
    share = betaincinv(alpha, alpha, quantile)
    middle, reach = np.floor(np.stack(place, 1) * size), np.floor(cuts * np.sqrt(share) * size / 2)[:, None]
    rows[:, columns.MIXED_SHARE] = np.where(cuts, 0, share)
    rows[:, BOX] = np.concatenate([middle - reach, middle + reach], 1).clip(0, size)


def of_partners(rows: Tensor) -> Tensor:
    return rows.unflatten(0, (-1, 2)).flip(1).flatten(0, 1)


def mix_images(images: Tensor, parameters: Tensor) -> None:
    """In place, on one view's (images, size, size, 3)."""
    top, left, bottom, right = parameters[:, BOX].T[..., None]
    pixel = torch.arange(images.shape[1], device=images.device)
    in_box = ((top <= pixel) & (pixel < bottom))[:, :, None] & ((left <= pixel) & (pixel < right))[:, None]
    share = torch.where(in_box, 1, parameters[:, columns.MIXED_SHARE, None, None])
    images.lerp_(of_partners(images), share[..., None].to(images.dtype))


def mixed_labels(labels: Tensor, parameters: Tensor, size: int, classes: int) -> Tensor:
    """For one view's images, the share of each class in them: (images, classes)."""
    top, left, bottom, right = parameters[:, BOX].T
    share = parameters[:, columns.MIXED_SHARE] + (bottom - top) * (right - left) / size**2
    own = (labels[:, None] == torch.arange(classes, device=labels.device)).float()
    return own.lerp(of_partners(own), share[:, None])
