"""A result belongs to its data and its code."""

import json
import os
import shutil
from pathlib import Path

import pytest
from test_report import rows, write  # noqa: F401

import onward
from onward.errors import UserError
from onward.loading.recipes import load_recipe, write_recipe
from onward.storage.evaluations import add_evaluation
from onward.storage.provenance import data_differences
from onward.storage.run_folder import RunFolder
from onward.tools.cli import main
from onward.workflows import export as exporting
from onward.workflows.evaluate import evaluate
from onward.workflows.train import train_resolved

RELEASED, NOW = {"fingerprint": "sampled"}, {"fingerprint": "whole", "fingerprint_v1": "sampled"}
SWAPPED = NOW | {"fingerprint": "two images swapped"}
RELEASED_PAIR = {"fingerprint": "sampled+sampled", "each": [RELEASED, RELEASED]}
PAIR = {"fingerprint": "whole+whole", "each": [NOW, NOW]}
ONE_TASK = {"scenario.tasks": 1}


@pytest.mark.parametrize(
    ("one", "other", "differences"),
    [
        (RELEASED, NOW, []),
        (RELEASED, RELEASED, []),
        (RELEASED_PAIR, PAIR, []),
        (RELEASED_PAIR, PAIR | {"each": [NOW, NOW | {"fingerprint_v1": "other"}]}, ["data"]),
        ({"fingerprint": "whole"}, NOW, ["data"]),
        (NOW, SWAPPED, ["data"]),
        (NOW, NOW | {"transfer": {"a": "1"}, "weights": "1"}, []),
        (NOW | {"transfer": {"a": "1"}}, NOW | {"transfer": {"a": "2", "b": "3"}}, ["data in the transfer set a"]),
        (NOW | {"weights": "1"}, NOW | {"weights": "2"}, ["starting weights"]),
    ],
)
def test_what_both_record_is_compared(one, other, differences):
    assert data_differences(one, other) == data_differences(other, one) == differences


@pytest.mark.parametrize(
    ("records", "averaged"),
    [
        ([RELEASED, NOW, NOW], ["3"]),
        ([RELEASED_PAIR, PAIR], ["2"]),
        ([NOW, SWAPPED, NOW], ["1", "2"]),
        ([RELEASED, NOW, SWAPPED, RELEASED], ["1", "1", "2"]),
        ([NOW | {"weights": "1"}, NOW | {"weights": "2"}, NOW | {"weights": "1"}], ["1", "2"]),
        ([NOW | {"transfer": {"a": "1"}}, NOW | {"transfer": {"a": "2"}}], ["1", "1"]),
        ([RELEASED, NOW | {"transfer": {"a": "1"}}], ["2"]),
    ],
)
def test_reports_average_only_runs_on_the_same_data(write, records, averaged):  # noqa: F811
    for seed, record in enumerate(records):
        write(f"runs/{seed}", f"c100_bsce seed={seed}", data=record)
    assert sorted(row["Runs"] for row in rows().values()) == averaged


def test_a_released_run_is_averaged_with_a_seed_of_today(tmp_path):
    """Fails for a new key that `NEWER_KEYS` lacks."""
    released = Path(__file__).parent / "data/runs-format-1/finished"
    today = shutil.copytree(released, tmp_path / "today")
    write_recipe(today / "recipe.yaml", RunFolder(released).recipe().model_copy(update={"seed": 1}))
    assert {label: row["Runs"] for label, row in rows(str(released), str(today)).items()} == {"replay": "2"}


def test_a_sweeps_run_refuses_data_that_changed_after_the_check(tmp_path):
    with pytest.raises(UserError, match="the sweep began on other data"):
        train_resolved(load_recipe("digits", {"out": tmp_path / "run"}), None, NOW)
    assert not (tmp_path / "run").exists()


@pytest.fixture
def edited(train, tmp_path, monkeypatch):
    """The digest of a run whose code was edited afterwards."""
    monkeypatch.setattr(exporting, "find_spec", lambda _: None)
    (file := tmp_path / "mine.py").write_text("from onward.methods import Baseline as Mine")
    train("c100_replay", ONE_TASK | {"method.name": f"{file}:Mine"})
    file.write_text(file.read_text() + "\nedited = True")
    return RunFolder(tmp_path / "run").recipe().code_digest


def test_a_saved_recipe_does_not_lend_its_digest_to_edited_code(edited, tmp_path):
    saved = tmp_path / "run/recipe.yaml"
    with pytest.raises(UserError, match=f"holds another run .*add code_digest={edited}"):
        onward.train(saved)
    onward.train(saved, [f"out={tmp_path / 'unasked'}"])
    onward.train(saved, {"out": tmp_path / "asked", "code_digest": edited})
    assert RunFolder(tmp_path / "unasked").recipe().code_digest not in (edited, None)
    assert RunFolder(tmp_path / "asked").recipe().code_digest == edited


@pytest.mark.parametrize(("command", "written"), [("export", "export"), ("eval", "evaluation.json")])
def test_saved_weights_meet_edited_code_only_on_request(edited, tmp_path, capsys, command, written):
    for more in [], ["code_digest=sha-another"]:
        with pytest.raises(SystemExit, match="2"):
            main([command, str(tmp_path / "run"), *more])
    assert f"add code_digest={edited}" in capsys.readouterr().err and not (tmp_path / "run" / written).exists()
    main([command, str(tmp_path / "run"), f"code_digest={edited}"])
    assert (tmp_path / "run" / written).exists()


def test_second_eval_keeps_what_the_first_found(train, tmp_path, image_root):
    train("c100_sl", ONE_TASK)
    first = evaluate(tmp_path / "run", {"evaluation.transfer": [str(image_root)]})
    evaluate(tmp_path / "run", {"evaluation.linear_probe": {"epochs": 1, "batch_size": 8}})
    (file,) = (tmp_path / "run").glob("evaluation*.json")
    last = json.loads(file.read_text())["tasks"][-1]
    assert last["transfer"] == first["tasks"][-1]["transfer"] and len(last["linear_probe"]) == 1


def test_figure_that_is_measured_again_survives_in_a_copy(tmp_path):
    path = tmp_path / "evaluation.json"
    for accuracy in 10.0, 20.0, 20.0, 30.0:
        add_evaluation(path, {"tasks": [{"linear_probe": [accuracy]}]})
    found = {file.stem: json.loads(file.read_text())["tasks"][0]["linear_probe"] for file in tmp_path.glob("e*")}
    assert found == {"evaluation-1": [10], "evaluation-2": [20], "evaluation": [30]}


def test_failed_export_keeps_the_earlier_one(train, tmp_path, monkeypatch):
    def files():
        return {path.name: path.read_bytes() for path in (tmp_path / "run/export").iterdir()}

    def failing(function, after, error):
        calls = iter(range(100))

        def call(*arguments):
            if next(calls) == after:
                raise error
            return function(*arguments)

        return call

    monkeypatch.setattr(exporting, "find_spec", lambda _: None)
    train("c100_finetune", {"scenario.tasks": 2})
    exporting.export(tmp_path / "run", task=1)
    before = files()
    for owner, name, after, error in (os, "fsync", 2, OSError(28, "full")), (Path, "replace", 4, KeyboardInterrupt()):
        with monkeypatch.context() as patch, pytest.raises((UserError, KeyboardInterrupt)):
            patch.setattr(owner, name, failing(getattr(owner, name), after, error))
            exporting.export(tmp_path / "run", task=2)
        assert files() == before
