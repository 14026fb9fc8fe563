"""The kernel of AutoAugment, RandAugment and Cutout must agree with the CPU on a card before a run relies on it."""

from functools import cache

import numpy as np
import torch

from ..errors import UserError
from ..kernels.augment import Pool, View, draw, render

VIEWS = [View(policy="rand", rand_operations=1, cutout=8), View(policy="svhn", policy_fill=128)]
IMAGES, SIZE = 128, 40
MOST_DIFFERING = 0.01  # of a view's pixels: a rotation or a rounding may fall the other way


@cache
def require_right_policies(device: torch.device) -> None:
    pixels = torch.randint(30, 200, (3 * SIZE**2,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    pool = Pool(pixels, torch.zeros(1, dtype=torch.int64), torch.full((1, 2), SIZE, dtype=torch.int32))
    rows = torch.zeros(IMAGES, dtype=torch.int64)
    table = draw(VIEWS, pool.sizes[rows].numpy(), np.arange(IMAGES), [0], SIZE)

    def rendered(on: torch.device | str) -> torch.Tensor:
        inputs = Pool(*(part.to(on) for part in pool)), rows.to(on), table.to(on)
        return render(*inputs, VIEWS, size=SIZE, mean=(0, 0, 0), std=(1, 1, 1), dtype=torch.float32).cpu()

    agrees = (rendered(device) - rendered("cpu")).abs() < 8 / 255
    if agrees.float().mean((1, 2, 3)).min() < 1 - MOST_DIFFERING:
        raise UserError(
            "on this GPU, AutoAugment, RandAugment and Cutout give other pixels than on the CPU. Please report that. "
            "Until it is fixed, set the view's `policy` to none and its `cutout` to 0."
        )
