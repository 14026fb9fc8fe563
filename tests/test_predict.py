"""`onward predict` and `onward eval --on` give the answers of the run's own test."""

import csv
import json
import shutil

import launching
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from test_export import documented

import onward
import tiny
from onward.data import Encoding, convert
from onward.errors import UserError
from onward.tools.cli import main
from onward.workflows import export as exporting
from onward.workflows.evaluate_on import evaluate_on, match_classes

KEYS = {"scenario.base": 4, "scenario.tasks": 2, "train.epochs": 3, "train.lr": 0.01, "train.first_lr": 0.01}


@pytest.fixture(scope="module")
def run(image_root, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    launching.train("c100_ucir", image_root, folder, KEYS | {"views.test.center_fraction": 0.875})
    return folder


def summary(run):
    return json.loads((run / "summary.json").read_text())


def predicted(run, tmp_path, *arguments):
    main(["predict", str(run), *map(str, arguments), "--out", str(tmp_path / "out.csv")])
    return read_rows(tmp_path)


def read_rows(tmp_path):
    with (tmp_path / "out.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def own_answers(run, root, task):
    """By file."""
    rows, files = pq.read_table(run / "predictions.parquet").to_pylist(), sorted(root.glob("val/*/*"))
    return {str(files[r["sample"]]): summary(run)["class_names"][r["classifier"]] for r in rows if r["task"] == task}


@pytest.mark.parametrize(("task", "columns"), [(1, 4), (2, 5)])
def test_predictions_are_the_runs_own(run, image_root, tmp_path, monkeypatch, task, columns):
    monkeypatch.setattr("onward.workflows.scoring.LARGEST_BATCH", 7)
    rows = predicted(run, tmp_path, image_root / "val", "--task", task)
    expected = own_answers(run, image_root, task - 1)
    assert len(rows) == 60 and len(set(expected.values())) > 1 and len(rows[0]) == 1 + 2 * columns
    assert {row["path"]: row["class"] for row in rows if row["path"] in expected} == expected
    for row in rows:
        scores = [float(value) for name, value in row.items() if name.startswith("score")]
        assert scores == sorted(scores, reverse=True)


def test_an_unreadable_image_costs_only_its_own_row(run, image_root, tmp_path, capsys):
    good, answer = next(iter(own_answers(run, image_root, 1).items()))
    (tmp_path / "new").mkdir()
    (tmp_path / "new/a.png").write_text("cut")
    shutil.copy(good, tmp_path / 'new/b, "é".png')
    (tmp_path / "new/notes.txt").write_text("no image")
    with pytest.raises(SystemExit, match="2"):
        predicted(run, tmp_path, tmp_path / "new", "--top", 1)
    assert "a.png" in capsys.readouterr().err
    assert [(row["path"][-10:], row["class"]) for row in read_rows(tmp_path)] == [
        ("/new/a.png", ""),
        ('b, "é".png', answer),
    ]


def test_mistakes_are_named_and_no_other_file_is_replaced(run, image_root, tmp_path, capsys):
    (tmp_path / "out.csv").write_text("path,label\n")
    (tmp_path / "empty").mkdir()
    for arguments, message in [
        (["predict", run, image_root, "--out", tmp_path / "out.csv"], "was not written by"),
        (["predict", run, tmp_path / "empty", "--out", tmp_path / "new.csv"], "there are no images"),
        (["predict", run, tmp_path / "absent", "--out", tmp_path / "new.csv"], "there is no file or folder"),
        (["eval", run, "--on", image_root / "train"], "that it has not trained on"),
        (["eval", run, "--task", 1], "goes with --on"),
    ]:
        with pytest.raises(SystemExit, match="2"):
            main([*map(str, arguments)])
        assert message in capsys.readouterr().err
    assert (tmp_path / "out.csv").read_text() == "path,label\n"


def test_a_run_without_a_classifier_says_what_it_can_do(train, image_root, tmp_path):
    train("c100_sl", {"scenario.tasks": 1})
    with pytest.raises(UserError, match="has no classifier"):
        evaluate_on(tmp_path / "run", image_root)


def test_on_its_own_data_a_run_scores_what_it_did(run, image_root):
    for task in "1", "2":
        main(["eval", str(run), "--on", str(image_root), "--task", task])
    found = [task["on"][str(image_root)] for task in json.loads((run / "evaluation.json").read_text())["tasks"]]
    assert [each["accuracy"] for each in found] == summary(run)["accuracy"]
    assert [(each["images"], each["images_of_other_classes"]) for each in found] == [(20, 40), (30, 30)]


def test_classes_are_matched_by_name_and_data_without_a_split_is_scored_whole(run, image_root, tmp_path):
    answers, names = own_answers(run, image_root, 1), summary(run)["class_names"][3:]
    for name in names:
        shutil.copytree(image_root / "val" / name, tmp_path / "other" / name.upper())
    shutil.copytree(image_root / "val" / names[0], tmp_path / "other/A stranger")
    shutil.copy(image_root / "train" / names[0] / "0.png", tmp_path / "other" / names[0].upper() / "trained.png")
    found = evaluate_on(run, tmp_path / "other", out=tmp_path)
    right = {name: [answers[str(file)] == name for file in (image_root / "val" / name).iterdir()] for name in names}
    assert found["classes"] == [{"name": n, "images": 5, "accuracy": 20 * sum(right[n])} for n in names]
    assert found["images_of_other_classes"] == 5 and found["among_shared_classes"] >= found["accuracy"]


def test_names_are_folded_only_where_that_is_safe():
    ours = ["sea_lion", "a", "A", "cat"]
    assert match_classes(["Sea Lion", "A", "CAT", "Cat", "dog"], ours, "data").tolist() == [0, 2, -1, -1, -1]
    with pytest.raises(UserError, match=r"such as 'n01', and the run's such as 'sea_lion'"):
        match_classes(["n01"], ours, "data")


def scores_of(rows, names):
    ranked = [[*row.values()][1:] for row in rows]
    return torch.tensor([[float(cells[cells.index(name) + 1]) for name in names] for cells in ranked])


def test_files_are_prepared_as_the_runs_shards_were(tmp_path, monkeypatch):
    pytest.importorskip("ffcv")
    monkeypatch.setattr(exporting, "find_spec", lambda _: None)
    root = tiny.write_images(tmp_path / "set", classes=4, test=1) / "train"
    shards = convert(root, tmp_path / "shards", encoding=Encoding(max_side=19, lossless_side=17, jpeg_quality=10))
    keys = KEYS | {"scenario.tasks": 1, "scenario.order": "natural", "scenario.increment": 4}
    last = launching.train("c100_finetune", tmp_path / "shards", tmp_path / "run", keys)["last"]
    for data in root, tmp_path / "shards":
        found = evaluate_on(tmp_path / "run", data)
        assert (found["images"], found["accuracy"]) == (len(shards.test), last)

    assert set(shards.test.shard.index["jpeg"].to_pylist()) == {False, True}
    files, stored = [root / shards.test.name(sample) for sample in range(len(shards.test))], []
    for sample, size in enumerate(shards.test.measure(np.arange(len(files)))):
        shards.test.read(np.array([sample]), np.zeros(1, np.int64), pixels := np.empty(3 * size.prod(), np.uint8))
        Image.fromarray(pixels.reshape(*size, 3)).save(tmp_path / f"{sample}.png")
        stored.append(tmp_path / f"{sample}.png")
    folder, model = exporting.export(tmp_path / "run"), onward.load(tmp_path / "run").requires_grad_(False)
    from_files = documented["preprocess"](folder, files)
    card = json.loads((folder / "model.json").read_text())
    card["preprocessing"]["shards"] = None
    (folder / "model.json").write_text(json.dumps(card))
    from_shards, unprepared = (documented["preprocess"](folder, each) for each in (stored, files))
    assert torch.equal(from_files, from_shards) and not torch.equal(unprepared, from_shards)
    scores = scores_of(predicted(tmp_path / "run", tmp_path, *files), model.class_names)
    torch.testing.assert_close(scores, model(from_files), atol=1e-3, rtol=1e-3)


def test_sixteen_bit_images_keep_the_runs_scale(tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "find_spec", lambda _: None)
    root = tiny.write_images(tmp_path / "set", classes=2)
    for file in root.rglob("*.png"):
        Image.fromarray(np.asarray(Image.open(file).convert("L")).astype(np.uint16) * 16).save(file)
    launching.train("c100_finetune", root, tmp_path / "run", {"scenario.tasks": 1})
    Image.fromarray(np.full((16, 16), 200, np.uint16)).save(dark := tmp_path / "dark.png")
    Image.fromarray(np.full((16, 16), 200 >> 4, np.uint8)).save(same := tmp_path / "same.png")
    one, other = predicted(tmp_path / "run", tmp_path, dark, same)
    assert float(one["score"]) == pytest.approx(float(other["score"]), rel=1e-4)
    assert torch.equal(*documented["preprocess"](exporting.export(tmp_path / "run"), [dark, same]))
