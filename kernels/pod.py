"""PODNet's spatial distillation. The forward call reads each map once; the backward call reads the student again."""

import torch
from torch import Tensor

from .operators import backend, check_inputs, constant, define, working_dtype

# Unit vectors this close differ by rounding alone, so the direction between them is noise and gets no gradient.
DISTANCE_FLOOR = 1e-6


def pod_spatial(student: Tensor, teacher: Tensor) -> Tensor:
    """Pooled outputs distillation (Douillard et al. 2020) of one pair of feature maps, in either memory format.

    Each image's map is squared, summed over its width and, separately, over its height; the sums are joined and scaled
    to unit length. The loss is the mean Euclidean distance from the teacher's vector. The teacher gets no gradient.
    """
    check_inputs(("batch", "channels", "height", "width"), student=student, teacher=teacher)
    return _pod_spatial(student, constant(teacher))[0]


def memory_format(maps: Tensor) -> torch.memory_format:
    return torch.channels_last if maps.stride(1) == 1 else torch.contiguous_format


def _forward(student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
    """The loss, and its gradient with respect to the student's pooled sums, in an order that the backend chooses."""
    layout = memory_format(student)
    student, teacher = student.contiguous(memory_format=layout), teacher.contiguous(memory_format=layout)
    return backend("pod", student).forward(student, teacher, layout == torch.channels_last)


def _backward(upstream: Tensor, pooled_gradient: Tensor, student: Tensor) -> Tensor:
    layout = memory_format(student)
    gradient = _empty_gradient(upstream, pooled_gradient, student)
    student = student.contiguous(memory_format=layout)
    backend("pod", student).backward(upstream, pooled_gradient, student, gradient, layout == torch.channels_last)
    return gradient


def _fake_forward(student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
    batch, channels, height, width = student.shape
    dtype = working_dtype(student)
    return student.new_empty((), dtype=dtype), student.new_empty(batch, channels * (height + width), dtype=dtype)


def _empty_gradient(upstream: Tensor, pooled_gradient: Tensor, student: Tensor) -> Tensor:
    return torch.empty_like(student, memory_format=memory_format(student))


_pod_spatial_backward = define("pod_spatial_backward", _backward, _empty_gradient)
_pod_spatial = define(
    "pod_spatial", _forward, _fake_forward, lambda *saved: (_pod_spatial_backward(*saved),), saves_input=True
)
