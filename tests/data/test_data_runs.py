"""Whole runs on a user's own images."""

import hashlib
import json
import logging
import shutil

import pyarrow.parquet as pq
import pytest
import torch
from data_helpers import photo, save
from safetensors.torch import load_file

import onward
from onward.data import Encoding, convert, open_dataset
from onward.errors import UserError
from onward.training import feed

SMALL = [
    "scenario.base=2",
    "scenario.increment=1",
    "model.width=4",
    "method.balance_epochs=2",
    "train.epochs=2",
    "train.batch_size=8",
    "train.precision=fp32",
    "memory.per_class=3",
]

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="weights are bit-exact only on the CPU")


@pytest.fixture
def photos(tmp_path):
    for n in range(48):
        split = "train" if n < 40 else "val"
        save(tmp_path / f"photos/{split}/{n % 4}/{n}.png", photo(n, 20 + n, 70 - n))
    return tmp_path / "photos"


@pytest.fixture
def run(tmp_path, monkeypatch, caplog):
    """Trains, and returns the weights, a hash of every batch of training, herding and testing, and the log."""
    caplog.set_level(logging.INFO, "onward")
    render, batches = feed.render, []

    def recording(*args, **kwargs):
        views = render(*args, **kwargs)
        batches.append(hashlib.sha256(views.cpu().numpy().tobytes()).digest())
        return views

    def train(name, root, *overrides):
        caplog.clear()
        batches.clear()
        onward.train("digits", [*SMALL, f"data.root={root}", f"out={tmp_path / name}", *overrides])
        return load_file(tmp_path / name / "model.safetensors"), list(batches), caplog.text

    monkeypatch.setattr(feed, "render", recording)
    return train


def assert_same_run(first, second):
    assert len(first[1]) > 20
    assert first[1] == second[1]
    torch.testing.assert_close(first[0], second[0], rtol=0, atol=0)


def test_streamed_and_resident_runs_are_identical(photos, tmp_path, run):
    convert(photos, shards := tmp_path / "shards", encoding=Encoding(max_side=60, lossless_side=42))
    resident, streamed = run("resident", shards), run("streamed", shards, "data.budget_gb=0")
    assert "Streaming" not in resident[2]
    assert "Keeping" not in streamed[2]
    assert "Streaming 16 images" in streamed[2]  # a new class of 10, and 3 exemplars of each of 2 old ones
    assert_same_run(resident, streamed)
    assert '"max_side": 60' in json.dumps(json.loads((tmp_path / "streamed/summary.json").read_text()))


def test_a_folder_and_its_lossless_shards_give_the_same_run(photos, tmp_path, run):
    convert(photos, tmp_path / "shards")
    assert_same_run(run("from shards", tmp_path / "shards"), run("from the folder", photos, "data.budget_gb=0"))


def test_a_bad_image_of_the_last_task_stops_the_run_before_the_first(photos, run, caplog):
    (photos / "train/3/3.png").write_bytes(b"")
    with pytest.raises(UserError, match=r"train/3/3\.png"):
        run("spoiled", photos)
    assert "Keeping" not in caplog.text


def summary_of(root, out, *overrides):
    return onward.train("digits", [*SMALL, "train.epochs=1", f"data.root={root}", f"out={out}", *overrides])


def test_a_run_on_validation_images_says_so_and_reads_no_test_image(photos, tmp_path):
    for number, path in enumerate(photos.glob("val/*/*.png")):
        path.write_text(f"not an image {number}")
    data = summary_of(photos, tmp_path / "run", "data.validation=0.3")["provenance"]["data"]
    assert (data["scored_on"], data["images"]) == ("validation", {"train": 28, "test": 12})
    predictions = pq.read_table(tmp_path / "run/predictions.parquet")
    assert predictions["task"].to_pylist().count(2) == 12


def test_a_recipe_chooses_a_test_split_of_one_image_a_class(photos, tmp_path):
    for label in range(4):
        save(photos / f"test/{label}/0.png", photo(100 + label, 20, 20))
    data = summary_of(photos, tmp_path / "run", "data.test_split=test")["provenance"]["data"]
    assert (data["scored_on"], data["test_split"]["name"], data["images"]["test"]) == ("test", "test", 4)


def test_a_run_folder_that_is_moved_into_the_data_is_not_data(photos, tmp_path):
    def fingerprints():
        return [open_dataset(root).provenance["fingerprint"] for root in (photos, photos / "train")]

    before = fingerprints()
    summary_of(photos, tmp_path / "run")
    save(tmp_path / "run/views.png", photo(0, 20, 20))
    for place in "run", "test_run", "runs/first", "train/run", "train/runs/first", "val/0/run":
        shutil.copytree(tmp_path / "run", photos / place)
        assert fingerprints() == before, place
