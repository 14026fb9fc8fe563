"""Forgetting, transfer, task-incremental and top-5 accuracy."""

import shutil
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest

import onward
import tiny
from onward.evaluation.classification import retention
from onward.methods import Baseline
from onward.training.feed import open_feed


@pytest.mark.parametrize(
    ("matrix", "forgetting", "bwt"),
    [([[90], [70, 80], [50, 60, 85]], 30, -30), ([[50], [70, 80], [60, 90, 85]], 5, 10)],
)
def test_forgetting_counts_from_the_best_accuracy_and_bwt_from_the_first(matrix, forgetting, bwt):
    figures = retention(matrix)
    assert (figures["average_forgetting"], figures["bwt"]) == (forgetting, bwt)


def test_figures_follow_from_the_saved_models(train, image_root, tmp_path):
    keys = {"scenario.base": 2, "scenario.increment": 5, "seed": 1}
    summary, run = train("c100_replay", keys), tiny.experiment("c100_replay", image_root, keys)
    test = run.tasks.parts[0].test
    with open_feed(test, test.samples, run.recipe.data, run.hardware) as feed:
        images, labels = next(feed.batches(test.samples[None], [run.recipe.test_view], [0]))
    methods = [run.method, *(onward.load(tmp_path / "run", task).method for task in (1, 2, 3))]
    scores, labels = [one.head(one.backbone(images).features).detach().numpy() for one in methods], labels.numpy()

    def accuracy(model, task, task_is_known=False):
        start, stop = (0, 2, 7, 12)[task : task + 2]
        own, first = (start <= labels) & (labels < stop), start * task_is_known
        return 100 * np.mean(scores[model][own, first:stop].argmax(1) + first == labels[own])

    better = (scores[3] > scores[3][np.arange(len(labels)), labels][:, None]).sum(1)
    assert summary["last"] < summary["top5"] == pytest.approx(100 * np.mean(better < 5))
    assert summary["task_il"] == pytest.approx(fmean(accuracy(3, task, True) for task in range(3)))
    pairs = [(accuracy(task, task), accuracy(0, task)) for task in (1, 2)]
    recorded = [(task["accuracy_before"], task["accuracy_untrained"]) for task in summary["tasks"][1:]]
    assert np.array(recorded) == pytest.approx(np.array(pairs)) and np.any(pairs)
    assert summary["fwt"] == pytest.approx(fmean(before - untrained for before, untrained in pairs))


def test_measuring_forward_transfer_changes_no_weight(train, tmp_path, monkeypatch):
    assert "fwt" in train("c100_replay", out="measured")
    monkeypatch.setattr(Baseline, "scores_unseen_classes", lambda method: False)
    assert "fwt" not in train("c100_replay", out="plain")
    assert tiny.distance(tiny.weights(tmp_path / "measured"), tiny.weights(tmp_path / "plain")) == 0


def test_a_released_run_finishes_with_the_figures_that_it_can_still_have(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "data/runs-format-1/interrupted", tmp_path / "run")
    summary = onward.train(folder / "recipe.yaml", {"out": folder})
    assert summary.keys() >= {"average_forgetting", "bwt", "task_il", "top5"}
    assert "fwt" not in summary and "accuracy_before" not in summary["tasks"][1]
