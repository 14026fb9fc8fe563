"""Weighted k-nearest-neighbour probes (Marczak et al., A.2). One search serves all 42, in bounded memory."""

from collections.abc import Sequence
from itertools import pairwise, product
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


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


class Neighbours(NamedTuple):
    """Nearest first: (weightings, queries, neighbours)."""

    weights: Tensor
    labels: Tensor


def knn(bank: Tensor, bank_labels: Tensor, queries: Tensor, tasks: Sequence[tuple[Tensor, Tensor]] = ()) -> Tensor:
    """The label that each of `PROBES` gives each query, as (probes, queries).

    `tasks` are pairs of rows of the bank and of the queries, no query in two. With them the result is (2, probes,
    queries): the second searches only the bank of a query's own task, in the same products.
    """
    bank, classes = bank.float(), int(bank_labels.max()) + 1
    norms = bank.norm(dim=1).clamp_min(1e-12)
    block = max(FEWEST_QUERIES_PER_BLOCK, SIMILARITIES_PER_BLOCK[bank.device.type] // max(len(bank), 7 * classes))
    dots, scratch = bank.new_empty(2, min(block, len(queries)), len(bank))
    task_of = torch.zeros(len(queries), dtype=torch.int64, device=bank.device)
    for task, (_, rows) in enumerate(tasks):
        task_of[rows] = task
    # Shorter banks are filled up with row -1.
    banks = pad_sequence([rows for rows, _ in tasks], batch_first=True, padding_value=-1) if tasks else None
    predictions = []
    for part, own_tasks in zip(queries.float().split(block), task_of.split(block), strict=True):
        dot, length = torch.mm(part, bank.T, out=dots[: len(part)]), part.norm(dim=1, keepdim=True).clamp_min(1e-12)
        found = [nearest(dot, length, norms, bank_labels.expand_as(dot), scratch[: len(part)])]
        if banks is not None:
            rows = banks[own_tasks]
            own = dot.gather(1, rows.clamp_min(0)).masked_fill_(rows < 0, -torch.inf)
            found.append(nearest(own, length, norms[rows], bank_labels[rows], torch.empty_like(own)))
        predictions.append(torch.stack([vote(*neighbours, classes) for neighbours in found]))
    joined = torch.cat(predictions, 2)
    return joined if tasks else joined[0]


def nearest(dot: Tensor, length: Tensor, norms: Tensor, labels: Tensor, work: Tensor) -> Neighbours:
    """From queries' products with candidates, their own lengths, and the candidates' lengths and labels."""
    count = min(max(KS), dot.shape[1])
    # The query's own length does not change who its neighbours are, so it is applied to those alone.
    along, by_cosine = torch.div(dot, norms, out=work).topk(count)
    closeness, by_distance = torch.add(norms.square() / -2, dot, out=work).topk(count)
    distance = (length.square() - 2 * closeness).clamp_min(0).sqrt()
    weights = [1 / (distance + 1e-5) if t is None else (along / length / t).exp() for t in TEMPERATURES]
    of_cosine, of_distance = labels.gather(1, by_cosine), labels.gather(1, by_distance)
    return Neighbours(
        torch.stack(weights), torch.stack([of_distance if t is None else of_cosine for t in TEMPERATURES])
    )


def vote(weights: Tensor, labels: Tensor, classes: int) -> Tensor:
    """From (weightings, queries, neighbours), nearest first, the winners for each k and weighting."""
    votes = weights.new_zeros(*weights.shape[:2], classes)
    winners = []
    for start, stop in pairwise((0, *KS)):
        votes.scatter_add_(2, labels[..., start:stop], weights[..., start:stop])
        winners.append(votes.argmax(2))
    return torch.cat(winners)
