"""The reductions of a normalisation layer. tests/test_models.py checks the whole layer against PyTorch's."""

import pytest
import torch
from segment_cases import FORMS, arguments, in_triton

from onward.kernels.segments import Segments


def assert_right(sums, x, weights, scale, shift):
    x = x.double()
    w = x if weights is None else weights.double()
    if scale is not None:
        w = w * (x * scale[:, None] + shift[:, None] > 0)
    expected = w.sum(1).float(), (w * x).sum(1).float()
    torch.testing.assert_close(
        tuple(parts.sum(1) for parts in sums), expected, rtol=1e-5, atol=1e-4 * x.shape[1] ** 0.5
    )


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 25, 70), (2, 1157, 64), (1, 5000, 5)])
def test_sums_in_the_interpreter(interpret, form, shape):
    given = arguments(form, shape, torch.float16)
    sums = interpret(in_triton, *given)
    assert_right(sums, *given)
    promised = torch.ops.onward.segment_part_sums(*arguments(form, shape, torch.float16, "meta"))
    assert (sums.shape, sums.stride(), sums.dtype) == (promised.shape, promised.stride(), promised.dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((2, 256 * 34 * 34, 64), torch.bfloat16), ((384, 25, 512), torch.float16), ((3, 1001, 70), torch.float32)],
)
def test_sums_on_a_gpu(form, shape, dtype):
    given = arguments(form, shape, dtype, "cuda")
    sums = torch.ops.onward.segment_part_sums(*given)
    assert_right(sums, *given)
    torch.testing.assert_close(torch.ops.onward.segment_part_sums(*given), sums, rtol=0, atol=0)


@pytest.mark.parametrize("architecture", [80, 90])
def test_sums_read_16_bytes_at_a_time_and_spill_nothing(compile_for, architecture):
    given = arguments("masked gradient", (2, 64 * 34 * 34, 64), torch.bfloat16)
    (parts,) = compile_for(architecture, in_triton, *given)
    assert "cp.async.cg" in parts.ptx
    assert parts.spilled_bytes == 0


@pytest.mark.parametrize("relu", [False, True])
def test_gradients_are_those_of_the_values(relu):
    def layer(maps, scale, shift):
        segments = Segments(maps, 2)
        return *segments.moments(), segments.affine(scale, shift, relu)

    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator, dtype=torch.float64) for shape in [(4, 3, 2, 2), (2, 3), (2, 3)]]
    assert torch.autograd.gradcheck(layer, [tensor.requires_grad_() for tensor in inputs])
