import json
import shutil

import numpy as np
import pytest

import onward
import tiny
from onward.data import open_dataset
from onward.errors import UserError
from onward.loading.recipes import load_recipe
from onward.tools.cli import main
from onward.training.step import Step

optuna = pytest.importorskip("optuna")  # a GPU machine that only checks itself may lack it
from onward.workflows.tune import Tuner, pseudo_sequence, published_space  # noqa: E402

SMALL = {"scenario.base": 5, "scenario.tasks": None}


def tuner(root, folder, name="c100_ucir", space=None, more=None):
    return Tuner(load_recipe(name, tiny.overrides(name, root, "unused", SMALL | (more or {}))), folder, space)


def test_spaces_are_the_papers():
    sizes = {key: len(values) for key, values in published_space(load_recipe("in100_ucir_ours")).items()}
    assert sorted(sizes.values()) == [3, 4, 5, 5, 20, 20, 20, 20]
    assert set(published_space(load_recipe("c100_podnet"))) == {"method.flat", "method.spatial"}
    assert len(published_space(load_recipe("c10_co2l_ours"))) == 7


def test_pseudo_sequence_is_the_base_classes_as_30_10_10():
    scenario = pseudo_sequence(load_recipe("c100_ucir"), ["class"] * 100)["scenario"]
    assert (scenario["base"], scenario["increment"], len(scenario["order"])) == (30, 10, 50)
    assert scenario["order"][:3] == [68, 56, 78]


def test_hold_out_partitions_the_training_split(image_root, tmp_path):
    dataset = open_dataset(str(image_root), None)
    cut = Tuner(
        load_recipe("c100_ucir", tiny.overrides("c100_ucir", image_root, "run", {"scenario.base": 4})), tmp_path
    ).dataset
    assert sorted([*cut.train.keys, *cut.test.keys]) == sorted(dataset.train.keys)
    assert np.bincount(cut.test.labels).tolist() == [1] * 12


def test_command_never_reads_test_images_resumes_and_leaves_a_recipe(image_root, tmp_path):
    root = shutil.copytree(image_root, tmp_path / "images")
    for path in root.glob("val/*/*"):
        path.write_bytes(b"not an image")
    keys = tiny.arguments(tiny.overrides("c100_ucir", root, tmp_path / "run", SMALL))
    for trials in 2, 3:
        main(["tune", "c100_ucir", *keys, "--trials", str(trials)])
    study = tuner(root, tmp_path / "run-study").study
    assert len(study.trials) == 3
    assert len({json.dumps(trial.params) for trial in study.trials}) == 3
    best = tmp_path / "run-study" / "best.yaml"
    assert load_recipe(best).method.flat == study.best_trial.user_attrs["values"]["method.flat"]
    assert len(onward.train(best, {"data.root": image_root, "out": tmp_path / "best"})["accuracy"]) == 5


def test_first_task_is_trained_once_and_the_score_is_the_same(image_root, tmp_path, monkeypatch):
    steps, call = [], Step.__call__
    monkeypatch.setattr(
        Step, "__call__", lambda self, *batch: (call(self, *batch), steps.append(self.totals["loss"].item()))
    )

    def losses(folder, values):
        steps.clear()
        worker = tuner(image_root, tmp_path / folder, "c100_ucir_ours")
        worker.score(worker.study.ask(), values)
        return list(steps)

    values = {"method.flat": 9.0, "framework.alpha": 0.5, "train.lr": 0.01}
    losses("shared", {"method.flat": 1.0, "framework.alpha": 0.5, "train.lr": 0.002})
    alone, first_task_steps = losses("alone", values), 3
    assert losses("shared", values) == alone[first_task_steps:]
    assert len(losses("shared", values | {"framework.alpha": 0.3})) == len(alone)


def test_workers_share_a_study_and_poor_or_diverged_trials_are_pruned(image_root, tmp_path):
    first, second = (tuner(image_root, tmp_path, space={"train.lr": [0.01, 1e30]}) for _ in range(2))
    for _ in range(5):
        first.study.add_trial(
            optuna.trial.create_trial(value=101, intermediate_values={1: 101}, user_attrs={"values": {"train.lr": 0.5}})
        )
    for position in 0, 1:
        first.study.enqueue_trial({"train.lr": position})
    assert load_recipe(second.search(7)).train.lr == 0.5
    assert [trial.state.name for trial in first.study.trials[5:]] == ["PRUNED"] * 2
    assert list(first.study.trials[5].intermediate_values) == [1]


def test_edited_code_joins_no_study_and_is_another_run_of_its_best_recipe(image_root, tmp_path):
    (file := tmp_path / "mine.py").write_text("from onward.methods import Baseline as Mine")
    worker = tuner(image_root, tmp_path / "study", space={"train.lr": [0.1]}, more={"method.name": f"{file}:Mine"})
    worker.study.add_trial(optuna.trial.create_trial(value=1, user_attrs={"values": {"train.lr": 0.1}}))
    best = worker.search(1)
    before = load_recipe(best).out
    file.write_text(file.read_text() + "\nedited = True")
    assert load_recipe(best).out != before
    with pytest.raises(UserError, match="edited after the study began"):
        worker.search(2)


def test_mistakes_are_refused_before_any_trial(image_root, tmp_path):
    with pytest.raises(UserError, match=r"Did you mean 'method\.flat'"):
        tuner(image_root, tmp_path, space={"method.flta": [1]})
    with pytest.raises(UserError, match="tunes nothing of bsce"):
        tuner(image_root, tmp_path, "c100_bsce")
    tuner(image_root, tmp_path)
    with pytest.raises(UserError, match="choose another --study"):
        tuner(image_root, tmp_path / "study.log")
    with pytest.raises(UserError, match=r"another study \(train\.epochs is 1 there and 2 here"):
        tuner(image_root, tmp_path, more={"train.epochs": 2})
