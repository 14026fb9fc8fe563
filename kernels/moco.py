"""MoCo's loss over a queue of keys, a tile at a time. The backward pass needs nothing of the queue's size."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .operators import check_inputs, constant, define, working_dtype

SCORES_PER_TILE = {"cpu": 2**18, "cuda": 2**24}  # what fits a core's cache; what fills a GPU


def queue_contrast(queries: Tensor, keys: Tensor, queue: Tensor, *, temperature: float) -> Tensor:
    """InfoNCE as in MoCo (He et al. 2020): the mean cross-entropy of a query picking its key from that and the queue.

    `queue` is (length, width), and its rows have unit length. Only the queries get a gradient.
    """
    check_inputs(("rows", "width"), queries=queries, keys=keys)
    check_inputs(("length", "width"), queue=queue)
    if queue.shape[1] != queries.shape[1]:
        raise ValueError(f"queue must have the queries' width of {queries.shape[1]}, not {queue.shape[1]}")
    if not temperature > 0:
        raise ValueError(f"a temperature must be positive, not {temperature}")
    dtype = working_dtype(queries)
    scaled = F.normalize(queries.to(dtype), dim=1) / temperature
    positive = (scaled * F.normalize(constant(keys).to(dtype), dim=1)).sum(1)
    return F.softplus(_log_sum_exp(scaled, constant(queue))[0] - positive, threshold=50).mean()


def _compute(queries: Tensor, queue: Tensor) -> tuple[Tensor, Tensor]:
    """log sum_j exp(q . k_j), and its gradient, which is the keys' mean under that softmax."""
    peak = queries.new_full((len(queries), 1), -torch.inf)
    total, weighted = torch.zeros_like(peak), queries.new_zeros(queries.shape)
    for keys in queue.split(max(1, SCORES_PER_TILE[queries.device.type] // len(queries))):
        keys = keys.to(queries.dtype)
        scores = torch.mm(queries, keys.T, out=queries.new_empty(0))  # autocast leaves these forms alone
        before, peak = peak, torch.maximum(peak, scores.amax(1, keepdim=True))
        kept, weights = (before - peak).exp_(), scores.sub_(peak).exp_()
        total.mul_(kept).add_(weights.sum(1, keepdim=True))
        weighted.mul_(kept).addmm_(weights, keys)
    return (peak + total.log()).squeeze(1), weighted.div_(total)


def _fake(queries: Tensor, queue: Tensor) -> tuple[Tensor, Tensor]:
    return queries.new_empty(queries.shape[0]), queries.new_empty(queries.shape)


_log_sum_exp = define("queue_log_sum_exp", _compute, _fake, lambda upstream, means: (upstream[:, None] * means,))
