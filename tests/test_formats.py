"""Run folders of format 1, as they were written then, still open, resume and finish.

Never rewrite them to make a test pass: users have folders like these. A new format gets a new folder beside them,
from `python tests/test_formats.py tests/data/runs-format-N`.
"""

import json
import shutil
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import onward
import tiny
from onward.runtime.signals import Stopped
from onward.storage.checkpoint import Checkpoints
from onward.training.step import Step
from onward.workflows.evaluate import evaluate

STORED = Path(__file__).parent / "data" / "runs-format-1"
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


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(STORED, tmp_path / "runs")


def run_again(folder):
    return onward.train(folder / "recipe.yaml", {"out": folder})


def test_finished_run_opens_and_its_models_load(stored, monkeypatch):
    monkeypatch.delattr(Step, "update")
    assert run_again(stored / "finished") == json.loads((STORED / "finished/summary.json").read_text())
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


if __name__ == "__main__":
    write(Path(sys.argv[1]))
