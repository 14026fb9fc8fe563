"""Every pretrained method resumes bit for bit, agrees on two ranks, traces whole, loads and exports."""

import os

import launching
import numpy as np
import pyarrow.parquet as pq
import pytest
import timm  # noqa: F401 (before the collector is frozen, which would otherwise walk through it after each phase)
import torch
from launching import launched
from safetensors.torch import load_file
from torch._dynamo.utils import counters

import onward
import tiny
from onward.errors import UserError
from onward.loading.recipes import load_recipe, shipped_recipes
from onward.methods import METHODS
from onward.methods.pretrained.base import Pretrained
from onward.storage.checkpoint import Checkpoints
from onward.training.feed import open_feed
from onward.workflows.experiment import Experiment
from onward.workflows.portable import traced

RESNET = {"model.backbone": "resnet32", "model.width": 4}
CASES = {name: (f"c100_{name}", {}) for name in tiny.PRETRAINED} | {
    "vote": ("c100_l2p", {"method.vote": True}),
    "resnet": ("c100_ranpac", RESNET | {"method.adapter_width": 0}),
}
UNTRAINED = ["simplecil", "fecam", "resnet"]
TRAINED = [case for case in CASES if case not in UNTRAINED]
# Tracing takes seconds, so by default these take each place in the ViT once: prompts, prefixes, adapters and updates.
TRACED = TRAINED if launching.EXHAUSTIVE else ["vote", "ease", "inflora"]
EXPORTED = CASES if launching.EXHAUSTIVE else ["coda", "fecam"]


def run(case, root, out, more=None):
    name, keys = CASES[case]
    return launching.train(name, root, out, keys | (more or {}))


def predictions(folder):
    return pq.read_table(folder / "predictions.parquet")


@pytest.fixture(scope="session")
def unbroken(image_root, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretrained")

    def folder_of(case):
        if not (folder / case).exists():
            run(case, image_root, folder / case)
        return folder / case

    return folder_of


def test_the_table_has_every_method():
    assert {name for name, kind in METHODS.items() if issubclass(kind, Pretrained)} == {*tiny.PRETRAINED}


@pytest.mark.parametrize("case", CASES)
def test_resumes_bit_for_bit(image_root, tmp_path, unbroken, monkeypatch, case):
    """It is stopped within a phase if it has one, and then before its last task. The cache hides nothing."""
    expected, task = unbroken(case), Experiment.task
    monkeypatch.setenv("ONWARD_FEATURES_GB", "0")
    if case in TRAINED:
        tiny.stopped_at(1 if case in ("aper", "ranpac") else 4, lambda: run(case, image_root, tmp_path))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Experiment, "task", lambda self, index: task(self, index) if index < 2 else 1 / 0)
        run(case, image_root, tmp_path)
    run(case, image_root, tmp_path)
    assert (tmp_path / "model.safetensors").read_bytes() == (expected / "model.safetensors").read_bytes()
    assert predictions(tmp_path) == predictions(expected)


def run_all(root, folder):
    os.environ["ONWARD_FEATURES"] = str(folder / "features")
    for case in CASES:
        run(case, root, folder / case)


def test_two_ranks_learn_as_one(image_root, tmp_path, unbroken):
    launched(tmp_path, "ddp", 2, run_all, image_root, tmp_path)
    for case in CASES:
        assert tiny.distance(tiny.weights(tmp_path / case), tiny.weights(unbroken(case))) < 1e-4, case
        assert predictions(tmp_path / case) == predictions(unbroken(case)), case
    for case in TRAINED:
        one, two = ([row["loss"] for row in tiny.metrics(folder)] for folder in (unbroken(case), tmp_path / case))
        assert two == pytest.approx(one, rel=1e-4), case


@pytest.mark.parametrize("case", TRACED)
def test_one_whole_graph_serves_all_tasks(image_root, unbroken, case):
    name, keys = CASES[case]
    experiment = tiny.experiment(name, image_root, keys | {"train.compile": "aot_eager"})
    counters.clear()
    assert [counters["stats"]["unique_graphs"] for _ in experiment.run(Checkpoints())] == [1, 1, 1]
    assert not counters["graph_break"]
    expected = [row["loss"] for row in tiny.metrics(unbroken(case))]
    assert [row["loss"] for row in experiment.state.metrics] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("case", [case for case in CASES if case != "vote"])
def test_loaded_and_exported_models_predict_as_the_run_did(image_root, unbroken, case):
    (name, keys), table = CASES[case], predictions(unbroken(case))
    experiment = tiny.experiment(name, image_root, keys)
    test = experiment.tasks.parts[0].test
    with open_feed(test, test.samples, experiment.recipe.data, experiment.hardware) as feed:
        images, _ = next(feed.batches(test.samples[None], [experiment.recipe.test_view], [0]))
    for task in 2, 3:
        model, rows = onward.load(unbroken(case), task), table.filter(table["task"].to_numpy() == task - 1)
        scores = model(images[np.isin(test.samples, rows["sample"])])
        assert scores.argmax(1).tolist() == rows["classifier"].to_pylist()
    torch.testing.assert_close(model(images[-1:]), scores[-1:], rtol=1e-3, atol=1e-4)  # no image helps another
    if case in EXPORTED:
        torch.testing.assert_close(traced(model, 16).module()(images.contiguous()), scores, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("case", tiny.PRETRAINED)
def test_only_what_a_method_trains_is_saved_again(unbroken, case):
    again = [name for name in load_file(unbroken(case) / "tasks/02.safetensors") if name.startswith("backbone.")]
    whole = [name for name in tiny.weights(unbroken(case)) if name.startswith("backbone.")]
    assert again == {"slca": whole, "inflora": [name for name in whole if name.endswith("qkv.weight")]}.get(case, [])


@pytest.mark.parametrize("name", ["dualprompt", "coda", "inflora"])
def test_a_linear_head_learns_its_task(image_root, name):
    """Not L2P: it reads the outputs at its prompts, which hold next to nothing of the image in a random ViT."""
    keys = {"scenario.base": 4, "scenario.tasks": 1, "train.epochs": 5, "train.lr": 0.02}
    experiment = tiny.experiment(f"c100_{name}", image_root, keys)
    (table,) = experiment.run(Checkpoints())
    assert np.mean(table["classifier"].to_numpy() == table["label"].to_numpy()) > 0.7


def test_results_with_the_vote_are_marked(unbroken):
    assert predictions(unbroken("vote")).column_names[-1] == "batch_vote"


@pytest.mark.parametrize("case", ["ease", "ranpac"])
def test_a_finished_run_goes_on_to_new_classes(image_root, tmp_path, unbroken, case):
    run(case, image_root, tmp_path / "first", {"scenario.tasks": 2})
    run(case, image_root, tmp_path / "next", {"continue_from": tmp_path / "first"})
    assert predictions(tmp_path / "next") == predictions(unbroken(case))


def test_recipes_keep_their_input_and_another_backbone_stays_pretrained():
    for name in (name for name in shipped_recipes() if tiny.pretrained_method(name) and name != "own_ranpac"):
        recipe = load_recipe(name)
        assert (recipe.model.backbone, recipe.model.pretrained) == ("timm:vit_base_patch16_224.augreg_in21k", True)
        assert ((recipe.data.mean, recipe.data.std) == ((0, 0, 0), (1, 1, 1))) == (name != "c100_slca")
    swapped = load_recipe("c100_l2p", {"model.backbone": "timm:test_vit"})
    assert swapped.model.pretrained and swapped.data.mean == (0.5, 0.5, 0.5)
    assert not load_recipe("c100_l2p", tiny.VIT).model.pretrained
    assert not load_recipe("c100_il", {"model.backbone": "timm:test_vit"}).model.pretrained


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("c100_l2p", RESNET, "resnet32 is another network: set model.backbone"),
        ("c100_ranpac", RESNET, "or set method.adapter_width=0"),
        ("c100_l2p", {"method.chosen": 7}, "cannot choose 7 of 6 prompts"),
        ("c100_dualprompt", {"method.expert_blocks": 2}, "act in 3 blocks, and timm:test_vit has 2"),
        ("c100_coda", {"method.components": 6}, "6 tasks of 6 components cannot have orthogonal keys"),
        ("c100_inflora", {"method.rank": 33}, "above the backbone's width of 32"),
        ("c100_simplecil", {"train.epochs": 3}, "simplecil trains nothing"),
        ("c100_aper", {"memory.per_class": 3}, "aper keeps no exemplars"),
    ],
)
def test_what_cannot_work_is_refused(image_root, name, keys, message):
    with pytest.raises(UserError, match=message):
        tiny.experiment(name, image_root, keys)


def test_without_a_network_the_message_says_what_to_do(image_root, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(UserError, match=r"(?s)cannot download .* timm:test_vit .*HF_HOME.*overlay.file=FILE"):
        tiny.experiment("c100_simplecil", image_root, {"model.backbone": "timm:test_vit"})


@pytest.mark.parametrize(("data", "fraction"), [("c100", 1), ("inr", 224 / 256), ("cub", 224 / 256)])
def test_ranpac_takes_its_authors_test_view(data, fraction):
    view = load_recipe(f"{data}_ranpac").test_view
    assert (view.center_fraction, view.interpolation) == (fraction, "bicubic")
