"""Runs that go on from others: `continue_from`, `model.weights`, and `scenario.tasks` as a cut of the whole."""

import json
import shutil
from argparse import Namespace

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import torchvision
from safetensors.torch import load_file, save_file

import onward
import tiny
from onward.data.scenario import class_order
from onward.errors import UserError
from onward.loading.recipes import load_recipe
from onward.models.backbones import build_backbone
from onward.storage.summary import read_analyses
from onward.tools.report.groups import facts
from onward.tools.report.runs import read_runs
from onward.training.step import Step
from onward.workflows.evaluate import evaluate

CASES = {
    "framework": ("c100_podnet_ours", {"scenario.label_noise": 0.2, "scenario.fraction": 0.8}),
    "momentum": ("c10_co2l", {}),
    "strategy": ("c100_slmlp", {"method.strategy": "lwf"}),
    "growth": ("c100_replay", {"method.name": tiny.plugin("growing.py:Growing")}),
    "reservoir": ("c100_replay", {"method.name": tiny.plugin("reservoir.py:Reservoir")}),
}


def outcome(folder):
    summary = json.loads((folder / "summary.json").read_text())
    return {
        "summary": summary | {"tasks": [task | {"seconds": 0} for task in summary["tasks"]], "provenance": None},
        "metrics": [row | {"images_per_s": 0} for row in tiny.metrics(folder)],
        "predictions": pq.read_table(folder / "predictions.parquet").to_pylist(),
        "models": {path.name: path.read_bytes() for path in folder.rglob("*.safetensors")},
    }


@pytest.mark.parametrize("case", CASES)
def test_more_tasks_of_the_same_data_give_the_run_planned_whole(train, tmp_path, case):
    name, keys = CASES[case]
    train(name, keys, "whole")
    train(name, keys | {"scenario.tasks": 2}, "begun")
    go_on = lambda: train(name, keys | {"continue_from": tmp_path / "begun"})  # noqa: E731
    tiny.stopped_at(1, go_on)
    go_on()
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")


def test_a_single_task_goes_on_with_keys_that_it_had_no_use_for(train, tmp_path):
    later = {"method.strategy": "cassle", "method.lambdas.cassle": 2}
    whole = train("c100_simclr", later, "whole")
    train("c100_simclr", {"scenario.tasks": 1}, "begun")
    train("c100_simclr", later | {"continue_from": tmp_path / "begun"})
    assert tiny.distance(tiny.weights(tmp_path / "run"), tiny.weights(tmp_path / "whole")) == 0
    assert evaluate(tmp_path / "run")["accuracy_matrix"] == whole["accuracy_matrix"]


def with_classes(image_root, folder, labels):
    for split in "train", "val":
        for label in labels:
            shutil.copytree(image_root / split / f"class{label:02}", folder / split / f"class{label:02}")
    return folder


@pytest.fixture
def months(train, image_root, tmp_path):
    """A finished run on four classes, and data with four more whose names sort among them."""
    keys = {"scenario.order": "natural", "scenario.tasks": None}
    train("c100_podnet", keys | {"data.root": with_classes(image_root, tmp_path / "may", [1, 3, 5, 7])}, "begun")
    root = with_classes(image_root, tmp_path / "june", range(8))
    return root, keys | {"data.root": root, "continue_from": tmp_path / "begun"}


def test_added_classes_need_only_the_exemplars_of_the_old(train, tmp_path, months, monkeypatch):
    root, keys = months
    planned = keys | {"continue_from": None, "scenario.order": [1, 3, 5, 7, 0, 2, 4, 6]}
    train("c100_podnet", planned, "whole")
    for path in training_files(tmp_path / "begun", tmp_path / "may", keep=False):
        (root / path).unlink()
    steps, update = [], Step.update
    monkeypatch.setattr(Step, "update", lambda *arguments: steps.append(update(*arguments)))
    train("c100_podnet", keys)
    ours, whole = outcome(tmp_path / "run"), outcome(tmp_path / "whole")
    for name in "01.safetensors", "02.safetensors":  # whose heads have fewer rows
        del ours["models"][name], whole["models"][name]
    assert ours == whole and len(steps) == (4 + 2 * 3) + (5 + 2 * 3)
    assert onward.load(tmp_path / "run", task=1).class_names == ["class01", "class03"]


def training_files(run, root, keep):
    """The training files that are exemplars, or all the others."""
    files = sorted(path.relative_to(root) for path in root.glob("train/*/*"))
    listed = pq.read_table(run / "exemplars.parquet")["sample"].to_pylist()
    return [path for sample, path in enumerate(files) if (sample in listed) == keep]


def test_what_is_missing_or_leaks_is_refused(train, tmp_path, months):
    root, keys = months

    def refused(message, more=None):
        with pytest.raises(UserError, match=message):
            train("c100_podnet", keys | (more or {}))

    refused("model.width is 4 there and 8 here", {"model.width": 8})
    refused("trained all 2 tasks", {"scenario.tasks": 2})
    refused("also this run's `out`", {"out": tmp_path / "begun"})
    refused("not a run folder", {"continue_from": root})
    exemplar = root / training_files(tmp_path / "begun", tmp_path / "may", keep=True)[0]
    for number in range(3):
        (root / f"train/class03/{number}.png").rename(root / f"val/class03/moved{number}.png")
    refused("was trained on 3 of these 43 test images")
    for number in range(3):
        (root / f"val/class03/moved{number}.png").rename(root / f"train/class03/{number}.png")
    exemplar.unlink()
    refused("1 of the images that the method remembers")
    (root / "val/class03/0.png").unlink()
    refused("1 of its test images")


def test_a_continued_run_is_evaluated_in_its_own_order(train, tmp_path, image_root):
    keys = {"scenario.order": "natural", "scenario.tasks": None}
    train("c100_sl", keys | {"data.root": with_classes(image_root, tmp_path / "may", [1, 3])}, "begun")
    more = {"data.root": with_classes(image_root, tmp_path / "june", range(4)), "continue_from": tmp_path / "begun"}
    summary = train("c100_sl", keys | more)
    shutil.rmtree(tmp_path / "begun")
    assert summary["class_names"] == ["class01", "class03", "class00", "class02"]
    assert evaluate(tmp_path / "run")["accuracy_matrix"] == summary["accuracy_matrix"]


def test_weights_are_not_scored_on_what_their_run_was_trained_on(train, tmp_path):
    train("c100_sl", {"scenario.tasks": 1}, "first")
    with pytest.raises(UserError, match="was trained on 4 of these 4 test images"):
        train("c100_sl", {"scenario.tasks": 1, "model.weights": tmp_path / "first", "data.validation": 0.2})


def test_reports_average_the_seeds_that_went_on_from_one_experiment(train, tmp_path):
    for name, keys in {"a": {"seed": 0}, "b": {"seed": 1}, "c": {"seed": 2, "train.first_lr": 0.01}}.items():
        train("c100_finetune", keys | {"scenario.tasks": 1}, name)
        more = {"seed": keys["seed"], "scenario.tasks": 2, "continue_from": tmp_path / name}
        train("c100_finetune", more, f"later/{name}")
    a, b, c = read_runs([str(tmp_path / "later")], [])
    assert (a.keys, facts(a.data)) == (b.keys, facts(b.data)) and a.keys != c.keys


def test_features_that_grow_can_be_probed(train, tmp_path):
    train(*CASES["growth"])
    evaluate(tmp_path / "run")
    assert [[*task["nmc"]] for task in read_analyses(tmp_path / "run/evaluation.json")["tasks"]][1:] == [
        ["new_means"]
    ] * 2


def backbone_of(name, keys):
    return build_backbone(load_recipe(name, keys)).eval()


def test_a_backbone_starts_from_a_run_and_changed_weights_are_another_run(train, tmp_path):
    train("c100_simclr", {"scenario.tasks": 1}, "first")
    (path := tmp_path / "weights.safetensors").write_bytes((tmp_path / "first/model.safetensors").read_bytes())
    for out, source in ("folder", tmp_path / "first"), ("run", path):
        train("c100_simclr", {"model.weights": source, "model.frozen": True}, out)
        first, then = (tiny.weights(tmp_path / run) for run in ("first", out))
        assert all(torch.equal(then[name], first[name]) for name in first if name.startswith("backbone."))
    save_file({name: 2 * tensor for name, tensor in load_file(path).items()}, tmp_path / "doubled")
    (tmp_path / "doubled").replace(path)
    with pytest.raises(UserError, match="other starting weights"):
        train("c100_simclr", {"model.weights": path, "model.frozen": True})
    path.unlink()
    assert onward.load(tmp_path / "run")(torch.zeros(2, 3, 16, 16)).shape == (2, 32)


@pytest.mark.parametrize("backbone", ["resnet18", "timm:resnet18"])
def test_a_backbone_starts_from_a_training_scripts_checkpoint(tmp_path, backbone):
    stock, images = torchvision.models.resnet18(), torch.randn(2, 3, 32, 32)
    stock(images)
    torch.save({"epoch": 3, "args": Namespace(lr=1), "net": stock.state_dict(prefix="module.")}, tmp_path / "last.pth")
    stock.fc = torch.nn.Identity()
    ours = backbone_of("in100_sl", {"model.backbone": backbone, "model.weights": tmp_path / "last.pth"})
    torch.testing.assert_close(ours(images).features, stock.eval()(images), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("theirs", "ours", "message"),
    [
        ({"model.width": 8}, {}, r"is \(8, 3, 3, 3\) there|is \(8,\) there|is \(1, 8\) there"),
        ({"model.backbone": "resnet34"}, {}, "which the backbone lacks"),
        ({"model.gates": "se"}, {}, "gate.*which the backbone lacks"),
        ({}, {"model.backbone": "resnet34"}, "it lacks"),
    ],
)
def test_weights_that_do_not_fit_are_refused(tmp_path, theirs, ours, message):
    save_file(backbone_of("c100_sl", {"model.width": 4} | theirs).state_dict(), path := tmp_path / "w.safetensors")
    with pytest.raises(UserError, match=message):
        backbone_of("c100_sl", {"model.width": 4, "model.weights": path} | ours)


def test_seed1993_is_numpys_permutation_of_any_number_of_classes(image_root):
    names = tiny.experiment("c100_sl", image_root, {"scenario.order": "seed1993"}).tasks.class_names
    assert names == [f"class{label:02}" for label in np.random.RandomState(1993).permutation(12)[:6]]
    assert class_order(load_recipe("c100_bsce"), ["name"] * 100)[:6] == [68, 56, 78, 8, 23, 84]


def test_one_class_and_copies_across_data_sets_are_refused(train, tmp_path, image_root):
    lone, part = (with_classes(image_root, tmp_path / name, range(count)) for name, count in (("lone", 1), ("part", 2)))
    (swapped := tmp_path / "swapped").mkdir()
    (part / "train").rename(swapped / "val"), (part / "val").rename(swapped / "train")
    for name, keys, message in [
        ("c100_replay", {"scenario.base": 1, "scenario.tasks": 1}, "only one class"),
        ("c100_sl", {"evaluation.transfer": [str(lone)]}, "one class|two classes"),
        ("c100_replay", {"scenario.increment": 1, "scenario.label_noise": 0.5}, "label_noise .* task 2 has one class"),
        ("c100_sl", {"evaluation.transfer": [str(swapped)]}, "18 of the 18 test images of .*swapped are copies"),
    ]:
        with pytest.raises(UserError, match=message):
            train(name, keys)
