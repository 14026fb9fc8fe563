"""Odd paths, damaged run folders and Ctrl-C get a result or one clear message."""

import errno
import os
import shutil
import subprocess
import sys

import launching
import pyarrow.parquet as pq
import pytest
from filelock import FileLock

import tiny
from onward.errors import UserError, suggestion
from onward.runtime.signals import Stopped
from onward.storage.run_folder import RunFolder
from onward.tools.cli import main

NAME = "c100_finetune"


@pytest.fixture(scope="module")
def runs(image_root, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    launching.train(NAME, image_root, folder / "finished", {})
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Stopped):
        tiny.signal_at_step(patch, 7)
        launching.train(NAME, image_root, folder / "stopped", {})
    assert RunFolder(folder / "stopped").summary()["tasks"]
    return folder


def damage(path, how):
    path.unlink() if how == "missing" else path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def test_colon_in_a_relative_out(image_root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    launching.train(NAME, image_root, "run-12:30", {})
    assert set(pq.read_table(tmp_path / "run-12:30/predictions.parquet")["task"].to_pylist()) == {0, 1, 2}


@pytest.mark.parametrize("how", ["missing", "cut"])
@pytest.mark.parametrize("file", ["summary.json", "recipe.yaml", "predictions.parquet"])
def test_resume_names_a_lost_file_before_training(runs, train, tmp_path, monkeypatch, file, how):
    damage(shutil.copytree(runs / "stopped", tmp_path / "run") / file, how)
    monkeypatch.delattr("onward.workflows.train.run_into")
    with pytest.raises(UserError, match=file):
        train(NAME)


def test_resume_needs_neither_metrics_nor_earlier_models(runs, train, tmp_path):
    damage(shutil.copytree(runs / "stopped", tmp_path / "run") / "metrics.parquet", "cut")
    damage(tmp_path / "run/tasks/01.safetensors", "missing")
    assert train(NAME)["accuracy"] == RunFolder(runs / "finished").summary()["accuracy"]
    assert len(tiny.metrics(tmp_path / "run")) == 3


def test_finished_run_gives_its_results_and_names_what_it_has_lost(runs, train, tmp_path, monkeypatch):
    damage(shutil.copytree(runs / "finished", tmp_path / "run") / "predictions.parquet", "cut")
    damage(tmp_path / "run/model.safetensors", "missing")
    warnings = []
    monkeypatch.setattr("onward.runtime.progress.log.warning", lambda _, files: warnings.append(files))
    assert train(NAME)["finished"] and warnings == ["model.safetensors, predictions.parquet"]


@pytest.mark.parametrize("how", ["missing", "cut"])
@pytest.mark.parametrize("file", ["summary.json", "recipe.yaml", "tasks/03.safetensors"])
@pytest.mark.parametrize("command", ["eval", "export"])
def test_eval_and_export_name_a_lost_file(runs, tmp_path, capsys, command, file, how):
    damage(shutil.copytree(runs / "finished", tmp_path / "run") / file, how)
    with pytest.raises(SystemExit, match="2"):
        main([command, str(tmp_path / "run")])
    assert file in capsys.readouterr().err


def test_recipe_that_was_cut_near_its_end_does_not_pass_with_defaults(runs, tmp_path):
    whole = (runs / "finished/recipe.yaml").read_bytes().rstrip()
    for lost in range(1, 60):
        (tmp_path / "recipe.yaml").write_bytes(whole[:-lost])
        with pytest.raises(UserError, match=r"recipe\.yaml"):
            RunFolder(tmp_path).recipe()


def test_finished_run_opens_on_a_read_only_disk(runs, image_root, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(FileLock, "acquire", refuse)
    assert launching.train(NAME, image_root, runs / "finished", {})["finished"]
    with pytest.raises(UserError, match="Read-only file system"):
        launching.train(NAME, image_root, runs / "stopped", {})


def test_out_is_refused_where_it_would_be_read_as_data(tmp_path):
    root = tiny.write_images(tmp_path / "set", classes=6)
    for data, out in (root, root / "train/run"), (root / "train", root / "train/class00/run"):
        with pytest.raises(UserError, match="would be read as data"):
            launching.train(NAME, data, out, {})
        assert not out.exists()
    for _ in range(2):
        assert launching.train(NAME, root, root / "runs/mine", {"scenario.tasks": 1})["finished"]


@pytest.mark.parametrize("name", ["x" * 300, "é" * 130, "x/" * 2100], ids=["name", "bytes", "path"])
def test_path_that_is_too_long(image_root, tmp_path, capsys, name):
    with pytest.raises(UserError, match=r"long|255"):
        launching.train(NAME, image_root, tmp_path / name, {})
    with pytest.raises(SystemExit, match="2"):
        main(["report", name])
    assert "too long" in capsys.readouterr().err


def test_paths_and_classes_beyond_ascii_in_an_ascii_locale(tmp_path):
    root = tiny.write_images(tmp_path / "données", classes=2)
    for split in "train", "val":
        (root / split / "class01").rename(root / split / "猫")
    keys = tiny.arguments(tiny.overrides(NAME, root, tmp_path / "résumé", {"scenario.tasks": 1}))
    locale = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = subprocess.run([sys.executable, "-m", "onward.run", NAME, *keys], env=locale, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert set(RunFolder(tmp_path / "résumé").summary()["class_names"]) == {"class00", "猫"}


def test_ctrl_c_ends_a_command_with_one_line(monkeypatch, capsys):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("onward.tools.report.table.tabulate", interrupted)
    with pytest.raises(SystemExit, match="130"):
        main(["report", "runs"])
    assert capsys.readouterr().err == "onward: stopped by Ctrl-C\n"


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("ewc", None), ("train.banana", None), ("UCRI", "ucir"), ("lr", "train.lr"), ("train.epoch", "train.epochs")],
)
def test_only_a_close_name_is_suggested(typed, meant):
    hint = suggestion(typed, ["ucir", "bsce", "train.lr", "train.epochs"])
    assert str(UserError(f"No such name. {hint}")) == "No such name." + (f" Did you mean '{meant}'?" if meant else "")
