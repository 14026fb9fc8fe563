"""Every shipped recipe and every pair of objective and strategy trains, traces whole, and never waits for a device."""

import copy
import math

import pyarrow.parquet as pq
import pytest
import torch
from launching import EXHAUSTIVE
from safetensors.torch import load_file
from torch._dynamo.utils import counters

import tiny
from onward.errors import UserError
from onward.loading.recipes import shipped_recipes
from onward.models.resnet import BLOCKS
from onward.storage.checkpoint import Checkpoints
from onward.training.forward import weighed

CLASSIFIERS = ["c100_finetune", "c100_icarl", "c100_il", "c100_bsce", "c100_ucir", "c100_podnet", "c10_co2l"]
CROSS_ENTROPY, EMBEDDING = (
    ["sl", "slmlp", "trex"],
    ["supcon", "simclr", "barlow", "simsiam", "byol", "vicreg", "moco", "swav"],
)
PAIRS = [
    *[(f"c100_{name}", strategy) for name in CROSS_ENTROPY for strategy in ("finetune", "lwf", "pfr")],
    *[(f"c100_{name}", strategy) for name in EMBEDDING for strategy in ("finetune", "pfr", "cassle")],
]
FRAMEWORK = [f"{name}_ours" for name in CLASSIFIERS[2:]]
EVERY_STEP = [*[(name, None) for name in CLASSIFIERS + FRAMEWORK], *PAIRS]

# test_pretrained_runs.py has those methods' CIFAR-100 recipes, from which the others differ in a few numbers.
# So do the baselines' ImageNet-100 forms. test_domains.py has DomainNet's.
RECIPES = [
    name
    for name in shipped_recipes()
    if not name.startswith("domainnet")
    and (
        EXHAUSTIVE
        or name in ("own_ranpac", "in100b0_fetril")
        or not (tiny.pretrained_method(name) or "in100b0" in name)
    )
]


@pytest.fixture
def shallow(monkeypatch):
    """Tracing takes time for each layer, and three blocks have every kind."""
    monkeypatch.setitem(BLOCKS, "resnet18", (2, 1))


def with_strategy(strategy):
    return {"method.strategy": strategy} if strategy else {}


@pytest.mark.parametrize("name", RECIPES)
def test_recipe_runs_three_tasks_and_scores_its_own_predictions(train, tmp_path, name):
    summary, rows = train(name), pq.read_table(tmp_path / "run/predictions.parquet").to_pylist()
    hits = [[row[summary["accuracy_of"]] == row["label"] for row in rows if row["task"] == task] for task in range(3)]
    assert summary["accuracy"] == pytest.approx([100 * sum(one) / len(one) for one in hits])
    first, last = (load_file(tmp_path / f"run/tasks/0{task}.safetensors") for task in (1, 3))
    learned = "backbone.conv1.weight" if "fetril" not in name else "head.weight.values"
    learning = last.keys() if tiny.pretrained_method(name) else [learned]
    assert not all(key in first and torch.equal(first[key], last[key]) for key in learning)


@pytest.mark.parametrize(("name", "strategy"), [pair for pair in PAIRS if pair[1] != "finetune"])
def test_strategy_adds_a_distillation_term_from_the_second_task(train, tmp_path, name, strategy):
    train(name, {"method.strategy": strategy, "scenario.tasks": 2})
    first, second = tiny.metrics(tmp_path / "run")
    assert first["distillation"] is None
    assert math.isfinite(second["distillation"]) and second["distillation"] != 0


@pytest.mark.parametrize(("name", "strategy"), [("c100_sl", "cassle"), ("c100_simclr", "lwf"), ("c100_byol", "lwf")])
def test_senseless_pair_is_refused_with_the_reason(train, name, strategy):
    with pytest.raises(UserError, match=f"method.strategy={strategy} distils .* choose"):
        train(name, {"method.strategy": strategy})


@pytest.mark.parametrize(("name", "strategy"), EVERY_STEP)
def test_step_traces_without_a_break_and_computes_the_same(shallow, image_root, name, strategy):
    """Traced, BatchNorm takes its all-groups-at-once form, so this also compares the two forms in whole models."""
    _, phase, images, labels = tiny.second_task(tiny.experiment(name, image_root, with_strategy(strategy)))
    torch.compiler.reset()
    expected = copy.deepcopy(phase.loss)(images, labels)  # of a copy, as a step may fill a queue
    traced = torch.compile(phase.loss, backend="eager", fullgraph=True, dynamic=False)(images, labels)
    torch.testing.assert_close(traced, expected, rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize(("name", "strategy"), [*EVERY_STEP[:12], *PAIRS[1::3], *PAIRS[-22::3]])
def test_step_runs_on_the_meta_device(image_root, name, strategy):
    """Meta tensors have no values, so reading one back, or a shape that depends on one, raises."""
    run = tiny.experiment(name, image_root, with_strategy(strategy))
    _, phase, images, labels = tiny.second_task(run)
    method, loss, trained = copy.deepcopy((run.method, phase.loss, phase.parameters))
    names = [name for name, parameter in method.named_parameters() if any(parameter is p for p in trained)]
    method.to("meta")
    total, _ = weighed(loss, {}, images.to("meta"), labels.to("meta"))
    total.backward()
    assert [name for name, parameter in method.named_parameters() if parameter.grad is not None] == names


@pytest.mark.parametrize(("name", "strategy", "graphs"), [("c100_podnet_ours", None, 3), ("c100_slmlp", "lwf", 2)])
def test_graphs_do_not_grow_with_tasks(shallow, image_root, name, strategy, graphs):
    more = {"scenario.tasks": 6, "train.compile": "aot_eager", **with_strategy(strategy)}
    run = tiny.experiment(name, image_root, more)
    counters.clear()
    after_each_task = [counters["stats"]["unique_graphs"] for _ in run.run(Checkpoints())]
    assert after_each_task[1:] == [graphs] * 5
    assert not counters["graph_break"]


def test_inductor_trains_as_eager_does(shallow, train, tmp_path):
    more = {"scenario.tasks": 1, "model.gates": "se"}
    train("c100_bsce", more, "eager")
    counters.clear()
    train("c100_bsce", {**more, "train.compile": True}, "compiled")
    assert counters["aot_autograd"]["autograd_cache_saved"] + counters["aot_autograd"]["autograd_cache_hit"] == 1
    assert tiny.distance(tiny.weights(tmp_path / "compiled"), tiny.weights(tmp_path / "eager")) < 2e-3
