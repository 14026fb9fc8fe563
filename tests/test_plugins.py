"""Methods as users write them resume bit for bit, agree on two ranks, compile whole, and export."""

import re
from pathlib import Path

import launching
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from launching import launched
from safetensors.torch import load_file
from torch._dynamo.utils import counters

import onward
import tiny
from onward.storage.checkpoint import Checkpoints
from onward.training.feed import open_feed
from onward.workflows.experiment import Experiment
from onward.workflows.export import export

CONVNET = f"{Path(__file__).parents[1] / 'examples/convnet.py'}:ConvNet"
SMALL = {"model.backbone": tiny.plugin("others.py:Small")}
VIT = {"model.backbone": "timm:test_vit", "model.arguments": {"img_size": 16, "depth": 2, "drop_path_rate": 0.2}}
ADAMW = {"train.optimizer": "adamw", "train.lr": 0.003, "train.clip_norm": 0.5, "train.schedule_by": "step"}
COMMON = {"train.epochs": 2, "train.lr": 0.02, "train.first_lr": None, "model.backbone": CONVNET}
CASES = {
    "ewc.py:EWC": {"method.strength": 3},
    "growing.py:Growing": {},
    "reservoir.py:Reservoir": {"memory.per_class": 0},
    "lora.py:LoRA": VIT | ADAMW,
    "others.py:AGEM": SMALL,
    "others.py:MixedCrops": SMALL | {"train.micro_batches": 2},
    "others.py:Prototypes": {},
}


def keys_of(case):
    return COMMON | {"method.name": tiny.plugin(case)} | CASES[case]


def run(case, root, out, more=None):
    return launching.train("c100_replay", root, out, keys_of(case) | (more or {}))


@pytest.fixture(scope="session")
def unbroken(image_root, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugins")

    def folder_of(case):
        if not (folder / case).exists():
            run(case, image_root, folder / case)
        return folder / case

    return folder_of


@pytest.mark.parametrize("name", ["ewc", "growing", "reservoir", "lora"])
def test_a_plugin_is_short_and_imports_only_documented_names(name):
    source, manual = Path(tiny.plugin(f"{name}.py")).read_text(), Path(__file__).parents[1] / "docs/extending.md"
    names = re.findall(r"\w+", " ".join(re.findall(r"from onward\S* import (.*)", source)))
    assert len(source.splitlines()) < 60 and names
    assert [name for name in names if name not in manual.read_text()] == []


@pytest.mark.parametrize("case", [case for case in CASES if "Prototypes" not in case])
def test_resumes_bit_for_bit(image_root, tmp_path, unbroken, case):
    assert tiny.stopped_every(5, lambda: run(case, image_root, tmp_path)) >= 3
    assert (tmp_path / "model.safetensors").read_bytes() == (unbroken(case) / "model.safetensors").read_bytes()


def test_a_method_that_trains_nothing_resumes_after_its_last_finished_task(image_root, tmp_path, unbroken, monkeypatch):
    case, begun, task = "others.py:Prototypes", [], Experiment.task

    def failing_once(self, index):
        begun.append(index)
        if index == 2 and begun.count(2) == 1:
            raise InterruptedError
        return task(self, index)

    expected = pq.read_table(unbroken(case) / "predictions.parquet")
    monkeypatch.setattr(Experiment, "task", failing_once)
    with pytest.raises(InterruptedError):
        run(case, image_root, tmp_path)
    assert run(case, image_root, tmp_path)["last"] > 60 and begun[-3:] == [1, 2, 2]
    assert pq.read_table(tmp_path / "predictions.parquet") == expected


def run_all(root, folder):
    for case in CASES:
        run(case, root, folder / case)


@pytest.mark.parametrize("engine", ["ddp", "zero2"])
def test_two_ranks_train_as_one(image_root, tmp_path, unbroken, engine):
    launched(tmp_path, engine, 2, run_all, image_root, tmp_path)
    for case in CASES:
        one, two = ([row["loss"] for row in tiny.metrics(folder)] for folder in (unbroken(case), tmp_path / case))
        assert two == pytest.approx(one, rel=1e-3), case
        assert tiny.distance(tiny.weights(tmp_path / case), tiny.weights(unbroken(case))) < 1e-4, case


@pytest.mark.parametrize("case", [case for case in CASES if "Prototypes" not in case])
def test_compiles_whole_and_computes_the_same(image_root, tmp_path, unbroken, case):
    counters.clear()
    run(case, image_root, tmp_path, {"train.compile": "aot_eager", "scenario.tasks": 2})
    assert counters["stats"]["unique_graphs"] and not counters["graph_break"]
    assert tiny.distance(*(load_file(f / "tasks/02.safetensors") for f in (tmp_path, unbroken(case)))) < 1e-4


@pytest.mark.parametrize("case", [case for case in CASES if "others" not in case or "Prototypes" in case])
def test_loaded_and_exported_models_predict_as_the_run_did(image_root, tmp_path, unbroken, case):
    folder, experiment = unbroken(case), tiny.experiment("c100_replay", image_root, keys_of(case))
    table, test = pq.read_table(folder / "predictions.parquet"), experiment.tasks.parts[0].test
    with open_feed(test, test.samples, experiment.recipe.data, experiment.hardware) as feed:
        images, _ = next(feed.batches(test.samples[None], [experiment.recipe.test_view], [0]))
    for task in 2, 3:
        model, rows = onward.load(folder, task), table.filter(table["task"].to_numpy() == task - 1)
        scores = model(images[np.isin(test.samples, rows["sample"])])
        assert scores.argmax(1).tolist() == rows[model.classifier_name].to_pylist()
    exported = torch.export.load(export(folder, tmp_path) / "model.pt2").module()
    torch.testing.assert_close(exported(images.contiguous()), scores, rtol=1e-4, atol=1e-4)


def test_frozen_weights_stay_as_they_are_and_are_stored_once(unbroken):
    folder = unbroken("lora.py:LoRA")
    first, second = (load_file(folder / f"tasks/0{task}.safetensors") for task in (1, 2))
    trained = {name for name in first if re.search(r"^head|\.(down|up)\.", name)}
    assert second.keys() == trained < first.keys() == tiny.weights(folder).keys()
    assert {name for name, last in tiny.weights(folder).items() if not torch.equal(last, first[name])} == trained


def test_earlier_backbones_are_stored_once(unbroken):
    third = load_file(unbroken("growing.py:Growing") / "tasks/03.safetensors")
    assert not [name for name in third if name.startswith("earlier.") and "running" not in name]


def test_ewc_holds_the_backbone_still(image_root, tmp_path):
    moved = []
    for strength in 0, 3000:
        run("ewc.py:EWC", image_root, tmp_path / str(strength), {"method.strength": strength, "scenario.tasks": 2})
        first, second = (load_file(tmp_path / f"{strength}/tasks/0{task}.safetensors") for task in (1, 2))
        moved.append(
            tiny.distance(*({k: w for k, w in one.items() if k.endswith("0.weight")} for one in (second, first)))
        )
    assert moved[1] < 0.9 * moved[0]


def test_per_sample_state_counts_every_visit(image_root, unbroken):
    steps = [3 * 2, 3 * 2, 4 * 2]  # 18, 24 and 30 images in batches of 8, twice
    assert tiny.weights(unbroken("others.py:MixedCrops"))["visits"].sum() == 8 * sum(steps)


def test_twenty_tasks_of_growth_meet_no_recompile_limit(tmp_path):
    (tmp_path / "mine.py").write_text("""
from torch import nn
from onward.methods import Baseline
class Mine(Baseline):
    def grow(self, task, classes):
        self.head = nn.Linear(self.backbone.feature_width, classes.stop)
    def classification(self, student, labels):
        return nn.functional.cross_entropy(student.outputs, labels)
""")
    root = tiny.write_images(tmp_path / "images", classes=21, train=2, test=1)
    keys = {"scenario.increment": 1, "scenario.tasks": 20, "train.compile": "aot_eager", "memory.per_class": 0}
    experiment = tiny.experiment("c100_replay", root, SMALL | keys | {"method.name": f"{tmp_path}/mine.py:Mine"})
    counters.clear()
    assert [counters["stats"]["unique_graphs"] for _ in experiment.run(Checkpoints())] == [*range(1, 21)]
