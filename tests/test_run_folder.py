"""A run folder is never clobbered, and what goes wrong around it is said plainly."""

import errno
import json
import os
import shutil

import launching
import pytest
import torch

import tiny
from onward.errors import UserError
from onward.runtime.signals import Stopped
from onward.storage.checkpoint import Checkpoints
from onward.storage.run_folder import RunFolder
from onward.tools.cli import main
from onward.training.step import Step

NAME, SHORT = "c100_finetune", {"scenario.tasks": 2}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


@pytest.fixture(scope="module")
def finished(image_root, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    launching.train(NAME, image_root, folder, SHORT)
    before = contents(folder)
    yield folder
    assert contents(folder) == before


def test_finished_run_leaves_the_documented_files(finished):
    assert {str(path.relative_to(finished)) for path in contents(finished)} == {
        *("recipe.yaml", "summary.json", "metrics.parquet", "predictions.parquet", "model.safetensors"),
        *("tasks/01.safetensors", "tasks/02.safetensors", "tasks/01.pt", "tasks/02.pt", "state.pt"),
    }


def test_finished_run_gives_its_results_again_without_training(finished, image_root, monkeypatch):
    monkeypatch.delattr(Step, "update")
    summary = launching.train(NAME, image_root, finished, SHORT | {"train.checkpoint_minutes": 1})
    assert summary == json.loads((finished / "summary.json").read_text())


def test_other_recipe_is_refused_with_the_keys(finished, image_root):
    with pytest.raises(UserError, match=r"seed is \d+ there and 77 here; train.epochs is 1 there and 3 here"):
        launching.train(NAME, image_root, finished, SHORT | {"seed": 77, "train.epochs": 3})


def test_other_data_is_refused(finished, tmp_path):
    with pytest.raises(UserError, match="on other data"):
        launching.train(NAME, tiny.write_images(tmp_path, seed=1), finished, SHORT)


def test_run_without_its_recipe_is_not_taken_for_this_one(finished, image_root, tmp_path):
    copy = shutil.copytree(finished, tmp_path / "copy", ignore=shutil.ignore_patterns("recipe.yaml"))
    with pytest.raises(UserError, match=r"has lost its recipe\.yaml"):
        launching.train(NAME, image_root, copy, SHORT | {"seed": 77})


def test_run_that_was_killed_before_it_wrote_its_recipe_begins_again(finished, image_root, tmp_path):
    summary = RunFolder(finished).summary() | {"finished": False, "tasks": []}
    RunFolder(tmp_path).write_summary(summary)
    assert launching.train(NAME, image_root, tmp_path, SHORT)["accuracy"] == summary["accuracy"]


def test_folder_of_runs_names_one(finished, tmp_path):
    shutil.copytree(finished, tmp_path / "mine" / "seed0")
    with pytest.raises(UserError, match=r"Did you mean .*/mine/seed0\?"):
        RunFolder(tmp_path).summary()


@pytest.mark.parametrize("command", ["export", "eval", "report"])
def test_mistyped_home_is_a_folder_like_any_other(command, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([command, "~runs/mine"])
    assert "~runs/mine is not a" in capsys.readouterr().err


def test_folder_in_use_is_refused(finished, image_root):
    with RunFolder(finished).lock, pytest.raises(UserError, match="another process is running"):
        launching.train(NAME, image_root, finished, SHORT)


@pytest.mark.parametrize(("file", "message"), [("thesis.tex", "not a run:"), ("summary.json", "not a run folder")])
def test_somebody_elses_folder_is_left_alone(image_root, tmp_path, file, message):
    (tmp_path / file).write_text("{}")
    with pytest.raises(UserError, match=message):
        launching.train(NAME, image_root, tmp_path, SHORT)
    assert contents(tmp_path) == {tmp_path / file: b"{}"}


def test_full_disk_is_named_and_costs_no_checkpoint(train, tmp_path, finished):
    def no_room(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Stopped):
        tiny.signal_at_step(patch, 1)
        train(NAME, SHORT)
    before, save = contents(tmp_path / "run/checkpoints"), Checkpoints.save
    with pytest.MonkeyPatch.context() as patch, pytest.raises(UserError, match=r"\.pt: No space left .* Make room"):
        patch.setattr(Checkpoints, "save", lambda *arguments: (patch.setattr(os, "fsync", no_room), save(*arguments)))
        train(NAME, SHORT | {"train.checkpoint_minutes": 0})
    assert contents(tmp_path / "run/checkpoints") == before
    train(NAME, SHORT)
    assert tiny.distance(tiny.weights(tmp_path / "run"), tiny.weights(finished)) == 0


def test_only_a_full_disk_asks_for_room(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=r"File exists\. Choose a place"):
        RunFolder(tmp_path / "file").write_summary({})


def exhaust_a_gpu():
    raise torch.OutOfMemoryError("CUDA out of memory")


def exhaust_a_gpu_in_inductor():
    from torch._inductor.exc import InductorError

    raise InductorError(RuntimeError("Triton Error [CUDA]: out of memory"), None)


@pytest.mark.parametrize(
    "allocate", [exhaust_a_gpu, exhaust_a_gpu_in_inductor, lambda: torch.empty(2**60, dtype=torch.uint8)]
)
def test_lack_of_memory_says_what_to_change(train, monkeypatch, allocate):
    monkeypatch.setattr(Step, "update", lambda *_: allocate())
    with pytest.raises(UserError, match=r"ran out of memory. Set data.budget_gb=0"):
        train(NAME)
