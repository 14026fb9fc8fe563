"""The pairwise losses in blocked torch, on tiles that fit in a core's cache.

Matrix products use their `out=` and in-place forms, which autocast leaves alone.
"""

import math

import torch
from torch import Tensor

from .operators import NORM_FLOOR, working_dtype
from .pairwise import Problem, Target

TILE_ROWS = 512
KEPT_TILES = 16  # so many (1 MB each) are kept between the sweeps, so that a usual batch is multiplied once
MASKED = -1e30  # a score that no softmax notices; finite, so that 0 times it is 0


class Softmax:
    """The softmaxes along the rows and the columns of `queries @ keys.T / temperature`, seen a tile at a time.

    Scores are in bits, since `exp2` stays fast where `exp` takes a slow path for underflow. Without `keys`, the
    matrix is symmetric: it loses its diagonal, and only the tiles of its upper triangle are visited.
    """

    def __init__(self, queries: Tensor, temperature: float, keys: Tensor | None = None) -> None:
        self.symmetric = keys is None
        self.queries = queries * (math.log2(math.e) / temperature)
        self.keys = queries if keys is None else keys
        count = len(queries)
        blocks = [slice(start, start + TILE_ROWS) for start in range(0, count, TILE_ROWS)]
        self.tiles = [(rows, columns) for i, rows in enumerate(blocks) for columns in blocks[i * self.symmetric :]]

        self.row_lse = queries.new_full((count,), -math.inf)
        self.column_lse = self.row_lse if self.symmetric else self.row_lse.clone()
        self.kept: dict[int, Tensor] = {}
        for tile, (rows, columns) in enumerate(self.tiles):
            scores = self.scores(tile)
            _add_to_lse(self.row_lse[rows], scores, dim=1)
            if not self.symmetric or rows != columns:
                _add_to_lse(self.column_lse[columns], scores, dim=0)
            if tile < KEPT_TILES:
                self.kept[tile] = scores

    def scores(self, tile: int) -> Tensor:
        if tile in self.kept:
            return self.kept.pop(tile)
        rows, columns = self.tiles[tile]
        scores = torch.mm(self.queries[rows], self.keys[columns].T, out=self.keys.new_empty(0))
        return scores.fill_diagonal_(MASKED) if self.symmetric and rows == columns else scores

    def both_ways(self, tile: int, scores: Tensor) -> Tensor:
        """P_ij + P_ji, in place of the scores."""
        rows, columns = self.tiles[tile]
        along_rows = (scores - self.row_lse[rows, None]).exp2_()
        return scores.sub_(self.column_lse[columns]).exp2_().add_(along_rows)

    def keep_rows(self, active: Tensor) -> Tensor:
        """Make the other rows' probabilities 0, and return the sum of the active rows' log-sum-exp."""
        total = self.row_lse.where(active, 0).sum()
        self.row_lse.masked_fill_(~active, math.inf)
        return total


def _add_to_lse(lse: Tensor, scores: Tensor, dim: int) -> None:
    peak = scores.amax(dim, keepdim=True)
    torch.logaddexp2(lse, (scores - peak).exp2_().sum(dim).log2_().add_(peak.squeeze(dim)), out=lse)


def _unit_rows(x: Tensor, problem: Problem) -> tuple[Tensor, Tensor]:
    x = x.to(working_dtype(problem.student)).contiguous()
    norm = torch.linalg.vector_norm(x, dim=1, keepdim=True)
    inverse_norm = norm.clamp_min(NORM_FLOOR).reciprocal_().masked_fill_(norm == 0, problem.zero_row_scale)
    return x * inverse_norm, inverse_norm


def _pull_of_labels(units: Tensor, labels: Tensor, anchors: Tensor | None) -> tuple[Tensor, Tensor]:
    """sum_j (T_ij + T_ji) u_j from sums over classes, with no need of tiles, and the rows that have a target."""
    _, classes, sizes = labels.unique(return_inverse=True, return_counts=True)
    partners = sizes[classes] - 1
    active = partners > 0 if anchors is None else (partners > 0) & anchors
    share = (active.to(units.dtype) / partners.clamp_min(1))[:, None]

    def sum_of_partners(x: Tensor) -> Tensor:
        return x.new_zeros(len(sizes), x.shape[1]).index_add_(0, classes, x).index_select(0, classes).sub_(x)

    pull = sum_of_partners(units).mul_(share)
    return pull.mul_(2) if anchors is None else pull.add_(sum_of_partners(units * share)), active


def loss_and_gradient(problem: Problem) -> tuple[Tensor, Tensor]:
    """Every rank works through the whole batch: the symmetry already halves the work, and CPU ranks are few."""
    units, inverse_norm = _unit_rows(problem.student, problem)
    teacher_units = None if problem.teacher is None else _unit_rows(problem.teacher, problem)[0]
    softmax = Softmax(units, problem.temperature, teacher_units if problem.target == Target.DIAGONAL else None)
    count = len(units)

    # The summed loss is `bits` - sum_ij T_ij score_ij, and `pull` is sum_j (T_ij + T_ji) k_j.
    teacher = None
    if problem.labels is not None:
        pull, active = _pull_of_labels(units, problem.labels, problem.anchors)
        bits = softmax.keep_rows(active)
    elif problem.target == Target.DIAGONAL:
        pull = 2 * softmax.keys
        bits = (softmax.row_lse.sum() + softmax.column_lse.sum()) / 2
    else:
        assert teacher_units is not None
        teacher = Softmax(teacher_units, problem.teacher_temperature) if count > 1 else None
        pull = torch.zeros_like(units)  # the teacher's is found tile by tile
        bits = softmax.keep_rows(torch.tensor(count > 1))
    bits -= (softmax.queries * pull).sum() / 2

    gradient = pull.neg_()
    for tile, (rows, columns) in enumerate(softmax.tiles if problem.with_gradient or teacher else ()):
        scores = softmax.scores(tile)
        if teacher:
            targets = teacher.both_ways(tile, teacher.scores(tile))
            bits -= (targets * scores).sum() / (2 if rows == columns else 1)
        if problem.with_gradient:
            weights = softmax.both_ways(tile, scores)
            if teacher:
                weights -= targets
            gradient[rows].addmm_(weights, softmax.keys[columns])
            if softmax.symmetric and rows != columns:
                gradient[columns].addmm_(weights.T, units[rows])

    loss = bits * (math.log(2) / count)
    if not problem.with_gradient:
        return loss, units.new_empty(0)
    gradient.addcmul_(units, (gradient * units).sum(1, keepdim=True), value=-1)  # back through the normalisation
    return loss, gradient[problem.rows] * (inverse_norm[problem.rows] * problem.gradient_scale)
