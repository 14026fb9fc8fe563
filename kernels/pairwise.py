"""The three losses over all pairs of rows.

Each is a cross-entropy from a target T_ij to P_ij, the softmax over j of cos(u_i, k_j) / temperature. The gradient
with respect to the unit row u_i is then proportional to sum_j (P_ij - T_ij + P_ji - T_ji) k_j. So one sweep over
tiles of the N x N matrix finds each softmax's normaliser, and a second recomputes the tiles and forms that sum.

Both sweeps run in the forward call. The backward call only scales the N x d result.
"""

import enum
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .operators import NORM_FLOOR, backend, check_inputs, constant, define, wants_gradient, working_dtype

AXES = ("rows", "width")


class Target(enum.IntEnum):
    SAME_LABEL = 0  # uniform over the other rows of the same label
    TEACHER_SOFTMAX = 1  # the teacher's own P_ij
    DIAGONAL = 2  # the keys k_j are the teacher's rows, and T_ii = 1


class Problem(NamedTuple):
    """What a backend gets: the batch of all ranks, and the rows whose gradient this rank needs."""

    target: Target
    student: Tensor
    teacher: Tensor | None
    labels: Tensor | None
    anchors: Tensor | None
    temperature: float
    teacher_temperature: float
    with_gradient: bool
    rows: slice
    group: "dist.ProcessGroup | None"

    @property
    def gradient_scale(self) -> float:
        """Times the number of ranks, because data parallelism averages their gradients."""
        directions = 2 if self.target == Target.DIAGONAL else 1
        return 1 / ((self.rows.stop - self.rows.start) * directions * self.temperature)

    @property
    def zero_row_scale(self) -> float:
        """Stands for 1 / norm in a zero row. That of `normalize` would make a float16 gradient infinite."""
        return 0.0 if self.student.dtype == torch.float16 else 1 / NORM_FLOOR


def supcon(
    z: Tensor,
    labels: Tensor,
    *,
    temperature: float,
    anchors: Tensor | None = None,
    group: "dist.ProcessGroup | None" = None,
) -> Tensor:
    """Supervised contrastive loss (Khosla et al. 2020); SimCLR's when `labels` numbers the images.

    The mean over all rows i of -log P_ij, averaged over the other rows j of i's label. A row adds 0 if it has no such
    partner, or if the boolean mask `anchors` leaves it out (Co2L's asymmetric form); it still serves as a column.
    With `group`, the loss spans the rows of all its ranks, which must hold equally many.
    """
    check_inputs(AXES, z=z)
    _check_per_row("labels", labels, z)
    if labels.dtype.is_floating_point:
        raise TypeError(f"labels must be integers, not {labels.dtype}")
    if anchors is not None:
        _check_per_row("anchors", anchors, z)
        if anchors.dtype != torch.bool:
            raise TypeError(f"anchors must be a boolean mask, not {anchors.dtype}")
    return _loss(Target.SAME_LABEL, z, None, labels, anchors, temperature, temperature, group)


def relation_distill(
    student: Tensor,
    teacher: Tensor,
    *,
    student_temperature: float,
    teacher_temperature: float,
    group: "dist.ProcessGroup | None" = None,
) -> Tensor:
    """Co2L's instance-wise relation distillation (Cha et al. 2021).

    The mean over rows of the cross-entropy from the teacher's to the student's softmax over the other rows. The
    teacher gets no gradient. `group` is as in `supcon`.
    """
    check_inputs(AXES, student=student, teacher=teacher)
    temperatures = student_temperature, teacher_temperature
    return _loss(Target.TEACHER_SOFTMAX, student, constant(teacher), None, None, *temperatures, group)


def contrastive_distill(
    student: Tensor, teacher: Tensor, *, temperature: float, group: "dist.ProcessGroup | None" = None
) -> Tensor:
    """CaSSLe's contrastive distillation (Fini et al. 2022), which has the form of CLIP's loss.

    The mean of the row-wise and column-wise cross-entropies of cos(student_i, teacher_j) / temperature to the
    diagonal. The teacher gets no gradient. `group` is as in `supcon`.
    """
    check_inputs(AXES, student=student, teacher=teacher)
    return _loss(Target.DIAGONAL, student, constant(teacher), None, None, temperature, temperature, group)


def _check_per_row(name: str, values: Tensor, z: Tensor) -> None:
    if values.shape != z.shape[:1]:
        raise ValueError(f"{name} must have the shape ({len(z)},), one for each row of z, not {tuple(values.shape)}")
    if values.device != z.device:
        raise ValueError(f"z and {name} must be on one device, not {z.device} and {values.device}")


def _loss(
    target: Target,
    student: Tensor,
    teacher: Tensor | None,
    labels: Tensor | None,
    anchors: Tensor | None,
    temperature: float,
    teacher_temperature: float,
    group: "dist.ProcessGroup | None",
) -> Tensor:
    for value in (temperature, teacher_temperature):
        if not value > 0:
            raise ValueError(f"a temperature must be positive, not {value}")
    settings = target.value, temperature, teacher_temperature, wants_gradient(student)
    return _pairwise(student, teacher, labels, anchors, *settings, None if group is None else group.group_name)[0]


def gather_rows(local: Tensor, group: "dist.ProcessGroup") -> Tensor:
    """Every rank's rows, in rank order, with no gradient."""
    gathered = local.new_empty(group.size(), *local.shape)
    dist.all_gather(list(gathered), local.contiguous(), group)
    return gathered.flatten(0, 1)


def _compute(
    student: Tensor,
    teacher: Tensor | None,
    labels: Tensor | None,
    anchors: Tensor | None,
    target: int,
    temperature: float,
    teacher_temperature: float,
    with_gradient: bool,
    group_name: str | None,
) -> tuple[Tensor, Tensor]:
    count = student.shape[0]
    group, first = None, 0
    if group_name is not None:  # an operator can take a group's name, but not the group
        group = dist.distributed_c10d._resolve_process_group(dist.distributed_c10d.GroupName(group_name))
        first = group.rank() * count
        student = gather_rows(student, group)
        teacher, labels, anchors = (x if x is None else gather_rows(x, group) for x in (teacher, labels, anchors))
    settings = temperature, teacher_temperature, with_gradient, slice(first, first + count), group
    problem = Problem(Target(target), student, teacher, labels, anchors, *settings)
    return backend("pairwise", student).loss_and_gradient(problem)


def _fake(student: Tensor, *others: object) -> tuple[Tensor, Tensor]:
    *_, with_gradient, _ = others
    dtype = working_dtype(student)
    return student.new_empty((), dtype=dtype), student.new_empty(student.shape if with_gradient else 0, dtype=dtype)


# The gradient stays in float32 until it is scaled, so that a loss scale can lift it into float16's range.
_pairwise = define("pairwise", _compute, _fake, lambda upstream, gradient: (gradient * upstream,))
