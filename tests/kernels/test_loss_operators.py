"""The losses as citizens of PyTorch: tracing, autocast, graphs, ranks, memory and errors."""

import json
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from loss_oracles import (
    PAIRWISE,
    SETTINGS,
    assert_close,
    differentiate,
    fused,
    naive,
    random_inputs,
    small_inputs,
    triton_on_cpu_tensors,
)
from torch.utils._python_dispatch import TorchDispatchMode

from onward import kernels
from onward.kernels import pairwise_cpu
from onward.tools.bench import kernels as bench
from onward.tools.bench import loss_timing, stock_losses

every_loss = pytest.mark.parametrize("name", SETTINGS)
every_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def run(name, inputs, loss=None, **settings):
    return differentiate(loss or getattr(kernels, name), name, inputs, SETTINGS[name] | settings, upstream=3.0)


def assert_equal(results, expected):
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


class OperatorCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "onward":
            self.calls.append((operator, args))
        return operator(*args, **kwargs or {})


@every_loss
@every_device
def test_opcheck(name, device):
    with OperatorCalls() as recorder:
        run(name, small_inputs(name, device=device))
    assert len(recorder.calls) == (2 if name == "pod_spatial" else 1)
    for operator, args in recorder.calls:
        if "backward" in operator.name():
            args = tuple(x.detach() for x in args)
        torch.library.opcheck(operator, args)


@every_device
def test_all_compile_into_one_graph(device):
    def total(inputs):
        return sum(getattr(kernels, name)(2 * x, y, **SETTINGS[name]) for name, (x, y) in inputs.items())

    inputs = {name: small_inputs(name, device=device) for name in SETTINGS}
    inputs["pod_spatial"] = [x.contiguous(memory_format=torch.channels_last) for x in inputs["pod_spatial"]]
    learned = [x.requires_grad_() for x, _ in inputs.values()]
    losses = total(inputs), torch.compile(total, fullgraph=True)(inputs)
    torch.testing.assert_close(*[(loss, *torch.autograd.grad(loss, learned)) for loss in losses])


@every_loss
def test_runs_on_the_meta_device(name):
    inputs = small_inputs(name, device="meta", dtype=torch.bfloat16)
    loss, gradient, *_ = run(name, inputs)
    assert (loss.shape, loss.dtype) == ((), torch.float32)
    assert (gradient.shape, gradient.dtype) == (inputs[0].shape, torch.bfloat16)


@every_loss
@every_device
def test_repeats_exactly_with_or_without_autocast_or_gradients(name, device):
    inputs = small_inputs(name, device=device)
    expected = run(name, inputs)
    with torch.autocast(device, torch.bfloat16):
        assert_equal(run(name, inputs), expected)
    with torch.inference_mode():
        torch.testing.assert_close(getattr(kernels, name)(*inputs, **SETTINGS[name]), expected[0], rtol=1e-3, atol=0)


@every_loss
def test_gradcheck_in_float64(name):
    first, second = random_inputs(name, (2, 3, 2, 3) if name == "pod_spatial" else (7, 4), torch.float64)
    assert torch.autograd.gradcheck(
        lambda x: getattr(kernels, name)(x, second, **SETTINGS[name]), first.requires_grad_()
    )


@pytest.mark.parametrize("name", ["relation_distill", "contrastive_distill", "pod_spatial"])
def test_a_teacher_gets_no_gradient(name):
    student, teacher = (x.requires_grad_() for x in small_inputs(name))
    getattr(kernels, name)(student, teacher, **SETTINGS[name]).backward()
    assert student.grad.any()
    assert teacher.grad is None


def test_second_derivatives_are_refused():
    z, labels = small_inputs("supcon")
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.grad(kernels.supcon(z.requires_grad_(), labels, temperature=0.1), z, create_graph=True)


def test_a_failing_kernel_raises(monkeypatch):
    monkeypatch.setattr(pairwise_cpu, "TILE_ROWS", 0)
    with pytest.raises(ValueError, match="must not be zero"):
        run("supcon", small_inputs("supcon"))


Z, LABELS = torch.ones(4, 3), torch.arange(4)


@pytest.mark.parametrize(
    ("name", "inputs", "settings", "message"),
    [
        ("supcon", (Z[None], LABELS), {}, r"z must have the shape \(rows, width\).*\(1, 4, 3\)"),
        ("supcon", (Z[:0], LABELS[:0]), {}, r"none 0, not \(0, 3\)"),
        ("supcon", (Z, LABELS[:2]), {}, r"labels must have the shape \(4,\)"),
        ("supcon", (Z, LABELS.float()), {}, "labels must be integers"),
        ("supcon", (Z, LABELS.to("meta")), {}, "one device"),
        ("supcon", (Z, LABELS), {"anchors": LABELS}, "boolean mask"),
        ("supcon", (Z, LABELS), {"anchors": LABELS[:2] > 0}, r"anchors must have the shape \(4,\)"),
        ("supcon", (Z, LABELS), {"temperature": 0}, "must be positive"),
        ("relation_distill", (Z, Z), {"teacher_temperature": -1}, "must be positive"),
        ("relation_distill", (Z, Z[:2]), {}, r"same shape, not \(4, 3\) and \(2, 3\)"),
        ("contrastive_distill", (Z, Z.to("meta")), {}, "one device"),
        ("pod_spatial", (Z, Z), {}, r"\(batch, channels, height, width\)"),
        ("barlow", (Z, Z.long()), {}, "b must be float32"),
    ],
)
def test_a_mistake_is_named(name, inputs, settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        getattr(kernels, name)(*inputs, **SETTINGS[name] | settings)


def test_needs_neither_the_engine_nor_triton():
    script = """
import sys
sys.modules["triton"] = None
import torch, onward.kernels
assert not [name for name in sys.modules if name.startswith("onward.") and not name.startswith("onward.kernels")]
assert not {"numba", "torch._dynamo", "onward.kernels.augment"} & set(sys.modules)
onward.kernels.supcon(torch.eye(4, requires_grad=True), torch.arange(4) // 2, temperature=0.1).backward()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def peak_bytes(name, rows, width, device):
    inputs = random_inputs(name, (rows, width), device=device)
    return loss_timing.peak_bytes(lambda: run(name, inputs)[1:], device)


@pytest.mark.parametrize("name", PAIRWISE)
def test_memory_is_linear_in_the_rows(name, monkeypatch):
    monkeypatch.setattr(pairwise_cpu, "TILE_ROWS", 128)
    assert peak_bytes(name, 2048, 16, "cpu") < 2 * peak_bytes(name, 1024, 16, "cpu") < 2048**2 * 4 / 2


@pytest.mark.gpu
@pytest.mark.parametrize("name", PAIRWISE)
def test_65536_rows_need_under_200_mb(name):
    assert peak_bytes(name, 65536, 128, "cuda") < 200e6


@pytest.mark.gpu
@pytest.mark.parametrize("name", PAIRWISE)
@pytest.mark.parametrize("width", [128, 256])
def test_a_large_batch_matches_stock_pytorch_and_repeats(name, width):
    inputs = random_inputs(name, (16400, width), device="cuda")
    results = run(name, inputs)
    assert_close(results, run(name, inputs, getattr(stock_losses, name)), 2e-3)
    assert_equal(run(name, inputs), results)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_large_maps_match_the_formula(layout):
    inputs = [
        x.contiguous(memory_format=layout) for x in random_inputs("pod_spatial", (4, 64, 112, 112), torch.bfloat16)
    ]
    assert_close(fused("pod_spatial", inputs, {}, device="cuda"), naive("pod_spatial", inputs, {}), 1e-4)


@pytest.mark.gpu
@every_loss
def test_a_cuda_graph_follows_new_inputs(name):
    inputs, new_inputs = (small_inputs(name, device="cuda", seed=seed) for seed in (0, 1))
    expected = run(name, new_inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run(name, inputs)
    for x, new in zip(inputs, new_inputs, strict=True):
        x.copy_(new)
    graph.replay()
    assert_equal(results, expected)


def check_one_rank(rank, store):
    def check(tolerance, wrap=lambda loss: loss):
        for name in PAIRWISE:
            inputs = random_inputs(name, (2 * 75, 24))
            anchors = {"anchors": torch.arange(2 * 75) % 4 > 0} if name == "supcon" else {}
            loss, gradient = naive(name, inputs, SETTINGS[name] | anchors, upstream=3.0)
            local = {key: value.chunk(2)[rank] for key, value in anchors.items()} | {"group": dist.group.WORLD}
            results = run(name, [x.chunk(2)[rank] for x in inputs], wrap(getattr(kernels, name)), **local)
            assert_close(results, [loss, 2 * gradient.chunk(2)[rank]], tolerance)

    dist.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=2)
    check(1e-4, torch.compile(fullgraph=True, backend="aot_eager"))
    with triton_on_cpu_tensors():
        check(2e-3)
    dist.destroy_process_group()


def test_two_ranks_with_different_rows_get_the_global_loss_and_gradient(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    torch.multiprocessing.spawn(check_one_rank, (tmp_path / "store",), nprocs=2)


@every_loss
def test_the_benchmarks_baseline_computes_the_same_loss(name):
    inputs = small_inputs(name)
    assert_close(run(name, inputs, getattr(stock_losses, name)), naive(name, inputs, SETTINGS[name], 3.0), 1e-4)


def test_the_benchmark_reports_each_case(tmp_path, capsys):
    path = tmp_path / "results.json"
    options = "--device cpu --losses supcon --rows 8 64 --widths 4 --seconds 0 --json"
    bench.main([*options.split(), str(path)])
    small, large = json.loads(path.read_text())["results"]
    assert (small["shape"], large["shape"]) == ([8, 4], [64, 4])
    assert large["eager_mb"] > small["eager_mb"] > 0
    assert large["eager_ratio"] == pytest.approx(large["eager_ms"] / large["ours_ms"])
    assert "64x4" in capsys.readouterr().out
