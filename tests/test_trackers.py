"""Each tracker gets every point once, however a run was stopped. All of them write to local files only."""

import json
import os
import sys
import threading
from importlib.util import find_spec

import launching
import pytest

import tiny
from onward.errors import UserError
from onward.runtime.signals import Stopped
from onward.storage import trackers
from onward.storage.trackers import TRACKERS, TensorBoard

NAME, SHORT = "c100_finetune", {"scenario.tasks": 2, "train.epochs": 2}
OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}


def expected(out):
    accuracies = json.loads((out / "summary.json").read_text())["accuracy"]
    series = {"train/loss": [row["loss"] for row in tiny.metrics(out)], "accuracy/classifier": accuracies}
    return {name: [(step, pytest.approx(y)) for step, y in enumerate(ys, 1)] for name, ys in series.items()}


def in_tensorboard(out):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(out / "trackers/tensorboard"), purge_orphaned_data=False).Reload()
    return {name: [(event.step, event.value) for event in events.Scalars(name)] for name in expected(out)}


def track_a_run_that_repeats_an_epoch(root, folder):
    os.environ.update(OFFLINE)
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    os.chdir(folder)  # where MLflow's default store goes
    os.environ.update({f"WANDB_{kind}_DIR": str(folder) for kind in ("CACHE", "CONFIG", "DATA")})
    import mlflow
    import wandb

    sent, log = [], wandb.Run.log
    wandb.Run.log = lambda self, point, **options: (sent.append((self.id, point)), log(self, point, **options))
    out, keys = folder / "run", SHORT | {"trackers": ["tensorboard", "wandb", "mlflow"]}
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Stopped):
        tiny.signal_at_step(patch, 10)
        launching.train(NAME, root, out, keys)
    max((out / "checkpoints").iterdir()).unlink()  # as after a kill: the trackers are ahead of the checkpoint
    launching.train(NAME, root, out, keys)

    assert in_tensorboard(out) == expected(out)
    client = mlflow.MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("onward").experiment_id])
    assert run.data.params["method.name"] == "finetune" and len({run_id for run_id, _ in sent}) == 1
    for (name, points), axis in zip(expected(out).items(), ("epoch", "task"), strict=True):
        assert [(point.step, point.value) for point in client.get_metric_history(run.info.run_id, name)] == points
        assert [(point[axis], point[name]) for _, point in sent if name in point] == points


@pytest.mark.skipif(not all(map(find_spec, TRACKERS)), reason="needs the [trackers] extra")
def test_resumed_run_doubles_no_point(image_root, tmp_path):
    launching.launched(tmp_path, "ddp", 1, track_a_run_that_repeats_an_epoch, image_root, tmp_path)


def test_only_the_first_rank_logs(image_root, tmp_path):
    pytest.importorskip("tensorboard")
    out, keys = tmp_path / "run", SHORT | {"trackers": ["tensorboard"], "train.epochs": 1}
    launching.launched(tmp_path, "ddp", 2, launching.train, NAME, image_root, out, keys)
    assert len([*out.glob("trackers/tensorboard/*")]) == 1 and in_tensorboard(out) == expected(out)


def test_tracker_that_comes_late_or_fails_once_catches_up(train, tmp_path, monkeypatch):
    pytest.importorskip("tensorboard")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Stopped):
        tiny.signal_at_step(patch, 7)
        train(NAME, SHORT)

    def fail_once(*_):
        monkeypatch.undo()
        raise ConnectionError

    monkeypatch.setattr(TensorBoard, "send", fail_once)
    train(NAME, SHORT | {"trackers": ["tensorboard"]})
    assert in_tensorboard(tmp_path / "run") == expected(tmp_path / "run")


def test_tracker_that_hangs_does_not_hold_up_training(train, tmp_path, monkeypatch):
    pytest.importorskip("tensorboard")
    answer, warnings = threading.Event(), []
    monkeypatch.setattr(TensorBoard, "send", lambda *_: answer.wait())
    monkeypatch.setattr(trackers, "FINISH_S", 0)
    monkeypatch.setattr(trackers.log, "warning", lambda text, *values: warnings.append(text % values))
    try:
        assert train(NAME, SHORT | {"trackers": ["tensorboard"]})["finished"]
        assert warnings == ["tensorboard has missed 6 point(s). The run folder has them all."]
    finally:
        answer.set()


def test_tracker_that_never_starts_is_named(train, monkeypatch):
    pytest.importorskip("tensorboard")
    monkeypatch.setattr(trackers.Courier, "run", lambda _: None)
    monkeypatch.setattr(trackers, "START_S", 0)
    with pytest.raises(UserError, match="tensorboard did not start: it gave no answer"):
        train(NAME, SHORT | {"trackers": ["tensorboard"]})


def test_missing_library_is_named_before_anything_is_written(train, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match=r"wandb is not installed.*\[trackers\] extra"):
        train(NAME, {"trackers": ["wandb"]})
    assert not (tmp_path / "run").exists()
