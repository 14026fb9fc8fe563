"""The losses as their formulas read, and a way to run the fused ones on any backend."""

from contextlib import contextmanager
from unittest import mock

import torch
import torch.nn.functional as F

from onward import kernels
from onward.kernels import operators

SETTINGS = {
    "supcon": {"temperature": 0.2},
    "relation_distill": {"student_temperature": 0.2, "teacher_temperature": 0.1},
    "contrastive_distill": {"temperature": 0.2},
    "pod_spatial": {},
    "barlow": {"off_diagonal": 0.05},
}
PAIRWISE = ["supcon", "relation_distill", "contrastive_distill"]


def cosines(a, b):
    return F.normalize(a, dim=1) @ F.normalize(b, dim=1).T


def without_diagonal(matrix):
    return matrix[~torch.eye(len(matrix), dtype=torch.bool)].view(len(matrix), len(matrix) - 1)


def supcon(z, labels, *, temperature, anchors=None):
    log_p = without_diagonal(cosines(z, z) / temperature).log_softmax(1)
    positive = without_diagonal(labels[:, None] == labels)
    per_row = -(log_p * positive).sum(1) / positive.sum(1).clamp_min(1)
    return (per_row if anchors is None else per_row * anchors).mean()


def relation_distill(student, teacher, *, student_temperature, teacher_temperature):
    target = without_diagonal(cosines(teacher, teacher) / teacher_temperature).softmax(1)
    return -(target * without_diagonal(cosines(student, student) / student_temperature).log_softmax(1)).sum(1).mean()


def contrastive_distill(student, teacher, *, temperature):
    scores = cosines(student, teacher) / temperature
    return -(scores.log_softmax(0).diagonal().mean() + scores.log_softmax(1).diagonal().mean()) / 2


def pod_spatial(student, teacher):
    u, v = (F.normalize(torch.cat([(x**2).sum(2), (x**2).sum(3)], 2).flatten(1), dim=1) for x in (student, teacher))
    return (u - v).norm(dim=1).mean()


def barlow(a, b, *, off_diagonal):
    a, b = ((x - x.mean(0)) / (x.var(0, correction=0) + 1e-5).sqrt() for x in (a, b))
    correlation = a.T @ b / len(a)
    return ((correlation.diagonal() - 1) ** 2).sum() + off_diagonal * (without_diagonal(correlation) ** 2).sum()


def random_inputs(name, shape, dtype=torch.float32, device="cpu", seed=0):
    generator = torch.Generator().manual_seed(seed)
    first, noise = torch.randn((2, *shape), generator=generator)
    first = first * (0.5 + torch.rand((*shape[:-1], 1), generator=generator)) + 0.2
    if name == "supcon":  # labels that differ only beyond 32 bits, some of them with no partner
        second = torch.randint(-1, shape[0] // 3 + 1, shape[:1], generator=generator) << 33
    else:
        second = (first + 2 * noise).to(dtype)
    return first.to(device, dtype), second.to(device)


def small_inputs(name, **options):
    return random_inputs(name, (3, 8, 5, 6) if name == "pod_spatial" else (37, 24), **options)


def differentiate(loss, name, inputs, settings, upstream=1.0):
    """The loss, then its gradients."""
    inputs = [x.detach().requires_grad_(i == 0 or name == "barlow") for i, x in enumerate(inputs)]
    value = loss(*inputs, **settings)
    return value.detach(), *torch.autograd.grad(value * upstream, [x for x in inputs if x.requires_grad])


def naive(name, inputs, settings, upstream=1.0):
    inputs = [x.double() if x.is_floating_point() else x for x in inputs]
    return differentiate(globals()[name], name, inputs, settings, upstream)


def on_device(x, device):
    """Unlike `to`, this keeps any gaps between the elements."""
    if not torch.is_tensor(x) or device == "cpu":
        return x
    storage = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage())
    return storage.to(device).as_strided(x.shape, x.stride(), x.storage_offset())


def fused(name, inputs, settings, upstream=1.0, device="cpu"):
    moved = [on_device(x, device) for x in inputs]
    before = [x.clone() for x in moved]
    settings = {key: on_device(value, device) for key, value in settings.items()}
    results = differentiate(getattr(kernels, name), name, moved, settings, upstream)
    torch.testing.assert_close(moved, before, rtol=0, atol=0, equal_nan=True, msg="an input was overwritten")
    return [x.cpu() for x in results]


@contextmanager
def triton_on_cpu_tensors(shared_bytes=227 * 1024, tall_from=256):
    """Tall tiles start early, so that small tests meet them."""
    from onward.kernels import pairwise_triton

    with (
        mock.patch.dict(operators.BACKENDS, cpu="triton"),
        mock.patch.object(pairwise_triton, "shared_memory_bytes", lambda device: shared_bytes),
        mock.patch.object(pairwise_triton, "TALL_TILES_FROM", tall_from),
    ):
        yield


def fused_in_triton(*args, **kwargs):
    with triton_on_cpu_tensors():
        return fused(*args, **kwargs)


def assert_close(results, expected, tolerance, floor=1e-7):
    """By relative norm. A gradient may also be off by the rounding of its own type."""
    for result, truth in zip(results, expected, strict=True):
        assert result.shape == truth.shape
        allowed = (tolerance + torch.finfo(result.dtype).eps / 2) * truth.double().norm() + floor
        assert (result.double() - truth).norm() <= allowed
