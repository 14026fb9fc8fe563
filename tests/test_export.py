"""An exported model predicts what the run did, from image files, by the documented steps, without Onward."""

import json
import re
import subprocess
import sys
from pathlib import Path

import onnxruntime
import pyarrow.parquet as pq
import pytest
import timm
import torch
import torchvision
from safetensors.torch import load_file

import tiny
from onward.errors import UserError
from onward.evaluation.classification import ClassificationEvaluator
from onward.evaluation.evaluator import Evaluator
from onward.runtime.signals import Stopped
from onward.tools.cli import main
from onward.workflows import export as exporting

ROOT = Path(__file__).parents[1]
DOCUMENTED = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "export.md").read_text(), re.DOTALL)[0]
exec(DOCUMENTED, documented := {})

SHORT = {"scenario.base": 4, "scenario.tasks": 2, "train.epochs": 3, "train.lr": 0.01, "train.first_lr": 0.01}
SMALL = SHORT | {"model.backbone": f"{ROOT / 'examples' / 'convnet.py'}:ConvNet"}
CROPPED = {"views.test.center_fraction": 0.875, "views.test.interpolation": "bicubic"}
CLASSIFIERS = {
    "linear": (str(ROOT / "examples" / "derpp.yaml"), SMALL | {"memory.per_class": None, "memory.total": 12}),
    "cosine": ("c100_ucir", SMALL | CROPPED),
    "gated proxies": ("c100_podnet_ours", SHORT),
    "nme": ("c100_icarl", SMALL),
    "co2l": ("c10_co2l", SMALL | {"method.classifier.lr": 0.1}),
}


@pytest.fixture
def without_onnx(monkeypatch):
    monkeypatch.setattr(exporting, "find_spec", lambda name: None)


@pytest.fixture
def tested(monkeypatch):
    """What the run last computed of the test images, which says more than the labels that it saves."""
    found, features, after_task = {}, Evaluator.features, ClassificationEvaluator.after_task

    def noting_features(self, *arguments):
        found["features"] = features(self, *arguments)
        return found["features"]

    def noting_scores(self, method, task):
        result = after_task(self, method, task)
        found["scores"] = next(iter(method.scorers(task).values()))(found["features"]).detach()[:, : task.classes.stop]
        return result

    monkeypatch.setattr(Evaluator, "features", noting_features)
    monkeypatch.setattr(ClassificationEvaluator, "after_task", noting_scores)
    return found


def predictions(run, image_root, task):
    """The run's rows for a task, and the files that they are of."""
    rows = pq.read_table(run / "predictions.parquet", filters=[("task", "=", task)]).to_pydict()
    files = sorted(image_root.glob("val/*/*.png"))
    return rows, [files[sample] for sample in rows["sample"]]


def card(folder):
    return json.loads((folder / "model.json").read_text())


def outputs(folder, images):
    """Of both formats, for the batch and for one image alone."""
    program, session = torch.export.load(folder / "model.pt2"), onnxruntime.InferenceSession(folder / "model.onnx")
    assert not [node for node in program.graph.nodes if "onward" in str(node.target)]
    assert not [name for name in program.state_dict if re.search("teacher|projector|simsiam|logits", name)]
    name = card(folder)["output"]
    for run in program.module(), lambda x: torch.from_numpy(session.run([name], {"images": x.numpy()})[0]):
        yield torch.cat([run(images[:1]), run(images[1:])])


@pytest.mark.parametrize("case", CLASSIFIERS)
def test_exported_predictions_are_the_runs(train, tested, image_root, tmp_path, case):
    summary = train(*CLASSIFIERS[case])
    main(["export", str(tmp_path / "run")])
    folder, (rows, files) = tmp_path / "run" / "export", predictions(tmp_path / "run", image_root, task=1)
    expected = rows[summary["accuracy_of"]]
    assert [card(folder)["class_names"][label] for label in rows["label"]] == [file.parent.name for file in files]
    for scores in outputs(folder, documented["preprocess"](folder, files)):
        assert scores.argmax(1).tolist() == expected
        torch.testing.assert_close(scores, tested["scores"], atol=1e-3, rtol=1e-3)


def test_a_representation_run_exports_its_features(train, tested, image_root, tmp_path):
    train("c100_simclr", SHORT | {"model.backbone": "timm:test_vit", "method.strategy": "cassle"})
    folder, (_, files) = exporting.export(tmp_path / "run"), predictions(tmp_path / "run", image_root, task=1)
    for features in outputs(folder, documented["preprocess"](folder, files)):
        torch.testing.assert_close(features, tested["features"], atol=1e-3, rtol=1e-3)


def test_an_earlier_task_classifies_without_onward_or_the_data(train, image_root, tmp_path, monkeypatch, without_onnx):
    monkeypatch.chdir(image_root.parent)
    train("c100_icarl", SHORT | {"data.root": image_root.name})
    monkeypatch.chdir(tmp_path)
    main(["export", "run", "--task", "1", "--out", "first"])
    rows, files = predictions(tmp_path / "run", image_root, task=0)
    script = f"import sys; sys.modules['onward'] = None\n{DOCUMENTED}\nprint(*classify('first', sys.argv[1:]))"
    printed = subprocess.run([sys.executable, "-c", script, *files], check=True, capture_output=True, text=True).stdout
    names = card(tmp_path / "first")["class_names"]
    assert len(names) == 4 and printed.split() == [names[label] for label in rows["nme"]]


def headless_resnet18():
    model = torchvision.models.resnet18()
    model.fc = torch.nn.Identity()
    return model


@pytest.mark.parametrize(
    ("keys", "loads_into", "builders"),
    [
        (
            {"model.width": 64, "model.stem": "imagenet"},
            "torchvision:resnet18",
            [headless_resnet18, lambda: timm.create_model("resnet18", num_classes=0)],
        ),
        (
            {"model.backbone": "timm:test_efficientnet"},
            "timm:test_efficientnet",
            [lambda: timm.create_model("test_efficientnet", num_classes=0)],
        ),
    ],
)
def test_stock_models_load_the_backbone(train, tested, image_root, tmp_path, without_onnx, keys, loads_into, builders):
    train("c100_finetune", keys | {"scenario.tasks": 1, "train.first_lr": 0.01})
    folder, (_, files) = exporting.export(tmp_path / "run"), predictions(tmp_path / "run", image_root, task=0)
    assert card(folder)["backbone"]["loads_into"] == loads_into
    for build in builders:
        model = build().eval()
        model.load_state_dict(load_file(folder / "backbone.safetensors"), strict=True)
        features = model(documented["preprocess"](folder, files))
        torch.testing.assert_close(features, tested["features"], atol=1e-3, rtol=1e-3)


def test_only_an_earlier_export_is_replaced(train, tmp_path, without_onnx):
    train("c100_finetune", SMALL)
    out = tmp_path / "out"
    out.mkdir()
    (out / "notes.txt").write_text("mine")
    for task in 1, 2:
        exporting.export(tmp_path / "run", out, task)
    assert card(out)["task"] == 2
    for foreign in out / "model.onnx", tmp_path / "model.json":
        foreign.write_text("{}")
        with pytest.raises(UserError, match=f"{foreign.name} was not written by"):
            exporting.export(tmp_path / "run", foreign.parent)
        assert foreign.read_text() == "{}"
    assert (out / "notes.txt").read_text() == "mine"


def test_what_cannot_be_exported_is_refused(train, tmp_path, monkeypatch):
    with pytest.raises(UserError, match="is not a run folder"):
        exporting.export(tmp_path)
    tiny.signal_at_step(monkeypatch, 16)
    with pytest.raises(Stopped):
        train("c100_finetune", SMALL)
    with pytest.raises(UserError, match="has not finished"):
        exporting.export(tmp_path / "run")
    with pytest.raises(UserError, match="has finished 1 tasks"):
        exporting.export(tmp_path / "run", task=2)
    recipe = tmp_path / "run" / "recipe.yaml"
    recipe.write_text(recipe.read_text().replace("depth: 3", "depth: 2"))
    with pytest.raises(UserError, match="does not fit its recipe"):
        exporting.export(tmp_path / "run", task=1)
    assert not (tmp_path / "run" / "export").exists()


def test_a_transient_buffer_that_the_classifier_reads_is_saved(train, tmp_path):
    method = "class Mine(Baseline):\n    def classifiers(self): return {'masked': lambda f: self.head(f) * self.seen}"
    (tmp_path / "mine.py").write_text(f"from onward.methods import Baseline\n{method}")
    train("c100_replay", SMALL | {"method.name": f"{tmp_path}/mine.py:Mine", "scenario.tasks": 1})
    model = torch.export.load(exporting.export(tmp_path / "run") / "model.pt2").module()
    assert model(torch.ones(2, 3, 16, 16)).count_nonzero() == 2 * 4
