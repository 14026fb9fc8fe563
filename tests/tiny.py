"""Runs small enough for tests."""

import itertools
import re
import signal
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from onward.data.scenario import open_datasets, plan_tasks
from onward.loading.recipes import load_recipe
from onward.runtime.signals import Stopped
from onward.storage.checkpoint import Checkpoints
from onward.training.step import in_phase
from onward.workflows.experiment import Experiment

SIZE = {
    "data.classes": None,
    "data.image_size": 16,
    "scenario.order": 1,
    "scenario.base": 2,
    "scenario.increment": 2,
    "scenario.tasks": 3,
    "memory.per_class": 3,
    "model.width": 4,
    "train.epochs": 1,
    "train.batch_size": 8,
    "train.precision": "fp32",
}
OBJECTIVES = re.compile("(^|_)(sl|slmlp|trex|supcon|simclr|barlow|simsiam|byol|vicreg|moco|swav)$")
QUEUES = {
    "moco": {"method.queue": 30},
    "swav": {"method.queue": 30, "method.prototypes": 5, "method.queue_from_epoch": 0, "method.frozen_epochs": 0},
}
VIT = {
    "model.backbone": "timm:test_vit",
    "model.pretrained": False,
    "model.arguments": {"img_size": 16, "patch_size": 8, "depth": 2, "embed_dim": 32},
}
# The pretrained methods, each with the keys that fit it to that ViT.
PRETRAINED = {
    "simplecil": {},
    "aper": {"method.adapter_width": 4},
    "ranpac": {"method.projections": 40},
    "fecam": {},
    "l2p": {"method.pool": 6, "method.chosen": 2, "method.length": 2},
    "dualprompt": {"method.general_blocks": 1, "method.expert_blocks": 1},
    "coda": {"method.blocks": 2, "method.components": 2},
    "slca": {"method.align_epochs": 2, "method.align_draws": 8},
    "ease": {"method.adapter_width": 4},
    "inflora": {"method.rank": 3},
}


def pretrained_method(name):
    """That of a shipped recipe, or None."""
    method = str(name).rpartition("_")[2]
    return method if method in PRETRAINED else None


def write_images(root, classes=12, train=9, test=5, seed=0):
    """Noise of varying size around a colour for each class. No count divides evenly among ranks or batches."""
    generator = np.random.default_rng(seed)
    for label in range(classes):
        colour = generator.uniform(40, 215, 3)
        for split, count in ("train", train), ("val", test):
            folder = root / split / f"class{label:02}"
            folder.mkdir(parents=True)
            for index in range(count):
                pixels = generator.normal(colour, 20, (*generator.integers(14, 22, 2), 3))
                Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{index}.png")
    return root


def overrides(name, root, out, more=None):
    co2l = {"method.classifier.epochs": 2, "method.classifier.batch_size": 8, "train.first_task_length": 2}
    special = co2l if "co2l" in name else {"method.balance_epochs": 2} if "podnet" in name else {}
    special = QUEUES.get(str(name).rpartition("_")[2], special)
    chosen = {"data.root": root, "out": out, **(more or {})}
    if method := pretrained_method(name):
        special = ({} if "model.backbone" in chosen else VIT) | PRETRAINED[method]
    idle = idle_sizes(str(name), SIZE | special | chosen)
    return {key: value for key, value in (SIZE | special).items() if key not in idle} | chosen


def idle_sizes(name, keys):
    """The sizes that cannot act in this run, and so would be refused."""
    method = str(keys.get("method.name", ""))
    objective = OBJECTIVES.search(name if ":" in method else method or name)
    idle = set()
    if objective or re.search("(^|_)(finetune|joint|lwf|ewc|fetril)$", method or name):
        idle |= {"memory.per_class"}
    if pretrained_method(name):
        idle |= {"memory.per_class"}
    if re.search("_(simplecil|fecam)$|^own_ranpac$", name) or keys.get("method.adapter_width") == 0:
        idle |= {"train.epochs", "train.batch_size"}
    if pretrained_method(name) and keys["scenario.tasks"] == 1:
        idle |= {"method.align_epochs", "method.align_draws"}
    if keys["memory.per_class"] == 0 or keys["scenario.tasks"] == 1:
        idle |= {"method.balance_epochs"}
    if str(keys.get("model.backbone")).startswith("timm:") and not objective:
        idle |= {"model.width"}
    if keys.get("scenario.kind") == "data" and keys["scenario.tasks"]:
        idle |= {"scenario.base", "scenario.increment"}
    if isinstance(keys["data.root"], list) or str(keys["data.root"]).startswith("["):
        idle |= {"scenario.base", "scenario.increment", "scenario.order"}
    return idle


def arguments(mapping):
    return [f"{key}={'null' if value is None else value}" for key, value in mapping.items()]


def experiment(name, root, more=None):
    recipe = load_recipe(name, overrides(name, root, "unused", more))
    return Experiment(recipe, plan_tasks(recipe, open_datasets(recipe)))


def stay_in_phase(method, phase):
    with in_phase(method, phase):
        modes = {module: module.training for module in method.modules()}
    for module, mode in modes.items():
        module.training = mode


def phases_of(run):
    """Each task's phases with their feed. Weights are shaken in place of training, so teachers differ."""
    generator = torch.Generator().manual_seed(0)
    for index in range(len(run.tasks.stages)):
        with run.task(index) as (task, feed):
            for phase in run.method.wrapped_phases(task):
                with torch.no_grad():
                    for parameter in phase.parameters:
                        parameter += 0.05 * torch.randn(parameter.shape, generator=generator).to(parameter.device)
                yield task, phase, feed


def untrained_phases(run):
    """Each task's phases, in their modes and with a batch for them."""
    for task, phase, feed in phases_of(run):
        stay_in_phase(run.method, phase)
        order = np.resize(np.random.default_rng(0).permutation(phase.samples), (1, 8))
        yield task, phase, *next(feed.batches(order, phase.views, [0], sizes=phase.sizes))


def second_task(run):
    return next(found for found in untrained_phases(run) if found[0].index == 1)


def signal_at_step(monkeypatch, step, number=signal.SIGTERM):
    """Send this process a signal just before the run's n-th step."""
    due, steps = Checkpoints.due, itertools.count()

    def signalling(self, done):
        if next(steps) == step:
            signal.raise_signal(number)
        return due(self, done)

    monkeypatch.setattr(Checkpoints, "due", signalling)


def weights(folder):
    return load_file(folder / "model.safetensors")


def metrics(folder):
    return pq.read_table(folder / "metrics.parquet").to_pylist()


def distance(a, b):
    """Between two sets of named tensors, relative to the second."""
    assert a.keys() == b.keys()
    flat_a, flat_b = (torch.cat([weights[name].flatten().double().cpu() for name in sorted(a)]) for weights in (a, b))
    return float((flat_a - flat_b).norm() / flat_b.norm())


def common_rows(larger, smaller):
    """Without the rows that a head has for further classes."""
    return {name: value[tuple(map(slice, smaller[name].shape))] for name, value in larger.items()}, smaller


def plugin(name):
    return str(Path(__file__).parent / "plugins" / name)


def stopped_at(step, run):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Stopped):
        signal_at_step(patch, step)
        run()


def stopped_every(steps, run):
    """Call `run` until it finishes, and stop it each time after so many steps. Returns how often it was stopped."""
    for stops in itertools.count():
        with pytest.MonkeyPatch.context() as patch, suppress(Stopped):
            signal_at_step(patch, steps)
            run()
            return stops
