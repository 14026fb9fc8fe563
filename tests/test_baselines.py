"""Each from-scratch baseline resumes exactly, agrees on two ranks, compiles whole, exports and shares first tasks."""

from functools import cache
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from launching import EXHAUSTIVE, launched

import onward
import tiny
from onward.data.scenario import open_datasets, plan_tasks
from onward.errors import UserError
from onward.loading.recipes import load_recipe
from onward.models.resnet import BLOCKS
from onward.training.contract import try_step
from onward.training.feed import open_feed
from onward.training.step import in_phase
from onward.workflows.export import export
from onward.workflows.first_task import FirstTask, identity
from onward.workflows.train import train_resolved


class Case(NamedTuple):
    recipe: str
    takes_framework: bool = False
    begins_as_replay: bool = True
    keys: dict | None = None


BUFFER = {"memory.per_class": None, "memory.total": 10}
CASES = {
    "lwf": Case("c100b0_lwf", takes_framework=True),
    "ewc": Case("c100b0_ewc", takes_framework=True),
    "bic": Case("c100b0_bic", takes_framework=True, begins_as_replay=False),
    "wa": Case("c100b0_wa", takes_framework=True),
    "der": Case("c100b0_der"),
    "memo": Case("c100b0_memo"),
    "foster": Case("c100b0_foster"),
    "fetril": Case("c100b0_fetril"),
    "er": Case("c10_er", begins_as_replay=False, keys=BUFFER),
    "derpp": Case("c10_derpp", begins_as_replay=False, keys=BUFFER),
    "erace": Case("c10_erace", begins_as_replay=False, keys=BUFFER),
    "agem": Case("c10_agem", begins_as_replay=False, keys=BUFFER),
}
SMALL = {"data.image_size": 8, "model.backbone": "resnet18", "train.lr": 0.02, "train.first_task_length": 1}
each_method = pytest.mark.parametrize("name", CASES)


def shallow():
    return patch.dict(BLOCKS, resnet18=(1, 1))


@pytest.fixture(autouse=True)
def two_blocks():
    with shallow():
        yield


def keys_of(name, more=None):
    return SMALL | (CASES[name].keys or {}) | (more or {})


def recipe_of(name, root, out, more=None):
    return load_recipe(CASES[name].recipe, tiny.overrides(CASES[name].recipe, root, out, keys_of(name, more)))


def model_in(folder):
    return (folder / "model.safetensors").read_bytes()


@pytest.fixture(scope="module")
def unbroken(image_root, tmp_path_factory):
    folder = tmp_path_factory.mktemp("baselines")

    @cache
    def folder_of(name):
        train_resolved(recipe_of(name, image_root, folder / name))
        return folder / name

    return folder_of


@each_method
def test_resumes_and_goes_on_bit_for_bit(image_root, tmp_path, unbroken, name):
    """Two tasks, stopped inside the second, and then a third in another run."""
    begun = recipe_of(name, image_root, tmp_path / "begun", {"scenario.tasks": 2})
    assert tiny.stopped_every(4, lambda: train_resolved(begun)) >= 1
    summary = train_resolved(recipe_of(name, image_root, tmp_path / "all", {"continue_from": tmp_path / "begun"}))
    assert model_in(tmp_path / "all") == model_in(unbroken(name))
    assert ("fwt" in summary) == (name not in ("der", "memo"))


def run_all(root, folder):
    with shallow():
        for name in CASES:
            train_resolved(recipe_of(name, root, folder / name))


def test_two_ranks_train_as_one(image_root, tmp_path, unbroken):
    launched(tmp_path, "ddp", 2, run_all, image_root, tmp_path)
    for name in CASES:
        one, two = ([row["loss"] for row in tiny.metrics(folder)] for folder in (unbroken(name), tmp_path / name))
        assert two == pytest.approx(one, rel=1e-3), name
        assert tiny.distance(tiny.weights(tmp_path / name), tiny.weights(unbroken(name))) < 1e-4, name


@each_method
def test_later_task_keeps_the_rules_and_compiles_whole(image_root, name):
    """Tracing takes time for each layer, and other tests trace the ResNets."""
    backbone = "resnet18" if name == "memo" else tiny.plugin("others.py:Small")
    run = tiny.experiment(CASES[name].recipe, image_root, keys_of(name, {"model.backbone": backbone}))
    torch.compiler.reset()
    for task, phase, feed in tiny.phases_of(run):
        if task.index == 2:
            try_step(run.method_state, phase, feed, run.hardware)
            batch = next(feed.epoch(phase, run.method.remembered(), [0]))
            with in_phase(run.method, phase):
                for loss in filter(None, [phase.loss, phase.second_loss]):
                    traced = torch.compile(loss, backend="aot_eager", fullgraph=True, dynamic=False)(*batch)
                    torch.testing.assert_close(traced, loss(*batch), rtol=2e-3, atol=1e-4)


@each_method
def test_loaded_and_exported_models_predict_as_the_run_did(image_root, tmp_path, unbroken, name):
    folder, run = unbroken(name), tiny.experiment(CASES[name].recipe, image_root, keys_of(name))
    table, test = pq.read_table(folder / "predictions.parquet"), run.tasks.parts[0].test
    with open_feed(test, test.samples, run.recipe.data, run.hardware) as feed:
        images, _ = next(feed.batches(test.samples[None], [run.recipe.test_view], [0]))
    for task in 2, 3:
        rows = table.filter(table["task"].to_numpy() == task - 1)
        scores = onward.load(folder, task)(images[np.isin(test.samples, rows["sample"])])
        assert scores.argmax(1).tolist() == rows["classifier"].to_pylist()
    if EXHAUSTIVE or name in ("bic", "memo", "erace"):  # which is slow, and the others predict as these or replay do
        with patch("onward.workflows.export.find_spec", return_value=None):  # ONNX has its own tests
            exported = torch.export.load(export(folder, tmp_path) / "model.pt2").module()
        torch.testing.assert_close(exported(images.contiguous()), scores, rtol=1e-4, atol=1e-4)
    assert not [key for key in tiny.weights(folder) if key.startswith(("teacher", "booster", "aux", "fisher"))]


@each_method
def test_takes_the_framework_or_says_why_not(image_root, tmp_path, name):
    framework = {"model.gates": "two_stream", "framework.view": "weak", "scenario.tasks": 2}
    recipe = recipe_of(name, image_root, tmp_path, framework)
    if CASES[name].takes_framework:
        train_resolved(recipe)
        assert any(row["simsiam"] and row["attention_source"] for row in tiny.metrics(tmp_path))
    else:
        with pytest.raises(UserError, match=r"because it .*: set framework=null|with model\.gates=none"):
            train_resolved(recipe)


def identity_of(recipe):
    return identity(recipe, plan_tasks(recipe, open_datasets(recipe)))


@each_method
def test_takes_its_first_task_from_replay_where_that_is_the_same(image_root, tmp_path, unbroken, name):
    own, replay = (recipe_of(name, image_root, tmp_path / "run", more) for more in ({}, {"method.name": "replay"}))
    assert (identity_of(own) == identity_of(replay)) == CASES[name].begins_as_replay
    if CASES[name].begins_as_replay and (EXHAUSTIVE or name in ("ewc", "der", "foster")):  # these hold the most state
        first_task = FirstTask(tmp_path / identity_of(replay))
        first_task.train(replay, plan_tasks(replay, open_datasets(replay)))
        train_resolved(own, first_task)
        assert model_in(tmp_path / "run") == model_in(unbroken(name))


@pytest.mark.parametrize(("name", "is_shared"), [("er", False), ("derpp", False), ("agem", True)])
def test_a_reservoirs_size_is_part_of_its_first_task(image_root, name, is_shared):
    small, large = (identity_of(recipe_of(name, image_root, "unused", {"memory.total": size})) for size in (10, 20))
    assert (small == large) == is_shared


@pytest.mark.parametrize(
    ("name", "keys", "remedy"),
    [
        ("bic", {"memory.per_class": 0}, "set memory.per_class or memory.total"),
        ("foster", {"memory.per_class": 0}, "set memory.per_class or memory.total"),
        ("er", {"memory.total": None}, "set memory.total"),
        ("agem", {"memory.total": 5}, "less than one image for each of 6 tasks"),
        ("memo", {"model.gates": "se"}, "or method.name=der"),
    ],
)
def test_what_a_method_cannot_do_without_is_refused(image_root, name, keys, remedy):
    with pytest.raises(UserError, match=remedy):
        tiny.experiment(CASES[name].recipe, image_root, keys_of(name, keys))
