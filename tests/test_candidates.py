"""A faster path is taken only once it has proved right and faster, and its failure costs a run nothing."""

import json
import os
import sys
from dataclasses import replace

import pytest
import torch
from launching import launched

import tiny
from onward import ranks
from onward.kernels import segments
from onward.models.resnet import BLOCKS
from onward.runtime import candidates
from onward.runtime.candidates import Verdict, accepted_on, store_verdict, stored_verdict
from onward.runtime.hardware import join_ranks
from onward.runtime.progress import log
from onward.tools.cli import main
from onward.workflows import trials

CPU = candidates.Card(torch.device("cpu"), torch.float32)
SMALL = {"model.width": 4, "train.batch_size": 4, "train.precision": "fp32", "train.compile": "aot_eager"}


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.setenv("ONWARD_DATA", str(tmp_path / "cache"))
    monkeypatch.setitem(BLOCKS, "resnet18", (2,))
    yield
    candidates.use(())


def timed_as(monkeypatch, seconds):
    """The proven path takes 2 s, and a path with a candidate these."""
    outcome = trials.outcome
    monkeypatch.setattr(trials, "TIMED_STEPS", 1)
    monkeypatch.setattr(
        trials, "outcome", lambda keys, used: replace(outcome(keys, used), started=0, ended=seconds if used else 2)
    )


def test_a_candidate_must_be_right(monkeypatch):
    timed_as(monkeypatch, 1)
    assert trials.judged("fused_norm", [], SMALL) == Verdict(True, "its step is 2.00 times as fast as the proven one")
    monkeypatch.setattr(segments, "relu_gradient", lambda upstream, *_: upstream)
    wrong = trials.judged("fused_norm", [], SMALL)
    assert not wrong.accepted and "gradients or statistics are off" in wrong.reason


@pytest.mark.parametrize(("seconds", "accepted"), [(4, True), (8, False)])
def test_runs_in_turns_must_beat_one_after_another(monkeypatch, seconds, accepted):
    timed_as(monkeypatch, seconds)
    verdict = trials.judged("interleaved_runs", [], SMALL | {"train.compile": False})
    assert verdict == Verdict(accepted, f"its step is {8 / seconds:.2f} times as fast as the proven one")


MEETING = """
import torch
from onward import ranks
from onward.runtime import candidates, hardware
hardware.join_ranks()
card = candidates.Card(torch.device("cpu"), torch.float32, ranks.count())
candidates.store_verdict(candidates.JOINT, card, candidates.Verdict(True, str(ranks.from_each(ranks.index()))))
"""


def hold_joint_trial(cache):
    os.environ["ONWARD_DATA"] = str(cache)
    join_ranks()
    command = [sys.executable, "-c", MEETING]
    trials.hold_trial(candidates.JOINT, CPU._replace(ranks=2), command, trials.environment_together(), 120)
    ranks.leave()


def test_ranks_meet_again_for_a_joint_trial_whose_verdict_holds_for_their_number(tmp_path):
    launched(tmp_path, "ddp", 2, hold_joint_trial, tmp_path / "cache")
    assert stored_verdict(candidates.JOINT, CPU._replace(ranks=2)) == Verdict(True, "[0, 1]")
    assert accepted_on(CPU._replace(ranks=4)) == []


@pytest.mark.parametrize(
    ("code", "limit_s", "reason"),
    [
        ("raise SystemExit('no kernel image')", 60, "status 1 (no kernel image)"),
        ("while True: pass", 0.2, "over 0.2 s"),
    ],
)
def test_a_crash_or_a_hang_is_a_verdict_that_is_reported_once(monkeypatch, code, limit_s, reason):
    warnings = []
    monkeypatch.setattr(log, "warning", lambda message, *values: warnings.append(message % values))
    for _ in range(2):
        trials.hold_trial("fused_norm", CPU, [sys.executable, "-c", code], os.environ, limit_s)
    assert len(warnings) == 1 and reason in warnings[0] and reason in stored_verdict("fused_norm", CPU).reason
    assert accepted_on(CPU) == []


def test_a_verdict_holds_for_its_versions_and_precision_alone(monkeypatch):
    store_verdict("fused_norm", CPU, Verdict(True, "faster"))
    assert accepted_on(CPU) == ["fused_norm"] and accepted_on(CPU._replace(dtype=torch.float16)) == []
    monkeypatch.setattr(torch, "__version__", "0.1")
    assert accepted_on(CPU) == []


def test_a_run_records_its_candidates_and_trains_the_same(train, tmp_path):
    keys = {"scenario.tasks": 1, "train.first_lr": 0.001}
    assert train("c100_bsce", keys, "proven")["provenance"]["hardware"]["candidates"] == []
    fused = train("c100_bsce", keys | {"train.compile": "aot_eager", "train.candidates": ["fused_norm"]})
    assert fused["provenance"]["hardware"]["candidates"] == ["fused_norm"]
    assert tiny.distance(tiny.weights(tmp_path / "run"), tiny.weights(tmp_path / "proven")) < 1e-5


def test_counts_need_no_gpu_and_show_what_the_candidates_save(tmp_path, monkeypatch):
    monkeypatch.setitem(BLOCKS, "resnet18", (1,))
    main(["bench", "c100_sl", "data.classes=40", "--count", "--against", "none", "--json", str(tmp_path / "counts")])
    proven, faster = json.loads((tmp_path / "counts").read_text())["results"][0]["contenders"].values()
    layers, maps_gb = 3, 2 * 64 * 64 * 34**2 * 2 / 1e9
    # No schedule can pass over a layer's maps less often than three times forwards and four times backwards.
    assert 7 * layers * maps_gb < faster["gb_outside_convolutions"] < proven["gb_outside_convolutions"]
    assert faster["launches"] < proven["launches"] and faster["collectives"] == 2 * layers


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in candidates.CANDIDATES if name != candidates.JOINT])
def test_candidate_is_right_on_this_gpu(name):
    assert "times as fast" in trials.judged(name, [], trials.keys_for(name, "bf16")).reason
