"""However a run is stopped, the same command ends it as if nothing had happened."""

import itertools
import json
import os
import random
import signal
import sys
import threading
from pathlib import Path

import launching
import pyarrow.parquet as pq
import pytest
import torch
from launching import EXHAUSTIVE, launched

import tiny
from onward.errors import UserError
from onward.evaluation.features import extract
from onward.runtime import files
from onward.runtime.signals import Stopped, StopSignals
from onward.storage import checkpoint, run_folder
from onward.storage.checkpoint import Checkpoints
from onward.training.step import Step

LONGER = {"train.epochs": 2}
CASES = {
    "podnet": ("c100_podnet_ours", {"memory.per_class": None, "memory.total": 13}),  # a memory that shrinks
    "co2l": ("c10_co2l", {"train.first_task_length": 1}),  # momentum that outlives its task
    "byol": ("c100_byol", {"method.strategy": "cassle", "evaluation.online_every": 1, "train.keep_momentum": True}),
    "lwf": ("c100_slmlp", {"method.strategy": "lwf", "evaluation.linear_probe.epochs": 1}),  # heads drawn anew
    "finetune": ("c100_finetune", {}),
    "fp16": ("c100_finetune", {"train.precision": "fp16", "scenario.tasks": 2, "train.epochs": 1}),
}


def run(case, root, out, more=None):
    name, keys = CASES[case]
    return launching.train(name, root, out, LONGER | keys | (more or {}))


def outcome(folder):
    """All that a run leaves, but for its timings."""
    summary = json.loads((folder / "summary.json").read_text())
    return {
        "summary": summary | {"tasks": [task | {"seconds": 0} for task in summary["tasks"]]},
        "metrics": [row | {"images_per_s": 0} for row in tiny.metrics(folder)],
        "predictions": pq.read_table(folder / "predictions.parquet").to_pylist(),
        "models": {path.name: path.read_bytes() for path in folder.rglob("*.safetensors")},
    }


@pytest.fixture(scope="session")
def unbroken(image_root, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")

    def outcome_of(case):
        if not (folder / case).exists():
            run(case, image_root, folder / case)
        return outcome(folder / case)

    return outcome_of


def stop(case, root, out, step, number=signal.SIGTERM):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Stopped) as stopped:
        tiny.signal_at_step(patch, step, number)
        run(case, root, out)
    assert stopped.value.code == 128 + number


def newest(out):
    return Checkpoints(out / "checkpoints").paths()[0]


@pytest.mark.parametrize(
    ("case", "steps", "phases"), [("podnet", 5, 2), ("co2l", 7, 2), ("byol", 5, 1), ("lwf", 5, 1), ("fp16", 2, 1)]
)
def test_run_stopped_again_and_again_ends_the_same(image_root, tmp_path, unbroken, case, steps, phases):
    stopped_in = set()
    for number in itertools.cycle([signal.SIGTERM, signal.SIGUSR1, signal.SIGINT]):
        try:
            with pytest.MonkeyPatch.context() as patch:
                tiny.signal_at_step(patch, steps, number)
                run(case, image_root, tmp_path)
            break
        except Stopped as stopped:
            assert stopped.code == 128 + number
            stopped_in.add(len(Checkpoints(tmp_path / "checkpoints").load().phases) - 1)
    assert stopped_in == set(range(phases))
    assert outcome(tmp_path) == unbroken(case)


def test_resume_repeats_no_step(image_root, tmp_path, monkeypatch):
    steps, update = [], Step.update
    monkeypatch.setattr(Step, "update", lambda *arguments: steps.append(update(*arguments)))
    stop("finetune", image_root, tmp_path, 8)
    assert len(steps) == 8
    run("finetune", image_root, tmp_path)
    assert len(steps) == 3 * 2 * 3


def run_until_killed(case, root, out, place, calls):
    """SIGKILL at the n-th line that runs in `place`, on whichever thread."""
    lines = itertools.count()

    def trace(frame, event, _):
        if not PLACES[place](frame.f_code):
            return None
        if event == "line" and next(lines) == calls:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace

    threading.settrace(trace)
    sys.settrace(trace)
    run(case, root, out, {"train.checkpoint_minutes": 0.002})
    print("lines:", next(lines))


PLACES = {
    "step": lambda code: code in (Step.__call__.__code__, Step.update.__code__),
    "checkpoint": lambda code: code is Checkpoints.write.__code__,
    "file": lambda code: code.co_filename == files.__file__,
    "boundary": lambda code: code is extract.__wrapped__.__code__,
    "folder": lambda code: code.co_filename == run_folder.__file__ and "flatten" not in code.co_name,
}
# No run has fewer lines in each place, however fast it goes.
LINES = {"step": 170, "checkpoint": 24, "file": 170, "boundary": 40, "folder": 70}


@pytest.mark.parametrize("seed", range(30 if EXHAUSTIVE else 3))
def test_killed_run_ends_the_same(image_root, tmp_path, unbroken, seed):
    case, place = ["podnet", "co2l", "byol"][seed % 3], ["file", "step", "boundary", "checkpoint", "folder"][seed % 5]
    line, out = random.Random(seed).randrange(LINES[place]), tmp_path / "run"
    launched(tmp_path, "ddp", 1, run_until_killed, case, image_root, out, place, line, status=-signal.SIGKILL)
    run(case, image_root, out)
    assert outcome(out) == unbroken(case)


def flip_a_byte(path):
    stored = bytearray(path.read_bytes())
    weights = torch.load(path)["phases"][-1]["changed"]["backbone.conv1.weight"]
    stored[stored.index(bytes(weights.untyped_storage().tolist()))] ^= 1
    path.write_bytes(stored)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


DAMAGE = {
    "flipped": flip_a_byte,
    "cut": lambda path: path.write_bytes(path.read_bytes()[:5000]),
    "pickled code": lambda path: torch.save(torch.load(path) | {"task": Touches(path.with_name("touched"))}, path),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_checkpoint_gives_way_to_the_one_before(image_root, tmp_path, unbroken, monkeypatch, damage):
    stop("finetune", image_root, tmp_path, 8)
    path, warnings = newest(tmp_path), []
    DAMAGE[damage](path)
    monkeypatch.setattr(checkpoint.log, "warning", lambda message, *values: warnings.append(message % values))
    state = Checkpoints(tmp_path / "checkpoints").load()
    assert (state.task, state.phases) == (1, [])
    assert warnings == [f"The checkpoint {path} is damaged; going on from an earlier point."]
    assert not path.with_name("touched").exists()
    run("finetune", image_root, tmp_path)
    assert outcome(tmp_path) == unbroken("finetune")


def test_checkpoint_of_a_newer_format_is_refused(image_root, tmp_path):
    stop("finetune", image_root, tmp_path, 1)
    torch.save(torch.load(newest(tmp_path)) | {"format": checkpoint.FORMAT + 1}, newest(tmp_path))
    with pytest.raises(UserError, match="newer Onward"):
        run("finetune", image_root, tmp_path)


@pytest.mark.parametrize(("step", "epoch", "named"), [(8, 2, "classification, loss"), (11, 2, "the weights")])
def test_divergence_is_named_and_spares_the_checkpoint(image_root, tmp_path, unbroken, step, epoch, named):
    """Step 11 is its task's last, so no loss shows what it has done."""
    steps, update = itertools.count(), Step.update
    with (
        pytest.MonkeyPatch.context() as patch,
        pytest.raises(UserError, match=f"task 2 .*, epoch {epoch}: {named} stopped being .* is kept"),
    ):
        patch.setattr(Step, "update", lambda self, loss: update(self, loss * (torch.nan if next(steps) == step else 1)))
        run("finetune", image_root, tmp_path)
    assert Checkpoints(tmp_path / "checkpoints").load().phases == []
    run("finetune", image_root, tmp_path)
    assert outcome(tmp_path) == unbroken("finetune")


def test_divergence_promises_no_checkpoint_where_there_is_none(train):
    with pytest.raises(UserError, match=r"task 1 .train., epoch \d: .* finite\. Try a lower"):
        train("c100_finetune", {"train.lr": 1e6, "train.first_lr": None, "train.epochs": 5})


def test_fp16_scales_the_loss_and_skips_overflows(image_root, tmp_path, monkeypatch):
    steps, update = itertools.count(), Step.update
    monkeypatch.setattr(Step, "update", lambda self, loss: update(self, loss * (1e30 if next(steps) == 1 else 1)))
    stop("fp16", image_root, tmp_path, 2)
    state = Checkpoints(tmp_path / "checkpoints").load().phases[-1]
    assert state.scaler["scale"] < 2**16
    assert all(tensor.isfinite().all() for tensor in state.changed.values())


def test_only_a_second_ctrl_c_cuts_the_saving_short():
    signals = StopSignals()
    with signals.handled(), pytest.raises(Stopped) as stopped, signals.deferred():
        for number in signal.SIGTERM, signal.SIGTERM, signal.SIGUSR1, signal.SIGINT:
            signal.raise_signal(number)
    assert stopped.value.code == 128 + signal.SIGINT


def test_signal_after_the_last_checkpoint_of_a_phase_is_not_lost():
    signals = StopSignals()
    with signals.handled(), pytest.raises(Stopped), signals.deferred():
        signal.raise_signal(signal.SIGTERM)
