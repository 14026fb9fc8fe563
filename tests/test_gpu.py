"""Training on a GPU: compiled and captured steps against eager ones, with no sync and no growth in memory."""

import copy
import gc

import pytest
import torch

import tiny
from onward.runtime.signals import Stopped
from onward.storage.checkpoint import Checkpoints
from onward.storage.models import whole_weights
from onward.training.cuda_graph import WARM_UP_STEPS, Graphed
from onward.training.engines import prepared_step
from onward.training.optimizer import set_learning_rate

pytestmark = pytest.mark.gpu

# Several epochs of several steps: a replay that reused a learning rate or a batch would end elsewhere.
SMALL = {"model.width": 16, "train.epochs": 3, "train.first_lr": 0.01, "train.lr": 0.005, "train.warmup_epochs": 0}
EAGER = {"train.compile": False, "train.cuda_graph": False}
CAPTURED = {"train.compile": False, "train.cuda_graph": True}
CASES = [
    ("c100_podnet_ours", {}),
    ("c100_ucir", {}),
    ("c100_icarl", {}),
    ("c10_co2l_ours", {}),
    ("c100_slmlp", {"method.strategy": "lwf", "evaluation.online_every": 1}),
    ("c100_simclr", {"method.strategy": "cassle"}),
    ("c100_barlow", {"method.strategy": "cassle"}),
    ("c100_byol", {"method.strategy": "pfr"}),
    ("c100_moco", {"method.strategy": "cassle"}),
    ("c100_swav", {"method.strategy": "cassle", "method.small_crops": 2}),
    ("c100_il", {"views.weak.policy": "rand", "views.weak.mixup": 1.0, "train.candidates": ["views_ahead"]}),
]


@pytest.fixture(autouse=True)
def repeatable(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)


@pytest.mark.parametrize(("name", "more"), CASES)
def test_captured_run_equals_eager(train, tmp_path, name, more):
    train(name, SMALL | more | EAGER, "eager")
    assert train(name, SMALL | more | CAPTURED, "captured")["provenance"]["hardware"]["cuda_graph"]
    assert tiny.distance(tiny.weights(tmp_path / "captured"), tiny.weights(tmp_path / "eager")) < 1e-5


# Barlow Twins on 8 images is chaotic: at 1e-5, noise of 1e-6 in the images moves its statistics by 3%.
@pytest.mark.parametrize(("name", "more", "lr"), [(*CASES[0], 1e-5), (*CASES[6], 1e-7)])
def test_compiled_and_captured_steps_equal_eager(image_root, name, more, lr):
    """The default on a GPU. The statistics count too: compiled, BatchNorm updates them in another way."""
    changes = []
    for mode in EAGER, {"train.compile": True, "train.cuda_graph": True}:
        run = tiny.experiment(name, image_root, SMALL | more | mode)
        _, phase, images, labels = tiny.second_task(run)
        before = copy.deepcopy(whole_weights(run.method))
        with prepared_step(run.method, phase, run.hardware) as step:
            take = Graphed(step) if run.hardware.cuda_graph else step
            for index in range(WARM_UP_STEPS + 3):
                set_learning_rate(step.optimizer, lr * (index + 1))
                take(images * (1 + index / 10), labels)
            changes.append({key: now - before[key] for key, now in whole_weights(run.method).items()})
    for is_statistic in True, False:
        eager, compiled = ({k: v for k, v in one.items() if ("running" in k) == is_statistic} for one in changes)
        assert tiny.distance(compiled, eager) < (1e-3 if is_statistic else 5e-2)


def test_resumed_run_equals_unbroken(train, tmp_path, monkeypatch):
    train("c100_podnet", SMALL | CAPTURED, "unbroken")
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        tiny.signal_at_step(patch, 14)
        train("c100_podnet", SMALL | CAPTURED, "resumed")
    train("c100_podnet", SMALL | CAPTURED, "resumed")
    assert tiny.distance(tiny.weights(tmp_path / "resumed"), tiny.weights(tmp_path / "unbroken")) < 1e-5


def test_streamed_run_equals_resident(train, tmp_path):
    train("c100_bsce", SMALL | CAPTURED, "resident")
    train("c100_bsce", SMALL | CAPTURED | {"data.budget_gb": 0}, "streamed")
    assert tiny.distance(tiny.weights(tmp_path / "streamed"), tiny.weights(tmp_path / "resident")) < 1e-5


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_learns(train, precision):
    summary = train("c100_bsce", SMALL | CAPTURED | {"train.precision": precision, "train.epochs": 30})
    assert summary["aia"] > 80


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_steps_never_wait_for_the_device(image_root, precision):
    run = tiny.experiment("c100_podnet_ours", image_root, SMALL | CAPTURED | {"train.precision": precision})
    with run.task(0) as (task, feed):
        phase = next(run.method.wrapped_phases(task))
        with prepared_step(run.method, phase, run.hardware) as step:
            graphed = Graphed(step)
            order = phase.samples[:8][None].repeat(WARM_UP_STEPS + 1, 0)
            for batch in feed.batches(order, phase.views, [0]):
                graphed(*batch)
            torch.cuda.set_sync_debug_mode("error")
            try:
                set_learning_rate(step.optimizer, 0.01)
                for batch in feed.batches(order, phase.views, [1]):
                    graphed(*batch)
                    step(*batch)
            finally:
                torch.cuda.set_sync_debug_mode("default")
            assert step.totals["loss"].isfinite()


def test_memory_is_flat_over_tasks(image_root):
    run = tiny.experiment("c100_podnet_ours", image_root, SMALL | CAPTURED | {"scenario.tasks": 6})
    allocated = []
    for _ in run.run(Checkpoints()):
        gc.collect()
        allocated.append(torch.cuda.memory_allocated())
    assert allocated[-1] <= allocated[1] + 2**16
