"""Run folders of every format, as they were written then, still open, resume and finish.

Never rewrite them to make a test pass: users have folders like these. A new format gets a new folder beside them,
from `python tests/test_formats.py tests/data/runs-format-N`.
"""

import json
import shutil
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch

import onward
import tiny
from onward.errors import UserError
from onward.runtime.signals import Stopped
from onward.storage.checkpoint import Checkpoints
from onward.training.step import Step
from onward.workflows.evaluate import evaluate

DATA = Path(__file__).parent / "data"
KEYS = {
    **{"model": {"backbone": "resnet32", "width": 4, "gates": "none"}, "framework": None, "method.name": "replay"},
    **{"scenario": {"base": 2, "tasks": 2, "fraction": 0.1, "test_per_class": 10}, "memory.per_class": 2},
    **{"data.image_size": 8, "train": {"epochs": 2, "batch_size": 16, "precision": "fp32"}},
}
STEPS, STOPPED_AT = 10, 9


def write(folder):
    onward.train("digits", KEYS | {"out": folder / "finished"})
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Stopped):
        tiny.signal_at_step(patch, STOPPED_AT)
        onward.train("digits", KEYS | {"out": folder / "interrupted"})
    for path in [*Checkpoints(folder / "interrupted/checkpoints").paths()[1:], *folder.glob("*/.lock")]:
        path.unlink()


@pytest.fixture(params=[1, 2])
def stored(tmp_path, request):
    return shutil.copytree(DATA / f"runs-format-{request.param}", tmp_path / "runs")


def run_again(folder):
    return onward.train(folder / "recipe.yaml", {"out": folder})


def test_finished_run_opens_and_its_models_load(stored, monkeypatch):
    monkeypatch.delattr(Step, "update")
    then = json.loads((stored / "finished/summary.json").read_text())
    assert run_again(stored / "finished") == then
    assert onward.load(stored / "finished", task=1).class_names == then["class_names"][:2]
    assert len(evaluate(stored / "finished")["accuracy"]) == 2


def test_interrupted_run_ends_as_the_finished_one_did(stored, monkeypatch):
    steps, update = [], Step.update
    monkeypatch.setattr(Step, "update", lambda *arguments: steps.append(update(*arguments)))
    resumed, finished = stored / "interrupted", stored / "finished"
    summary, then = run_again(resumed), json.loads((finished / "summary.json").read_text())
    assert len(steps) == STEPS - STOPPED_AT and summary["finished"] and summary.keys() >= then.keys()
    assert (
        tiny.distance(*tiny.common_rows(tiny.weights(resumed), tiny.weights(finished))) < 1e-4
    )  # other CPUs round otherwise
    losses = [[row["loss"] for row in tiny.metrics(folder)] for folder in (resumed, finished)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    for table in "metrics.parquet", "predictions.parquet":
        now, before = pq.read_table(resumed / table), pq.read_table(finished / table)
        assert now.num_rows == before.num_rows and set(now.schema) >= set(before.schema)


@pytest.mark.parametrize("method", ["framework", "strategy", "icarl"])
def test_released_runs_of_wrapped_and_changed_methods_finish_as_they_began(tmp_path, method):
    """PODNet was stopped in a second phase, and PFR carries its momentum. Each is stopped once more after migrating."""
    shutil.unpack_archive(DATA / "runs-format-1-methods.zip", tmp_path)
    resumed, finished = tmp_path / method / "interrupted", tmp_path / method / "finished"
    tiny.stopped_at(0, lambda: run_again(resumed))
    assert run_again(resumed)["accuracy"] == pytest.approx(run_again(finished)["accuracy"])
    # In the first block, the statistics of the gated stream are no longer kept apart from the plain one's.
    ours, then = ({k: w for k, w in tiny.weights(run).items() if "layer1.0.bn" not in k} for run in (resumed, finished))
    assert tiny.distance(ours, then) < 1e-4
    images = torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    for task in 1, 3:
        torch.testing.assert_close(
            *(onward.load(run, task)(images) for run in (resumed, finished)), atol=1e-2, rtol=1e-2
        )


def test_a_stored_run_of_format_2_can_be_continued(tmp_path):
    more = {"continue_from": DATA / "runs-format-2/finished", "scenario.tasks": 3}
    continued = onward.train("digits", KEYS | more | {"out": tmp_path / "continued"})
    onward.train("digits", KEYS | {"scenario.tasks": 3, "out": tmp_path / "whole"})
    assert len(continued["accuracy"]) == 3
    assert tiny.distance(tiny.weights(tmp_path / "continued"), tiny.weights(tmp_path / "whole")) < 1e-3
    with pytest.raises(UserError, match=r"wrote none: start from its backbone with model\.weights"):
        onward.train(
            "digits", KEYS | more | {"continue_from": DATA / "runs-format-1/finished", "out": tmp_path / "old"}
        )


if __name__ == "__main__":
    write(Path(sys.argv[1]))
