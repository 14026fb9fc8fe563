"""Stored loss curves. A speed-up must follow them, on every path and device.

Only a deliberate change to a method may record them anew: `PYTHONPATH=tests python tests/test_loss_curves.py`.
"""

import json
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import onward
import tiny
from onward.models.norm import Norm
from onward.storage.models import whole_weights

STORED = Path(__file__).with_name("loss_curves.json")
CASES = {
    "c100_podnet_ours": {},
    "c100_bsce": {},
    "c10_co2l": {},
    "c100_slmlp": {"method.strategy": "lwf"},
    "c100_simclr": {"method.strategy": "cassle"},
    "c100_barlow": {"method.strategy": "pfr"},
}
# Low enough that a ReLU which rounding flips does not lead the run elsewhere.
RATES = {"c100_podnet_ours": 1e-4, "c10_co2l": 1e-5, "c100_barlow": 1e-6, "c100_bsce": 1e-3}
SIZE = {"scenario.tasks": 2, "model.width": 8, "train.epochs": 2, "train.batch_size": 16, "train.warmup_epochs": 0}


def curve(name, root, out, more=None):
    """Every loss term of every epoch, and how far each task has moved each module's weights."""
    rate = RATES.get(name, 4e-3)
    keys = SIZE | {"train.lr": rate, "train.first_lr": rate} | CASES[name] | (more or {})
    onward.train(name, tiny.overrides(name, root, out, keys))
    return updates(name, root, out, keys) | {
        f"task {row['task']}, {row['phase']} {row['epoch']}: {term}": value
        for row in tiny.metrics(out)
        for term, value in row.items()
        if term not in ("task", "phase", "epoch", "images_per_s", "spread", "effective_rank") and value is not None
    }


def updates(name, root, out, keys):
    """In units of the rate, so that a change to the optimiser shows however low that is."""
    before, lengths = whole_weights(tiny.experiment(name, root, keys).method), {}
    for task in 0, 1:
        after = load_file(out / f"tasks/{task + 1:02}.safetensors")
        for module in "backbone.layer2", "backbone.layer4", "head.weight", "projector.layers":
            rows = slice(4 if module == "head.weight" else None)  # the classes of both tasks
            names = [name for name in after if name.startswith(module) and "running" not in name]
            moved = [(after[name] - before[name])[rows].flatten() for name in names]
            if moved:
                lengths[f"task {task}: update of {module}"] = float(torch.cat(moved).norm()) / RATES.get(name, 4e-3)
        before = after
    return lengths


def stored(name):
    """A ReLU that rounding flips moves an update further than a loss."""
    values = json.loads(STORED.read_text())[name]
    return {key: pytest.approx(value, rel=0.03 if "update" in key else 2e-3, abs=1e-5) for key, value in values.items()}


@pytest.mark.parametrize("folded", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_losses_follow_the_stored_curves(image_root, tmp_path, monkeypatch, name, folded):
    """Folded is how compiled steps compute BatchNorm."""
    monkeypatch.setattr(Norm, "folds", lambda _: folded)
    assert curve(name, image_root, tmp_path, {"train.compile": False}) == stored(name)


@pytest.mark.parametrize("change", [{"train.momentum": 0.8}, {"train.weight_decay": 1}])
@pytest.mark.parametrize("name", ["c100_bsce", "c100_simclr"])
def test_the_stored_updates_tell_another_optimiser(image_root, tmp_path, name, change):
    changed, expected = curve(name, image_root, tmp_path, change), stored(name)
    assert any(changed[key] != expected[key] for key in expected if "update" in key)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["c100_bsce", "c100_slmlp"])
def test_compiled_and_captured_losses_follow_them_too(image_root, tmp_path, name):
    assert curve(name, image_root, tmp_path) == stored(name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        images = tiny.write_images(Path(scratch, "images"))
        curves = {name: curve(name, images, Path(scratch, name)) for name in CASES}
    STORED.write_text(json.dumps(curves, indent=1) + "\n")
