"""Any number of ranks, under any engine, runs the experiment that one process runs."""

import itertools
import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import launching
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F
from launching import EXHAUSTIVE, launched
from safetensors.torch import load_file, save_file

import tiny
from onward import ranks
from onward.evaluation.features import PIXELS_PER_BATCH
from onward.storage.checkpoint import Checkpoints
from onward.training.engines import prepared_step

ROOT = Path(__file__).parents[1]
# A network this narrow is chaotic: at the recipes' rates, one process alone turns a change of 1e-7 into one of 1e-1.
CASES = {
    "podnet": ("c100_podnet_ours", 1e-2, {"method.gradient_limit": 0.05}),
    "bsce": ("c100_bsce_ours", 3e-4, {}),
    "co2l": ("c10_co2l", 1e-5, {"train.first_task_length": 1, "method.classifier.lr": 1e-3}),
    "simclr": ("c100_simclr", 1e-3, {"method.strategy": "cassle"}),
    "barlow": ("c100_barlow", 3e-5, {}),
    "byol": ("c100_byol", 2e-4, {}),  # LARS, and a teacher that follows the weights
    "vicreg": ("c100_vicreg", 1e-4, {}),
    "moco": ("c100_moco", 1e-3, {"method.strategy": "cassle"}),
    "swav": ("c100_swav", 1e-4, {"method.strategy": "cassle", "method.small_crops": 2, "method.small_size": 8}),
}
# Each of three tasks has 18 to 30 images, so two epochs of filled batches make at least a dozen steps in all.
LENGTH = {"train.epochs": 2, "train.batch_size": 12, "train.last_batch": "fill", "train.warmup_epochs": 0}
ENGINES = ["ddp", "zero1", "zero2", "zero3"]
EVERYTHING = [(engine, count, list(CASES)) for engine, count in itertools.product(ENGINES, (1, 2, 4))][1:]
REPRESENTATIVE = [
    ("ddp", 2, ["podnet", "simclr", "barlow", "moco"]),
    ("ddp", 4, ["co2l"]),
    ("zero1", 2, ["bsce", "swav"]),
    ("zero2", 2, ["podnet", "vicreg"]),
    ("zero3", 2, ["co2l", "byol"]),
]


def first_update(name, root, more):
    """The momentum after one step of the second task: the gradient, as clamping and LARS leave it, plus decay."""
    run = tiny.experiment(name, root, more)
    _, phase, images, labels = tiny.second_task(run)
    with prepared_step(run.method, phase, run.hardware) as step:
        for group in step.optimizer.param_groups:
            group["lr"].fill_(0.1)
        step(images, labels)
        return {name: state["momentum_buffer"].contiguous() for name, state in step.optimizer_state().items()}


def keys_of(case, slowed_by=1):
    name, lr, keys = CASES[case]
    return name, LENGTH | keys | {"train.lr": lr / slowed_by, "train.first_lr": None, "train.final_lr": 0}


@contextmanager
def activation(kind):
    """Rounding flips a ReLU now and then, which moves a tiny network. With none, runs can be compared far closer."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(PIXELS_PER_BATCH, "cpu", 13 * 16**2)  # several batches of features, the last one padded
        if kind == "smooth":
            patch.setattr(torch.Tensor, "relu", lambda x: F.gelu(x))
            patch.setattr(torch.nn.ReLU, "forward", lambda _, x: F.gelu(x))
        yield


def run_cases(root, folder, cases, kind):
    for case in cases:
        name, keys = keys_of(case)
        with activation(kind):
            launching.train(name, root, folder / case, keys)
            save_file(first_update(name, root, keys), folder / f"{case}-rank{ranks.index()}.safetensors")


@pytest.fixture(scope="session")
def alone(image_root, tmp_path_factory):
    """The folder in which one process has run a case and, if smooth, also with a rate too small to move anything."""
    folders = {kind: tmp_path_factory.mktemp(kind) for kind in ("relu", "smooth")}

    def run(case, kind):
        if not (folders[kind] / case).exists():
            run_cases(image_root, folders[kind], [case], kind)
            if kind == "smooth":
                name, keys = keys_of(case, slowed_by=1e12)
                with activation(kind):
                    launching.train(name, image_root, folders[kind] / f"{case}-still", keys)
        return folders[kind]

    return run


def images_tested(folder):
    return pq.read_table(folder / "predictions.parquet", columns=["task", "sample", "label"])


def backbone(folder):
    return {name: value for name, value in tiny.weights(folder).items() if "backbone" in name and "running" not in name}


def assert_same_run(folder, case, kind, alone):
    expected = alone(case, kind) / case
    error = tiny.distance(tiny.weights(folder), tiny.weights(expected))
    print(f"{case} {kind}: weights {error:.1e}")
    assert error < 2e-3
    assert images_tested(folder) == images_tested(expected)
    if kind == "smooth":
        movement = tiny.distance(backbone(alone(case, kind) / f"{case}-still"), backbone(expected))
        share = tiny.distance(backbone(folder), backbone(expected)) / movement
        print(f"{case} {kind}: share of movement {share:.1e}")
        assert share < 0.01


@pytest.mark.parametrize("kind", ["smooth", "relu"] if EXHAUSTIVE else ["smooth"])
@pytest.mark.parametrize(("engine", "count", "cases"), EVERYTHING if EXHAUSTIVE else REPRESENTATIVE)
def test_ranks_compute_what_one_process_does(image_root, tmp_path, alone, engine, count, cases, kind):
    cases = [case for case in cases if kind == "smooth" or case not in ("byol", "vicreg")]
    first, *others = launched(tmp_path, engine, count, run_cases, image_root, tmp_path, cases, kind)
    assert first.count("Results are in") == len(cases)
    assert not any("Task 1/3" in output or "images/s" in output for output in others)
    for case in cases:
        expected = load_file(alone(case, kind) / f"{case}-rank0.safetensors")
        updates = [load_file(tmp_path / f"{case}-rank{rank}.safetensors") for rank in range(count)]
        error = max(tiny.distance(update, expected) for update in updates)
        print(f"{case} {kind}: gradient {error:.1e} on {count} rank(s) under {engine}")
        assert error < 1e-4
        assert_same_run(tmp_path / case, case, kind, alone)
        hardware = json.loads((tmp_path / case / "summary.json").read_text())["provenance"]["hardware"]
        assert (hardware["engine"], hardware["ranks"]) == (engine, count)


def run_case(root, out, case, kind, more=None, stop_at_step=None):
    if stop_at_step is not None and os.environ.get("RANK", "1") == "1":
        tiny.signal_at_step(pytest.MonkeyPatch(), stop_at_step)
    name, keys = keys_of(case)
    with activation(kind):
        launching.train(name, root, out, keys | (more or {}))


@pytest.mark.parametrize("engine", ENGINES if EXHAUSTIVE else ["ddp", "zero2"])
def test_ranks_compile_without_a_break(image_root, tmp_path, alone, engine):
    case = "podnet" if EXHAUSTIVE else "simclr"
    more = {"train.compile": "aot_eager"} | ({} if EXHAUSTIVE else {"scenario.tasks": 1, "method.strategy": "finetune"})
    launched(tmp_path, engine, 2, run_case, image_root, tmp_path / "run", case, "relu", more)
    if EXHAUSTIVE:
        assert_same_run(tmp_path / "run", case, "relu", alone)
    first_task = [
        load_file(folder / "tasks/01.safetensors") for folder in (tmp_path / "run", alone(case, "relu") / case)
    ]
    assert tiny.distance(first_task[0], {name: first_task[1][name] for name in first_task[0]}) < 2e-3


def test_run_goes_on_under_other_engines_and_ranks(image_root, tmp_path, alone):
    """A signal to one rank stops them all, at their next vote."""
    out, steps = tmp_path / "run", []
    for engine, count, step in ("zero3", 2, 1), ("ddp", 1, 3), ("zero2", 2, 4), ("zero3", 2, 5):
        launched(tmp_path, engine, count, run_case, image_root, out, "co2l", "smooth", None, step, status=143)
        steps.append(Checkpoints(out / "checkpoints").load().phases[-1].steps)
    assert all(steps)
    launched(tmp_path, "ddp", 2, run_case, image_root, out, "co2l", "smooth")
    assert_same_run(out, "co2l", "smooth", alone)


def launcher(config, *options):
    script = Path(sys.executable).with_name("accelerate")
    return [script, "launch", "--config_file", ROOT / "launch" / config, *map(str, options), "-m", "onward.run"]


@pytest.mark.parametrize("config", ["ddp.yaml", "zero2.yaml", *(["zero1.yaml", "zero3.yaml"] if EXHAUSTIVE else [])])
def test_two_nodes_with_a_shipped_config(image_root, tmp_path, alone, config):
    name, keys = keys_of("podnet")
    recipe = [name, *tiny.arguments(tiny.overrides(name, image_root, tmp_path / "run", keys))]
    cluster = ["--num_machines", 2, "--num_processes", 2, "--main_process_ip", "127.0.0.1"]
    cluster += ["--main_process_port", launching.free_port()]
    options = {"env": os.environ | launching.LOOPBACK, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    nodes = [subprocess.Popen([*launcher(config, *cluster, "--machine_rank", n), *recipe], **options) for n in (0, 1)]
    try:
        outputs = [node.communicate(timeout=launching.PATIENCE_S)[0].decode() for node in nodes]
    finally:
        for node in nodes:
            node.terminate()
    assert [node.returncode for node in nodes] == [0, 0], "\n".join(outputs)
    assert f"2 rank(s), {Path(config).stem}" in outputs[0]
    assert "Task 1/3" not in outputs[1]
    assert_same_run(tmp_path / "run", "podnet", "relu", alone)
