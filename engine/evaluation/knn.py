"""Weighted k-nearest-neighbour probes (Marczak et al., A.2). One search serves all 42, in bounded memory."""

from itertools import pairwise, product
from typing import NamedTuple

import torch
from torch import Tensor


class Probe(NamedTuple):
    k: int
    temperature: float | None  # None is Euclidean distance

    def __str__(self) -> str:
        return f"k={self.k} " + ("euclidean" if self.temperature is None else f"cosine T={self.temperature}")


KS = 5, 10, 20, 50, 100, 200
TEMPERATURES = None, 0.02, 0.05, 0.07, 0.1, 0.2, 0.5
PROBES = [Probe(k, temperature) for k, temperature in product(KS, TEMPERATURES)]
FIXED = PROBES.index(Probe(20, 0.07))

SIMILARITIES_PER_BLOCK = {"cpu": 2**24, "cuda": 2**27}
FEWEST_QUERIES_PER_BLOCK = 128  # fewer would spend their time reading the bank


def knn(bank: Tensor, bank_labels: Tensor, queries: Tensor) -> Tensor:
    """The label that each of `PROBES` gives each query, as (probes, queries)."""
    bank, classes = bank.float(), int(bank_labels.max()) + 1
    norms = bank.norm(dim=1).clamp_min(1e-12)
    block = max(FEWEST_QUERIES_PER_BLOCK, SIMILARITIES_PER_BLOCK[bank.device.type] // max(len(bank), 7 * classes))
    dots, scratch = bank.new_empty(2, min(block, len(queries)), len(bank))
    nearest = min(max(KS), len(bank))
    predictions = []
    for part in queries.float().split(block):
        dot, work = torch.mm(part, bank.T, out=dots[: len(part)]), scratch[: len(part)]
        length = part.norm(dim=1, keepdim=True).clamp_min(1e-12)
        # The query's own length does not change who its neighbours are, so it is applied to those alone.
        along, by_cosine = torch.div(dot, norms, out=work).topk(nearest)
        closeness, by_distance = torch.add(norms.square() / -2, dot, out=work).topk(nearest)
        distance = (length.square() - 2 * closeness).clamp_min(0).sqrt()
        weights = [1 / (distance + 1e-5) if t is None else (along / length / t).exp() for t in TEMPERATURES]
        voters = [by_distance if t is None else by_cosine for t in TEMPERATURES]
        predictions.append(vote(torch.stack(weights), bank_labels[torch.stack(voters)], classes))
    return torch.cat(predictions, 1)


def vote(weights: Tensor, labels: Tensor, classes: int) -> Tensor:
    """From (weightings, queries, neighbours), nearest first, the winners for each k and weighting."""
    votes = weights.new_zeros(*weights.shape[:2], classes)
    winners = []
    for start, stop in pairwise((0, *KS)):
        votes.scatter_add_(2, labels[..., start:stop], weights[..., start:stop])
        winners.append(votes.argmax(2))
    return torch.cat(winners)
