"""No image passes a frozen network twice, and the cache never changes a result."""

import os
import shutil

import launching
import numpy as np
import pytest
import torch

import tiny
from onward.errors import UserError
from onward.evaluation import feature_cache, features, frozen
from onward.evaluation.feature_cache import FeatureCache
from onward.storage.checkpoint import Checkpoints
from onward.workflows.evaluate import evaluate

IMAGES = 6 * (9 + 5)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ONWARD_FEATURES", str(tmp_path / "features"))
    return tmp_path / "features"


@pytest.fixture
def passed(monkeypatch):
    """`passed()` counts the images that have been encoded, on their own or with prompts, since it was last called."""
    counts, check = [], features.require_finite
    monkeypatch.setattr(features, "require_finite", lambda rows: counts.append(len(rows)) or check(rows))
    return lambda: sum(counts.pop() for _ in range(len(counts)))


def learn(name, root, more=None):
    run = tiny.experiment(name, root, more)
    assert len([*run.run(Checkpoints())]) == 3
    return run.method


def test_tasks_methods_copies_and_later_probes_share_one_pass(image_root, tmp_path, train, passed, monkeypatch):
    train("c100_simplecil")
    assert passed() == IMAGES
    evaluate(tmp_path / "run")
    same_view = {"views.test.center_fraction": 0.875}
    learn("c100_ranpac", shutil.copytree(image_root, tmp_path / "copy"), {"method.adapter_width": 0} | same_view)
    assert passed() == 0
    learn("c100_aper", image_root)
    assert passed() == IMAGES  # with its adapters
    learn("c100_l2p", image_root)
    assert passed() == 10 + 20 + 30  # each test with prompts, and no queries
    learn("c100_ease", image_root)
    assert passed() == 18 * (1 + 2 + 3) + 30 * 3
    cached = learn("c100_simplecil", image_root).prototypes
    monkeypatch.setenv("ONWARD_FEATURES_GB", "0")
    assert torch.equal(cached, learn("c100_simplecil", image_root).prototypes) and passed() > IMAGES


def test_whatever_changes_the_features_misses_the_cache(image_root, tmp_path, passed):
    other_heads = tiny.VIT["model.arguments"] | {"num_heads": 4}  # with the same weights
    changes = {"seed": 1, "data.mean": [0.1] * 3, "data.std": [0.5] * 3, "views.test.center_fraction": 0.5}
    for key, value in (
        {"scenario.tasks": 3, "train.precision": "bf16", "model.arguments": other_heads} | changes
    ).items():
        learn("c100_simplecil", image_root, {key: value})
        assert passed() == IMAGES, key
    learn("c100_simplecil", tiny.write_images(tmp_path / "other", seed=1))
    assert passed() == IMAGES


def test_random_views_and_learning_backbones_are_not_cached(image_root, folder):
    learn("c100_simplecil", image_root, {"views.test.flip": 0.5})
    learn("c100_inflora", image_root)
    assert not folder.exists()


def test_the_cache_gives_no_method_the_images_of_an_earlier_task(image_root):
    run = tiny.experiment("c100_simplecil", image_root)
    learn("c100_simplecil", image_root)
    with run.task(0) as (task, _), pytest.raises(UserError, match="neither of the task nor remembered"):
        task.features(run.tasks.stages[1].samples, run.recipe.test_view)


def test_a_broken_off_pass_goes_on_and_damage_is_computed_again(image_root, folder, passed, monkeypatch):
    monkeypatch.setattr(frozen, "IMAGES_PER_PIECE", 10)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(FeatureCache, "trim", lambda self: 1 / 0)
        learn("c100_simplecil", image_root)
    (piece,) = folder.glob("*/*")
    assert passed() == 10
    expected, content = learn("c100_simplecil", image_root).prototypes, piece.read_bytes()
    assert passed() == IMAGES - 10
    for damaged in b"", content[:700], content[:700] + bytes(8) + content[708:]:
        earlier = {*folder.glob("*/*")}
        piece.write_bytes(damaged)
        assert torch.equal(learn("c100_simplecil", image_root).prototypes, expected) and passed() == 10
        (piece,) = {*folder.glob("*/*")} - earlier


def test_the_pieces_read_longest_ago_give_way_to_the_limit(folder, monkeypatch):
    monkeypatch.setenv("ONWARD_FEATURES_GB", "1e-5")
    images, rows = np.arange(10, dtype=np.uint64), np.ones((10, 100), np.float32)  # two such pieces fit
    for age, key in enumerate("ab"):
        FeatureCache(key).write(images, rows)
        os.utime(next((folder / key).iterdir()), (age, age))
    (folder / "a/mine.npz").write_bytes(bytes(20_000))
    assert FeatureCache("a").read(images, 100)[1].all()
    FeatureCache("c").write(images, rows)
    assert [FeatureCache(key).read(images, 100)[1].all() for key in "abc"] == [True, False, True]
    assert (folder / "a/mine.npz").exists()


def test_a_cache_that_cannot_be_written_stops_no_run(image_root, folder, monkeypatch):
    warnings = []
    monkeypatch.setattr(feature_cache.log, "warning", lambda text, *values: warnings.append(text % values))
    folder.write_text("a file")
    learn("c100_simplecil", image_root)
    assert len(warnings) == 1 and "Set ONWARD_FEATURES" in warnings[0]


@pytest.mark.parametrize("limit", ["ten", "-1", "nan"])
def test_a_senseless_limit_is_refused(monkeypatch, limit):
    monkeypatch.setenv("ONWARD_FEATURES_GB", limit)
    with pytest.raises(UserError, match="size in gigabytes"):
        FeatureCache("a")


def train_on_cache(root, out, cache):
    os.environ["ONWARD_FEATURES"], frozen.IMAGES_PER_PIECE = str(cache), 2
    launching.train("c100_simplecil", root, out)


def test_runs_that_fill_one_cache_at_once_get_what_a_run_without_it_does(image_root, tmp_path, train, monkeypatch):
    one, other = (
        launching.started(tmp_path, "ddp", 1, train_on_cache, image_root, tmp_path / out, tmp_path / "both")
        for out in "ab"
    )
    with one as first, other as second:
        assert first.wait() + second.wait() == [0, 0]
    monkeypatch.setenv("ONWARD_FEATURES_GB", "0")
    train("c100_simplecil")
    assert max(tiny.distance(tiny.weights(tmp_path / out), tiny.weights(tmp_path / "run")) for out in "ab") < 1e-6
