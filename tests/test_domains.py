"""Tasks that bring the same classes again: a domain each, or a share of the data each."""

import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from launching import EXHAUSTIVE

import onward
import tiny
from onward.errors import UserError
from onward.loading.recipes import load_recipe, shipped_recipes
from onward.methods import METHODS
from onward.models.resnet import BLOCKS
from onward.storage.checkpoint import Checkpoints

TRAIN, TEST = (6, 8, 7), (3, 4, 5)  # each domain's images of a class
BUFFER = {"memory.per_class": None, "memory.total": 12}
CLASSIFIERS = {
    **{name: (f"c100_{name}", {}) for name in ("finetune", "replay", "joint", "il", "bsce")},
    **{
        name: (f"c100b0_{name}", {"model.backbone": "resnet18", "train.first_task_length": 1})
        for name in ("lwf", "ewc")
    },
    **{name: (f"c10_{name}", BUFFER) for name in ("er", "derpp", "agem")},
    **{name: (f"c100_{name}", {}) for name in ("simplecil", "aper", "ranpac", "l2p", "dualprompt", "coda")},
}


@pytest.fixture(autouse=True)
def shallow(monkeypatch):
    monkeypatch.setitem(BLOCKS, "resnet18", (1, 1))


@pytest.fixture(scope="module")
def roots(tmp_path_factory):
    """The second spells a class in its own way, which sorts first, and the third lacks one."""
    folder = tmp_path_factory.mktemp("domains")
    roots = [tiny.write_images(folder / f"domain{i}", 4, TRAIN[i], TEST[i], seed=i) for i in range(3)]
    for split in "train", "val":
        (roots[1] / split / "class02").rename(roots[1] / split / "CLASS02")
        shutil.rmtree(roots[2] / split / "class01")
    return [str(root) for root in roots]


def domains(roots, **more):
    return {"data.root": roots, "scenario.kind": "domains", **more}


def test_each_domain_is_a_task_over_the_same_classes_matched_by_name(roots):
    tasks = tiny.experiment("c100_sl", None, domains(roots)).tasks
    assert tasks.class_names == ["class00", "class01", "class02", "class03"] and tasks.whole_classes == 4
    for root, stage in zip(roots, tasks.stages, strict=True):
        names = [stage.source.split.name(sample) for sample in stage.samples]
        assert stage.classes == range(4) and all(root in name for name in names)
        assert all(
            f"class0{label}" in n.lower() for n, label in zip(names, stage.source.labels[stage.samples], strict=True)
        )
    assert [len(stage.samples) for stage in tasks.stages] == [24, 32, 21]
    cut = tiny.experiment("c100_sl", None, domains(roots) | {"scenario.tasks": 2, "scenario.test_per_class": 2}).tasks
    assert (len(cut.parts[0].train.samples), len(cut.parts[0].test.samples)) == (24 + 32, 2 * 4 * 2)


def test_other_classes_are_refused_unless_the_classes_are_chosen(roots):
    with pytest.raises(UserError, match=r"(?s)domain0 has some that .*domain2 lacks.*'class01'"):
        tiny.experiment("c100_sl", None, domains([roots[2], roots[0]]))
    tasks = tiny.experiment("c100_sl", None, domains([roots[2], roots[0]]) | {"data.classes": 2}).tasks
    assert tasks.class_names == ["class00", "class02"] and [len(s.samples) for s in tasks.stages] == [14, 12]
    with pytest.raises(UserError, match="needs a list of different data sets"):
        load_recipe("c100_sl", domains(roots[0]))


def test_a_later_domain_may_lack_a_class_in_one_split(train, tmp_path, roots):
    later = tiny.write_images(tmp_path / "later", 4, 3, 2, seed=5)
    shutil.rmtree(later / "train/class00")
    shutil.rmtree(later / "val/class03")
    for name in "c100_sl", "c100_bsce":
        summary = train(name, domains([roots[0], str(later)]), name)
        assert len(summary["accuracy_matrix"][-1]) == 2 and all(
            row["loss"] < 20 for row in tiny.metrics(tmp_path / name)
        )


def test_the_table_names_all_classifiers_that_can_revisit_classes(train, roots):
    assert {name for name, method in METHODS.items() if method.revisits_classes} == {*CLASSIFIERS}
    with pytest.raises(UserError, match=r"ucir expects new classes .* one of finetune, replay"):
        train("c100_ucir", domains(roots))


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_a_classifier_is_tested_on_the_domains_so_far(train, tmp_path, roots, name):
    recipe, keys = CLASSIFIERS[name]
    summary = train(recipe, domains(roots) | keys)
    rows, sizes = pq.read_table(tmp_path / "run/predictions.parquet").to_pylist(), [12, 16, 15]
    for task in range(3):
        hits = np.array([row["classifier"] == row["label"] for row in rows if row["task"] == task])
        assert len(hits) == sum(sizes[: task + 1]) and summary["accuracy"][task] == pytest.approx(100 * hits.mean())
        by_domain = [100 * part.mean() for part in np.split(hits, np.cumsum(sizes[:task]))]
        assert summary["accuracy_matrix"][task] == pytest.approx(by_domain)
    later = [row for row in tiny.metrics(tmp_path / "run") if row["task"]]
    for term in {"il": ["logits"], "lwf": ["logits", "classification"], "ewc": ["penalty"]}.get(name, ()):
        assert all(0 < row[term] < 10 for row in later)
    assert onward.load(tmp_path / "run")(torch.zeros(1, 3, 16, 16)).shape == (1, 4)


def test_exemplars_come_from_all_domains_alike(roots):
    run = tiny.experiment("c100_replay", None, domains(roots) | {"memory.per_class": 6})
    origins = run.tasks.parts[0].train.split.origins
    held = [
        [np.bincount(origins[s]).tolist() for s in run.method.exemplars.of_class.values()]
        for _ in run.run(Checkpoints())
    ]
    assert held == [[[6]] * 4, [[3, 3]] * 4, [[2, 2, 2], [3, 3], [2, 2, 2], [2, 2, 2]]]


def test_shares_of_the_data_give_simplecil_the_prototypes_of_the_whole(train, tmp_path, roots):
    keys = {"data.root": roots[0], "scenario.kind": "data"}
    parts, whole = (
        train("c100_simplecil", keys, "parts"),
        train("c100_simplecil", keys | {"scenario.tasks": 1}, "whole"),
    )
    torch.testing.assert_close(*(tiny.weights(tmp_path / out)["prototypes"] for out in ("parts", "whole")))
    assert parts["last"] == whole["last"] and "fwt" not in parts


def test_a_run_over_domains_resumes_bit_for_bit(train, tmp_path, roots):
    train("c100_bsce", domains(roots), "unbroken")
    assert tiny.stopped_every(5, lambda: train("c100_bsce", domains(roots))) >= 2
    assert (tmp_path / "run/model.safetensors").read_bytes() == (tmp_path / "unbroken/model.safetensors").read_bytes()


@pytest.mark.parametrize(
    "name", [n for n in shipped_recipes() if "domainnet" in n and (EXHAUSTIVE or "simclr" not in n)]
)
def test_an_objective_is_probed_on_all_domains_and_on_each(train, roots, name):
    probe = {"evaluation.linear_probe.epochs": 2, "evaluation.linear_probe.batch_size": 8}
    summary = train(name, {"data.root": roots, **probe})
    assert len(summary["class_names"]) == 4 and np.shape(summary["accuracy_matrix"]) == (3, 3)
    assert len(summary["tasks"][-1]["linear_probe"]) == 1 and len(summary["tasks"][-1]["linear_probe_by_domain"]) == 3
