"""The losses' Triton kernels, compiled for real GPUs. `compile_for` checks that each fits in shared memory."""

import pytest
import torch
from loss_oracles import PAIRWISE, SETTINGS, differentiate, random_inputs, triton_on_cpu_tensors

from onward import kernels
from onward.kernels.pairwise_triton import usable_bytes

TENSOR_CORES = {80: "mma.sync", 86: "mma.sync", 90: "wgmma.mma_async"}


def compile_loss(compile_for, architecture, name, inputs):
    with triton_on_cpu_tensors(usable_bytes(compile_for.shared_bytes[architecture], architecture // 10)):
        return compile_for(architecture, differentiate, getattr(kernels, name), name, inputs, SETTINGS[name])


@pytest.mark.parametrize(
    ("architecture", "name", "width", "dtype"),
    [
        *[(architecture, name, 256, torch.bfloat16) for architecture in (80, 90) for name in PAIRWISE],
        (90, "supcon", 3, torch.float32),
        (90, "contrastive_distill", 2048, torch.float16),
        (86, "relation_distill", 256, torch.bfloat16),
    ],
)
def test_the_sweeps_run_on_tensor_cores(compile_for, architecture, name, width, dtype):
    _, *sweeps = compile_loss(compile_for, architecture, name, random_inputs(name, (256, width), dtype))
    assert [sweep.name for sweep in sweeps] == ["sweep_statistics", "sweep_gradient"]
    for sweep in sweeps:
        assert TENSOR_CORES[architecture] in sweep.ptx
        assert "atom." not in sweep.ptx


@pytest.mark.parametrize(
    ("architecture", "name"), [(75, "relation_distill"), (100, "relation_distill"), (100, "supcon"), (120, "supcon")]
)
def test_the_widest_tiles_fit_on_other_cards(compile_for, architecture, name):
    assert len(compile_loss(compile_for, architecture, name, random_inputs(name, (256, 256), torch.float16))) == 3


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_pod_moves_16_bytes_at_a_time_and_spills_nothing(compile_for, architecture, layout):
    maps = torch.zeros(1, 64, 112, 112, dtype=torch.bfloat16).contiguous(memory_format=layout)
    pool, compare, spread = compile_loss(compile_for, architecture, "pod_spatial", [maps, maps])
    assert "cp.async.cg" in pool.ptx  # the form that copies 16 bytes
    assert "st.global.v4" in spread.ptx
    assert pool.spilled_bytes == compare.spilled_bytes == spread.spilled_bytes == 0


@pytest.mark.parametrize("architecture", [80, 90])
def test_barlow_spills_nothing(compile_for, architecture):
    binaries = compile_loss(compile_for, architecture, "barlow", random_inputs("barlow", (16, 64), torch.bfloat16))
    assert [binary.spilled_bytes for binary in binaries] == [0, 0]
