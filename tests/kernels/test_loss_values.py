"""Values and gradients, on the CPU path, in Triton's interpreter and on a GPU."""

import functools
import random
from typing import NamedTuple

import numpy as np
import pytest
import torch
from loss_oracles import (
    PAIRWISE,
    SETTINGS,
    assert_close,
    fused,
    fused_in_triton,
    naive,
    random_inputs,
    small_inputs,
)

from onward.kernels import pairwise_cpu

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16


class Backend(NamedTuple):
    run: object
    tolerance: float

    def check(self, name, inputs, upstream=1.0, floor=1e-7, **settings):
        arguments = name, inputs, SETTINGS[name] | settings, upstream
        loss, *gradients = self.run(*arguments)
        assert loss.dtype == FP32
        assert [gradient.dtype for gradient in gradients] == [x.dtype for x in inputs[: len(gradients)]]
        assert_close([loss, *gradients], naive(*arguments), 1e-4 if name == "pod_spatial" else self.tolerance, floor)
        return loss, *gradients


@pytest.fixture(params=["cpu", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request):
    if request.param == "interpreter":
        return Backend(functools.partial(request.getfixturevalue("interpret"), fused_in_triton), 2e-3)
    return Backend(functools.partial(fused, device=request.param), 1e-4 if request.param == "cpu" else 2e-3)


def with_gaps(x):
    """The same values, at an odd offset in a larger tensor of something that would spoil the result."""
    padded = torch.full([size + 1 for size in x.shape], torch.nan if x.is_floating_point() else 7, dtype=x.dtype)
    return padded[(slice(1, None),) * x.ndim].copy_(x)


def transposed(x):
    return x.mT.contiguous().mT if x.ndim > 1 else x.repeat_interleave(2)[::2]


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


GOLDEN = {
    "simclr": "supcon",
    "supcon": "supcon",
    "supcon_asymmetric": "supcon",
    "relation_distill": "relation_distill",
    "contrastive_distill": "contrastive_distill",
    "barlow": "barlow",
    "pod_spatial_0": "pod_spatial",
    "pod_spatial_1": "pod_spatial",
}


@pytest.mark.parametrize("case", GOLDEN)
def test_matches_the_official_code(backend, shared, case):
    with np.load(shared / "golden" / "reference.npz") as file:
        fields = {key.split("/")[1]: torch.from_numpy(file[key]) for key in file if key.startswith(f"{case}/")}
    expected = fields.pop("loss"), fields.pop("grad")
    inputs = [fields.pop(key) for key in ("x", "labels", "teacher", "other") if key in fields]
    settings = {key: value if value.ndim else value.item() for key, value in fields.items()}
    assert_close(backend.run(GOLDEN[case], inputs, settings)[:2], expected, backend.tolerance)


@pytest.mark.parametrize("name", [*PAIRWISE, "barlow"])
@pytest.mark.parametrize(
    ("shape", "dtype", "layout"),
    [
        ((131, 3), FP32, transposed),
        ((65, 100), FP16, with_gaps),
        ((385, 128), BF16, torch.clone),
        ((192, 256), FP32, torch.clone),
        ((70, 300), BF16, transposed),
        ((19, 2048), FP32, with_gaps),
    ],
)
def test_embeddings_match_the_formula(backend, name, shape, dtype, layout):
    backend.check(name, [layout(x) for x in random_inputs(name, shape, dtype)], upstream=-37.5)


@pytest.mark.parametrize(
    ("shape", "dtype", "layouts"),
    [
        ((3, 5, 7, 9), FP32, (torch.clone, torch.clone)),
        ((2, 70, 17, 17), BF16, (channels_last, channels_last)),
        ((2, 20, 34, 40), BF16, (torch.clone, channels_last)),
        ((2, 33, 9, 4), FP16, (channels_last, with_gaps)),
        ((3, 6, 1, 11), FP32, (transposed, torch.clone)),
        ((1, 2048, 7, 3), FP32, (channels_last, channels_last)),
        ((2, 1, 5, 300), FP16, (with_gaps, transposed)),
    ],
)
def test_maps_match_the_formula(backend, shape, dtype, layouts):
    inputs = [layout(x) for layout, x in zip(layouts, random_inputs("pod_spatial", shape, dtype), strict=True)]
    backend.check("pod_spatial", inputs, upstream=-37.5)


@pytest.mark.parametrize("name", SETTINGS)
def test_random_shapes_match_the_formula(name, monkeypatch):
    monkeypatch.setattr(pairwise_cpu, "TILE_ROWS", 16)  # so that tiles are mirrored, kept and recomputed
    draw = random.Random(0)
    for seed in range(25):
        if name == "pod_spatial":
            shape = [draw.randint(2, 12) for _ in range(4)]
        else:
            shape = draw.randint(5, 140), int(2 ** draw.uniform(1.6, 9))
        inputs = random_inputs(name, shape, draw.choice([FP32, BF16, FP16]), seed=seed)
        layout = draw.choice([torch.clone, transposed, with_gaps, channels_last][: 3 + (name == "pod_spatial")])
        Backend(fused, 1e-4).check(name, [layout(x) for x in inputs], upstream=draw.uniform(50, 100))


@pytest.mark.parametrize("name", ["contrastive_distill", "pod_spatial", "barlow"])
def test_the_two_inputs_may_differ_in_type(backend, name):
    first, second = small_inputs(name)
    backend.check(name, [first, second.bfloat16()])


def test_rows_that_are_not_anchors_still_serve_as_columns(backend):
    anchors = transposed(torch.arange(37) % 3 == 0)
    _, gradient = backend.check("supcon", small_inputs("supcon"), anchors=anchors)
    assert gradient[~anchors].norm(dim=1).min() > 0


@pytest.mark.parametrize("labels", [torch.arange(37).clamp_max(30), torch.zeros(37, dtype=torch.long)])
def test_lone_labels_and_equal_labels(backend, labels):
    backend.check("supcon", [small_inputs("supcon")[0], labels])


def test_a_batch_with_no_anchor_or_no_positive_adds_nothing(backend):
    z, labels = small_inputs("supcon")
    for inputs, anchors in [((z, labels), torch.zeros(37, dtype=torch.bool)), ((z, torch.arange(37)), None)]:
        loss, gradient = backend.check("supcon", inputs, anchors=anchors)
        assert loss == 0
        assert not gradient.any()


@pytest.mark.parametrize("name", PAIRWISE)
def test_a_single_row_adds_nothing(backend, name):
    backend.check(name, random_inputs(name, (1, 24)), floor=1e-5)


@pytest.mark.parametrize("name", SETTINGS)
def test_a_zero_vector(backend, name):
    inputs = small_inputs(name)
    inputs[0][1] = 0
    if name == "barlow":
        inputs[0][:, 2] = 0
    _, gradient, *_ = backend.check(name, inputs)
    others = torch.arange(len(gradient)) != 1  # the zero row's gradient is large enough to hide theirs
    assert_close([gradient[others]], [naive(name, inputs, SETTINGS[name])[1][others]], backend.tolerance)


def test_a_zero_vector_gets_no_gradient_in_float16(backend):
    z, labels = random_inputs("supcon", (65, 100), FP16)
    z[1] = 0
    _, gradient = backend.run("supcon", (z, labels), SETTINGS["supcon"])
    assert gradient.isfinite().all()
    assert not gradient[1].any()


@pytest.mark.parametrize("name", PAIRWISE)
def test_a_sharp_softmax(backend, name):
    backend.check(name, small_inputs(name), **dict.fromkeys(SETTINGS[name], 0.01))


@pytest.mark.parametrize("name", ["relation_distill", "contrastive_distill", "pod_spatial", "barlow"])
def test_a_student_equal_to_its_teacher(backend, name):
    student, _ = small_inputs(name)
    loss, gradient, *_ = backend.check(
        name, [student, student.clone()], floor=1e-6, **dict.fromkeys(SETTINGS[name], 0.2)
    )
    if name == "pod_spatial":
        assert loss == 0
        assert not gradient.any()


def test_float16_maps_whose_squares_overflow(backend):
    inputs = [(5000 * x).half() for x in small_inputs("pod_spatial")]
    assert inputs[0].square().isinf().any()
    backend.check("pod_spatial", inputs, upstream=65536.0)


def test_a_loss_scale_rescues_float16_gradients_from_underflow(backend):
    z, labels = random_inputs("supcon", (65, 100), FP16)
    backend.check("supcon", [z * 5000, labels], upstream=65536.0)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", SETTINGS)
def test_a_nan_is_not_hidden(backend, name):
    inputs = small_inputs(name)
    inputs[0].view(-1)[5] = torch.nan
    loss, gradient, *_ = backend.run(name, inputs, SETTINGS[name])
    assert loss.isnan()
    assert gradient.isnan().any()
