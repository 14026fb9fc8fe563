"""Whole runs on a user's own images."""

import hashlib
import json
import logging

import pytest
import torch
from data_helpers import photo, save
from safetensors.torch import load_file

import onward
from onward.data import convert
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
    convert(photos, shards := tmp_path / "shards", max_side=60, lossless_side=42)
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
