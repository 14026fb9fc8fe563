"""The newest embeddings of each of two views, over the global batch."""

import torch
from torch import Tensor, nn

from ...errors import UserError
from ...recipe import Recipe


class Queue(nn.Module):
    only_for_training = True
    rows: Tensor  # (2, length, d)
    position: Tensor

    def __init__(self, rows: Tensor, recipe: Recipe) -> None:
        super().__init__()
        if rows.shape[1] < (batch := recipe.train.batch_size):
            raise UserError(f"method.queue={rows.shape[1]} must hold at least one batch of train.batch_size={batch}")
        self.register_buffer("rows", rows, persistent=False)
        self.register_buffer("position", torch.zeros((), dtype=torch.int64), persistent=False)

    @torch.no_grad()
    def push(self, views: Tensor) -> None:
        """(2, batch, d) take the place of the oldest rows."""
        length, batch = self.rows.shape[1], views.shape[1]
        self.rows.index_copy_(1, (self.position + torch.arange(batch, device=views.device)) % length, views)
        self.position.copy_((self.position + batch) % length)
