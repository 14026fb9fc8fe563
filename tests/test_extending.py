"""A user's own method or backbone, and timm's, get all that Onward's own do."""

import json
import re
import shutil
from pathlib import Path

import launching
import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from launching import launched
from safetensors.torch import save_file
from torch._dynamo.utils import counters

import onward
import tiny
from onward.errors import UserError
from onward.loading.recipes import load_recipe
from onward.models.backbones import build_backbone
from onward.runtime.signals import Stopped
from onward.storage.checkpoint import Checkpoints
from onward.tools.cli import main
from onward.training.forward import weighed

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"
DERPP, CONVNET = str(EXAMPLES / "derpp.yaml"), f"{EXAMPLES / 'convnet.py'}:ConvNet"
BUFFER = {"memory.per_class": None, "memory.total": 13, "train.epochs": 2}
VIT = {"model.backbone": "timm:test_vit", "model.arguments.img_size": 16}
CASES = {
    "derpp": (DERPP, BUFFER),
    "convnet": (
        "c100_slmlp",
        {"model.backbone": CONVNET, "model.depth": 2, "method.strategy": "pfr", "train.epochs": 3},
    ),
    "timm": ("c100_bsce", {"model.backbone": "timm:test_resnet", "scenario.tasks": 2, "train.epochs": 2}),
}


def test_the_tutorial_shows_the_examples_as_they_are():
    blocks = re.findall(r"```(?:python|yaml)\n(.*?)```", (ROOT / "docs" / "extending.md").read_text(), re.DOTALL)
    for name in "ssil.py", "ssil.yaml", "convnet.py":
        assert (EXAMPLES / name).read_text() in blocks
    assert len((EXAMPLES / "ssil.py").read_text().splitlines()) < 60


def test_the_tutorials_losses_are_ss_ils(image_root):
    run = tiny.experiment(str(EXAMPLES / "ssil.yaml"), image_root, BUFFER)
    for task, phase, feed in tiny.phases_of(run):
        if task.index == 2:
            images, labels = next(feed.epoch(phase, run.method.remembered(), [0]))
            terms, (ours, theirs) = phase.loss(images, labels), (one.outputs for one in run.method.passes(images))
    separated = F.cross_entropy(ours[:8, 4:6], labels[:8] - 4) + F.cross_entropy(ours[8:, :4], labels[8:])
    p, q = ((one[:, :4].view(16, 2, 2) / 2).softmax(2) for one in (theirs, ours))
    torch.testing.assert_close(terms, {"classification": separated / 2, "taskwise": (p * (p / q).log()).sum() / 16})


def test_derpp_learns_and_beats_fine_tuning(tmp_path):
    short = {"model.backbone": CONVNET, "train.epochs": 8, "train.precision": "fp32"}
    derpp = onward.train(DERPP, short | {"out": tmp_path / "derpp"})
    lower_bound = onward.train(DERPP, short | {"out": tmp_path / "finetune", "method.name": "finetune"})
    assert derpp["last"] > max(75, lower_bound["last"] + 15)


def test_derpp_replays_each_image_with_the_logits_that_it_was_stored_with(image_root):
    run, stored = tiny.experiment(DERPP, image_root, BUFFER | {"views.weak.padding": 0}), {}
    method = run.method
    for index in range(3):
        with run.task(index) as (task, feed):
            for phase in method.phases(task):
                for images, targets in feed.epoch(phase, method.remembered(), [0]) if index else ():
                    labels, rows = targets[8:].unbind(1)
                    samples = method.remembered()[rows]
                    assert (
                        np.isin(targets[:8, 0], task.classes).all() and (task.labels[samples] == labels.numpy()).all()
                    )
                    assert torch.equal(images[8:], next(feed.batches(samples[None], phase.views, [0]))[0])
                    assert not np.array_equal(*samples.reshape(2, -1))
                    expected = torch.stack([stored[sample] for sample in samples])
                    torch.testing.assert_close(method.logits[rows], expected)
                method.head.bias.values.data += 1  # in place of training
            logits = method.head(task.features(method.remembered(), run.recipe.test_view)).detach()
            stored = dict(zip(method.remembered(), logits, strict=True)) | stored


@pytest.mark.parametrize("case", CASES)
def test_a_stopped_run_resumes_bit_for_bit_from_another_folder(train, tmp_path, monkeypatch, case):
    name, keys = CASES[case]
    train(name, keys, "unbroken")
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        tiny.signal_at_step(patch, 7)  # in the second task
        train(name, keys)
    monkeypatch.chdir(tmp_path)
    onward.train("run/recipe.yaml")
    assert (tmp_path / "run/model.safetensors").read_bytes() == (tmp_path / "unbroken/model.safetensors").read_bytes()


def test_streamed_replay_is_resident_replay(train, tmp_path):
    for out, budget in ("resident", None), ("streamed", 0):
        train(DERPP, BUFFER | {"model.backbone": CONVNET, "data.budget_gb": budget}, out)
    assert tiny.distance(tiny.weights(tmp_path / "streamed"), tiny.weights(tmp_path / "resident")) == 0


def train_cases(root, folder):
    for case, (name, keys) in CASES.items():
        launching.train(name, root, folder / case, keys | {"train.lr": 1e-4, "train.first_lr": None})


def test_two_ranks_train_as_one(image_root, tmp_path):
    train_cases(image_root, tmp_path / "one")
    launched(tmp_path, "ddp", 2, train_cases, image_root, tmp_path / "two")
    for case in CASES:
        one, two = (tiny.metrics(tmp_path / ranks / case) for ranks in ("one", "two"))
        assert [row["loss"] for row in two] == pytest.approx([row["loss"] for row in one], rel=1e-3)
        assert tiny.distance(tiny.weights(tmp_path / "two" / case), tiny.weights(tmp_path / "one" / case)) < 1e-3


@pytest.mark.parametrize(("name", "keys"), [(DERPP, BUFFER | {"model.backbone": CONVNET}), ("c100_ucir", VIT)])
def test_two_whole_graphs_serve_all_tasks(image_root, name, keys):
    more = {"scenario.tasks": 4, "train.compile": "aot_eager", "train.epochs": 1}
    run = tiny.experiment(name, image_root, keys | more)
    counters.clear()
    assert [counters["stats"]["unique_graphs"] for _ in run.run(Checkpoints())] == [1, 2, 2, 2]


def test_derpp_never_waits_for_the_device(image_root):
    run = tiny.experiment(DERPP, image_root, BUFFER)
    _, phase, *_ = tiny.second_task(run)
    run.method.to("meta")
    images, targets = torch.empty(24, 3, 16, 16, device="meta"), torch.empty(24, 2, dtype=torch.int64, device="meta")
    assert set(weighed(phase.loss, {}, images, targets)[1]) == {"classification", "logits", "replay", "loss"}


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet"])
def test_a_timm_backbone_starts_from_its_weights_and_normalises_each_view(name, tmp_path):
    stock = timm.create_model(name)
    stock(torch.randn(4, 3, 32, 32))  # moves the running statistics
    save_file(stock.state_dict(), tmp_path / "weights.safetensors")
    stock.reset_classifier(0)
    local = {"pretrained_cfg_overlay": {"file": str(tmp_path / "weights.safetensors")}}
    keys = {"model.backbone": f"timm:{name}", "model.pretrained": True, "model.arguments": local}
    ours = build_backbone(load_recipe("c100_sl", keys))
    views = [torch.randn(6, 3, 32, 32), 2 * torch.randn(6, 3, 32, 32) + 1]
    for training in True, False:
        expected = torch.cat([stock.train(training)(view) for view in views])
        torch.testing.assert_close(ours.train(training)(torch.cat(views), views=2).features, expected)


def test_paths_are_relative_to_the_recipe_or_to_the_working_directory(tmp_path, monkeypatch):
    shutil.copytree(EXAMPLES, tmp_path / "lab")
    (tmp_path / "child.yaml").write_text("extends: lab/derpp.yaml\nmodel: {backbone: lab/convnet.py:ConvNet, depth: 2}")
    monkeypatch.chdir(tmp_path / "lab")
    recipe = load_recipe("../child.yaml", ["method.beta=2", "method.name=derpp.py:DERpp"])
    assert (recipe.method.name, recipe.method.beta) == (f"{tmp_path}/lab/derpp.py:DERpp", 2)
    assert (recipe.model.backbone, recipe.model.depth) == (f"{tmp_path}/lab/convnet.py:ConvNet", 2)
    assert "depth" not in load_recipe("../child.yaml", ["model.backbone=resnet32"]).model.model_dump()


def test_a_run_is_evaluated_from_another_folder(train, tmp_path, monkeypatch):
    monkeypatch.chdir(EXAMPLES)
    summary = train("c100_sl", {"model.backbone": "convnet.py:ConvNet", "scenario.tasks": 2})
    monkeypatch.chdir(tmp_path)
    main(["eval", "run"])
    assert json.loads((tmp_path / "run" / "evaluation.json").read_text())["accuracy"] == summary["accuracy"]


def test_a_method_in_a_module_is_the_same_method(train):
    by_path = train("c100_ucir", {"method.name": "onward.methods.incremental.il:BSCE", "scenario.tasks": 2}, "path")
    by_name = train("c100_ucir", {"method.name": "bsce", "scenario.tasks": 2}, "name")
    assert by_path["accuracy_matrix"] == by_name["accuracy_matrix"]


def test_edited_code_is_another_run_and_an_edited_comment_is_not(train, tmp_path):
    file, source = tmp_path / "mine.py", (EXAMPLES / "derpp.py").read_text()
    keys = BUFFER | {"method.name": f"{file}:DERpp", "scenario.tasks": 1}
    file.write_text(source)
    train(DERPP, keys)
    first = load_recipe(DERPP, keys)
    file.write_text(source + "# a remark\n")
    assert load_recipe(DERPP, keys).out == first.out
    file.write_text(source.replace("mse_loss", "l1_loss"))
    assert load_recipe(DERPP, keys).out != first.out
    with pytest.raises(UserError, match=f'holds another run .code_digest is "{first.code_digest}" there'):
        train(DERPP, keys)
    assert train(DERPP, keys | {"code_digest": first.code_digest})["finished"]


HEADER = """
import numpy as np, torch
from dataclasses import replace
from torch import nn
from onward.methods import Baseline, Method
"""


def with_loss(*lines):
    body = "".join(f"\n        {line}" for line in lines)
    return f"class Mine(Baseline):\n    n = 0\n    def loss(self, x, y):\n        terms = super().loss(x, y){body}"


def with_phase(expression, before="pass"):
    start = "class Mine(Baseline):\n    def phases(self, task):\n        self.begin(task); p = self.main_phase(task)"
    return f"{start}\n        {before}\n        yield {expression}"


def with_layers(layers):
    return f"class Mine(nn.Sequential):\n    def __init__(self, options): super().__init__({layers})"


BROKEN_METHODS = [
    ("class Mien(Baseline): pass", "has no class 'Mine'. Did you mean 'Mien'?"),
    ("class Mine: pass", "must be a subclass of onward.methods.base.Method"),
    ("import absent_package", "failed at line 6: ModuleNotFoundError"),
    ("class Mine(Baseline)", "SyntaxError"),
    (
        "class Mine(Baseline):\n    class Options: pass",
        "Mine.Options must be a subclass of onward.recipe.MethodOptions",
    ),
    ("class Mine(Method): pass", "must define phases"),
    ("class Mine(Method):\n    classifies = True\n    def phases(self, task): pass", "must define classifiers"),
    ("class Mine(Method):\n    def phases(self, task): pass", "must set self.backbone"),
    (with_loss("return terms['classification']"), "must return a dict of scalar tensors"),
    (with_loss("return {'rows': y.float()}"), "must return a dict of scalar tensors"),
    (with_loss("y.max().item()", "return terms"), "line 10: `y.max().item()`"),
    (with_loss("if y.any(): return terms"), "the step reads from a tensor"),
    (with_loss("x[y > 0]", "return terms"), "the step reads from a tensor"),
    (with_loss("np.random.beta(1, 1)", "return terms"), "draws random numbers"),
    (with_loss("self.n += 1", "return terms"), "the step changes `n`"),
    (with_loss("return {'head': self.head(torch.ones(1, 32)).sum()}"), "does not use backbone.conv1.weight"),
    (with_phase("replace(p, loss_weights={'clasification': 2})"), "`clasification`, and the term is `classification`"),
    (with_phase("p.loss"), "must yield a Phase"),
    (with_phase("replace(p, parameters=self.parameters())"), "must be a list"),
    (with_phase("replace(p, parameters=[nn.Parameter(torch.ones(1))])"), "parameters that checkpoints would miss"),
    (with_phase("replace(p, samples=np.arange(100))"), "and no others"),
    (with_phase("replace(p, replays=1)"), "nothing is remembered"),
]
BROKEN_BACKBONES = [
    ("Mine = 3", "must be a subclass of torch.nn"),
    ("class Mine(nn.Module): pass", "cannot build"),
    (with_layers("nn.Conv2d(3, 4, 1)"), "for 2 it returned shape (2, 4, 16, 16)"),
    (with_layers("nn.Conv2d(1, 4, 1)"), "fails on channels-last images of data.image_size=16"),
    (with_layers("nn.BatchNorm2d(3, momentum=None), nn.Flatten()"), "cannot take the statistics"),
]


def refusal(capsys, image_root, tmp_path, name, keys):
    with pytest.raises(SystemExit) as stop:
        main(["run", name, *tiny.arguments(tiny.overrides(name, image_root, tmp_path / "run", keys))])
    assert stop.value.code == 2 and not (tmp_path / "run" / "checkpoints").exists()
    return capsys.readouterr().err


@pytest.mark.parametrize(
    ("key", "source", "message"),
    [*[("method.name", *case) for case in BROKEN_METHODS], *[("model.backbone", *case) for case in BROKEN_BACKBONES]],
    ids=lambda value: value[-30:],
)
def test_a_broken_contract_is_named_before_any_step(capsys, image_root, tmp_path, key, source, message):
    (tmp_path / "mine.py").write_text(HEADER + source)
    assert message in refusal(capsys, image_root, tmp_path, "c100_replay", {key: f"{tmp_path}/mine.py:Mine"})


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        (DERPP, {"method.name": "absent.py:Mine"}, "there is no file"),
        (DERPP, {"method.name": "absent.module:Mine"}, "there is no module 'absent.module'"),
        (DERPP, {"method.alhpa": 1}, "Did you mean 'method.alpha'?"),
        (DERPP, {"method.alpha": -1}, "method.alpha=-1 is impossible"),
        (DERPP, {}, "set memory.total"),
        ("c100_il", {"model.backbone": CONVNET, "model.dept": 2}, "Did you mean 'model.depth'?"),
        ("c100_il", {"model.backbone": "timm:resnet_18"}, "Did you mean 'resnet18'?"),
        ("c100_il", {"model.backbone": "timm:vit_tiny_patch16_224"}, "model.arguments.img_size=16"),
        ("c100_podnet", VIT, "podnet needs feature maps"),
        ("c100_il_ours", VIT, "set model.gates=none framework=null"),
    ],
)
def test_a_wrong_recipe_is_refused(capsys, image_root, tmp_path, name, keys, message):
    assert message in refusal(capsys, image_root, tmp_path, name, keys)


def test_a_loss_may_read_tensors_once_compiling_is_off(train, tmp_path):
    (tmp_path / "mine.py").write_text(HEADER + with_loss("y.max().item()", "return terms"))
    keys = {"method.name": f"{tmp_path}/mine.py:Mine", "train.compile": False, "train.cuda_graph": False}
    train("c100_replay", keys | {"scenario.tasks": 2}, "mine")
    train("c100_replay", {"scenario.tasks": 2}, "replay")
    assert (
        tiny.distance(tiny.weights(tmp_path / "mine"), tiny.weights(tmp_path / "replay")) == 0
    )  # the trial left no trace
