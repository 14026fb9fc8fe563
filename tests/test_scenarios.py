"""Tasks, sample order and learning rates."""

import math

import numpy as np
import pytest
from scipy.io import savemat

import tiny
from onward.data.scenario import class_order, open_datasets, plan_tasks
from onward.errors import UserError
from onward.loading.recipes import load_recipe
from onward.recipe import Optimization
from onward.training.feed import epoch_order
from onward.training.optimizer import learning_rate


def plan(root, more=None):
    recipe = load_recipe("c100_sl", tiny.overrides("c100_sl", root, "unused", {"scenario.tasks": None, **(more or {})}))
    return plan_tasks(recipe, open_datasets(recipe))


def test_published_orders():
    assert class_order(load_recipe("c10_sl"), ["class"] * 10) == [1, 4, 9, 6, 3, 5, 0, 2, 8, 7]
    order = class_order(load_recipe("c100_podnet"), ["class"] * 100)
    assert order == np.random.RandomState(1993).permutation(100).tolist()


def test_an_order_may_name_its_classes():
    def order(text):
        return class_order(load_recipe("c10_sl", [f"scenario.order={text}"]), ["1", "2", "caf\u00e9", "owl"])

    assert order("[owl, cafe\u0301]") == [3, 2]
    assert (order("['2', '1']"), order("[2, 1]")) == ([1, 0], [2, 1])
    with pytest.raises(UserError, match=r"no class 'owls'\. Did you mean 'owl'"):
        order("[owls]")


def test_tasks_follow_the_order_and_the_last_takes_what_is_left(image_root):
    tasks = plan(image_root, {"scenario.order": [7, 2, 9, 0, 4, 11], "scenario.base": 3})
    assert tasks.class_names == ["class07", "class02", "class09", "class00", "class04", "class11"]
    original = [set(stage.source.split.labels[stage.samples]) for stage in tasks.stages]
    assert original == [{7, 2, 9}, {0, 4}, {11}]
    assert [set(stage.source.labels[stage.samples]) for stage in tasks.stages] == [{0, 1, 2}, {3, 4}, {5}]


def test_data_incremental_shares_are_equal_and_disjoint(image_root, train):
    stages = plan(image_root, {"scenario.kind": "data", "scenario.tasks": 4}).stages
    assert [(len(stage.samples), stage.classes) for stage in stages] == [(27, range(12))] * 4
    assert len(set(np.concatenate([stage.samples for stage in stages]))) == 108
    assert len(train("c100_slmlp", {"scenario.kind": "data", "method.strategy": "lwf"})["accuracy"]) == 3


def test_fraction_and_label_noise_touch_training_alone(image_root):
    tasks = plan(image_root, {"scenario.base": 6, "scenario.fraction": 0.67, "scenario.label_noise": 0.25})
    stage, true = tasks.stages[0], tasks.parts[0].train.labels
    assert np.bincount(true[stage.samples]).tolist() == [6] * 6
    assert (stage.source.labels[stage.samples] != true[stage.samples]).sum() == 9
    assert set(stage.source.labels[stage.samples]) == set(range(6))
    assert np.array_equal(true, plan(image_root).parts[0].train.labels)


def test_sequence_of_data_sets_with_svhn(image_root, tmp_path, train, monkeypatch):
    monkeypatch.setattr("torchvision.datasets.svhn.check_integrity", lambda *_: True)
    generator = np.random.default_rng(0)
    for split, count in ("train", 40), ("test", 30):
        pixels, digits = generator.integers(0, 256, (32, 32, 3, count), np.uint8), np.arange(count) % 10 + 1
        savemat(tmp_path / f"{split}_32x32.mat", {"X": pixels, "y": digits[:, None]})
    more = {"data.root": [str(tmp_path), str(image_root)], "scenario.test_per_class": 2}
    tasks = plan(image_root, more)
    assert [stage.classes for stage in tasks.stages] == [range(10), range(10, 22)]
    assert [len(part.test.samples) for part in tasks.parts] == [20, 24]
    # Next to no training, so that the features keep the colours on any CPU.
    probe = {"evaluation.linear_probe": {"epochs": 1, "batch_size": 8}}
    summary = train("pair_sl", more | probe | {"train.lr": 1e-6, "model.width": 16, "scenario.test_per_class": 5})
    assert summary["accuracy"] == pytest.approx(np.mean(summary["accuracy_matrix"], 1))
    on_noise, on_colours = summary["accuracy_matrix"][1]
    assert on_colours > 55 and on_noise < 35  # chance is about 10


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"scenario.order": "podnet_c100_1"}, "orders 100 classes, but the data has 12"),
        ({"scenario.order": "sed1993"}, "Did you mean 'seed1993'"),
        ({"scenario.order": [0, 0, 1]}, "each at most once"),
        ({"scenario.base": 13}, "scenario.base=13 is more than the 12 classes"),
        ({"scenario.skip": 6}, "leaves none"),
    ],
)
def test_impossible_scenarios(image_root, more, message):
    with pytest.raises(UserError, match=message):
        plan(image_root, more)


def test_last_batch_is_filled_from_the_start_or_dropped():
    samples = np.arange(100, 110)
    filled = epoch_order(samples, [0, 1], Optimization(batch_size=4)).ravel()
    assert sorted(filled[:10]) == samples.tolist() and filled[10:].tolist() == filled[:2].tolist()
    assert epoch_order(samples, [0, 1], Optimization(batch_size=4, last_batch="drop")).ravel().tolist() == [*filled[:8]]
    assert epoch_order(samples, [0, 1], Optimization(batch_size=32, last_batch="drop")).shape == (1, 32)
    assert epoch_order(samples, [1, 0], Optimization(batch_size=4)).ravel().tolist() != filled.tolist()


def test_class_balanced_order():
    labels = np.repeat([0, 3], [100, 3900])
    order = epoch_order(np.arange(4000), [0], Optimization(batch_size=100), balance_by=labels)
    assert (labels[order] == 0).mean() == pytest.approx(0.5, abs=0.03)


def test_rates_by_epoch():
    def rates(name, task=1, **more):
        options = load_recipe(name, {f"train.{key}": value for key, value in more.items()}).train.of_task(task)
        return [learning_rate(options, epoch) for epoch in range(options.epochs)]

    cosine = [0.4 * (1 + math.cos(math.pi * epoch / 490)) / 2 for epoch in range(490)]
    assert rates("c100_simclr") == pytest.approx([*np.linspace(0.003, 0.4, 10), *cosine])
    assert rates("c100_simclr", epochs=4) == pytest.approx([0.003, 0.4, 0.4, 0.2])
    assert rates("c100_icarl") == pytest.approx([2] * 49 + [0.4] * 14 + [0.08] * 7)
    assert rates("in100_ucir") == pytest.approx([0.1] * 30 + [0.01] * 30 + [0.001] * 30)
    assert (rates("c100_bsce", task=0)[0], rates("c100_bsce")[0]) == (0.1, 0.02)
    assert (len(rates("c10_co2l", task=0)), len(rates("c10_co2l"))) == (500, 100)
