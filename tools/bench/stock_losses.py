"""The losses in plain PyTorch, written to be fast: the baselines of `onward bench`."""

import torch
import torch.nn.functional as F
from torch import Tensor


def _scores(z: Tensor, temperature: float) -> Tensor:
    z = F.normalize(z, dim=1)
    itself = torch.eye(len(z), dtype=torch.bool, device=z.device)
    return ((z / temperature) @ z.T).masked_fill(itself, -1e4)


def supcon(z: Tensor, labels: Tensor, *, temperature: float, anchors: Tensor | None = None) -> Tensor:
    log_p = F.log_softmax(_scores(z, temperature), dim=1)
    positive = (labels[:, None] == labels) & ~torch.eye(len(z), dtype=torch.bool, device=z.device)
    partners = positive.sum(1, dtype=torch.float32).clamp_min(1)
    per_row = -log_p.where(positive, 0).sum(1) / partners
    return (per_row if anchors is None else per_row * anchors).mean()


def relation_distill(
    student: Tensor, teacher: Tensor, *, student_temperature: float, teacher_temperature: float
) -> Tensor:
    target = F.softmax(_scores(teacher, teacher_temperature), dim=1)
    return -(target * F.log_softmax(_scores(student, student_temperature), dim=1)).sum(1).mean()


def contrastive_distill(student: Tensor, teacher: Tensor, *, temperature: float) -> Tensor:
    scores = (F.normalize(student, dim=1) / temperature) @ F.normalize(teacher, dim=1).T
    diagonal = torch.arange(len(student), device=student.device)
    return (F.cross_entropy(scores, diagonal) + F.cross_entropy(scores.T, diagonal)) / 2


def pod_spatial(student: Tensor, teacher: Tensor) -> Tensor:
    def pooled(maps: Tensor) -> Tensor:
        squares = maps.float().square()
        return F.normalize(torch.cat([squares.sum(3).flatten(1), squares.sum(2).flatten(1)], dim=1), dim=1)

    return torch.linalg.vector_norm(pooled(student) - pooled(teacher), dim=1).mean()


def barlow(a: Tensor, b: Tensor, *, off_diagonal: float) -> Tensor:
    a, b = (F.batch_norm(x, None, None, training=True) for x in (a, b))
    correlation = (a.T @ b).float() / len(a)
    diagonal = correlation.diagonal()
    return (diagonal - 1).square().sum() + off_diagonal * (correlation.square().sum() - diagonal.square().sum())


def queue_contrast(queries: Tensor, keys: Tensor, queue: Tensor, *, temperature: float) -> Tensor:
    queries, keys = F.normalize(queries, dim=1) / temperature, F.normalize(keys, dim=1)
    scores = torch.cat([(queries * keys).sum(1, keepdim=True), queries @ queue.clone().T], 1)  # the step overwrites it
    return -F.log_softmax(scores, dim=1)[:, 0].mean()
