"""What several ranks cost: the collectives of a step, and memory from task to task."""

import gc
import json
import math

import pytest
import torch
from launching import EXHAUSTIVE, launched
from torch.profiler import profile

import tiny
from onward import ranks
from onward.storage.checkpoint import Checkpoints
from onward.training.engines import prepared_step

ENGINES = ["ddp", "zero1", "zero2", "zero3"]
SIZE = {"model.width": 64} if EXHAUSTIVE else {}
# The recipe, its keys, and the collectives of its loss. ResNet-18 has 20 BatchNorm layers, each of which takes one
# collective forwards and one backwards, or only the first in a teacher that uses batch statistics.
STEPS = {
    "PODNet": ("c100_podnet", {}, 2 * 20),
    "PODNet with the framework": ("c100_podnet_ours", {}, 2 * (20 + 3)),
    "the same, per-rank BatchNorm": ("c100_podnet_ours", {"train.batch_norm": "per_rank"}, 0),
    "Co2L": ("c10_co2l", {}, 2 * 20 + 20 + 4),
    "SimCLR with CaSSLe": ("c100_simclr", {"method.strategy": "cassle"}, 2 * (20 + 1) + 20 + 4),
    "Barlow Twins": ("c100_barlow", {}, 2 * (20 + 2) + 1),
}


def collectives(action):
    """The bytes that this rank puts into each."""
    with profile(record_shapes=True) as profiler:
        action()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name().startswith("gloo:")]
    return [math.prod(event.shapes()[0]) * (8 if "long" in event.dtypes()[0] else 4) for event in events]


def measure_step(name, root, more):
    run = tiny.experiment(name, root, SIZE | more)
    _, phase, images, labels = tiny.second_task(run)
    of_loss = collectives(lambda: torch.autograd.grad(sum(phase.loss(images, labels).values()), phase.parameters))
    with prepared_step(run.method, phase, run.hardware) as step:
        for _ in range(2):  # DDP rearranges its buckets in the second
            step(images, labels)
        of_step = collectives(lambda: step(images, labels))
    return {"loss": of_loss, "step": of_step, "weight_bytes": 4 * sum(p.numel() for p in phase.parameters)}


def measure_steps(root, path, titles):
    measured = {title: measure_step(STEPS[title][0], root, STEPS[title][1]) for title in titles}
    if ranks.index() == 0:
        path.write_text(json.dumps(measured))


@pytest.mark.parametrize("engine", ENGINES if EXHAUSTIVE else ["ddp", "zero3"])
def test_collectives_are_few(image_root, tmp_path, engine):
    titles = list(STEPS) if engine == "ddp" else ["PODNet with the framework"]
    launched(tmp_path, engine, 2, measure_steps, image_root, tmp_path / "counts", titles)
    for title, measured in json.loads((tmp_path / "counts").read_text()).items():
        loss, step, weight_bytes = measured.values()
        engine_count, engine_bytes = len(step) - len(loss), sum(step) - sum(loss)
        print(f"{title}: loss {len(loss)}, {sum(loss):,} B; {engine} {engine_count}, {engine_bytes:,} B")
        assert len(loss) == STEPS[title][2]
        assert 1 <= engine_count <= 12
        assert weight_bytes <= engine_bytes <= 1.6 * weight_bytes


def held_bytes():
    gc.collect()
    tensors = [item for item in gc.get_objects() if issubclass(type(item), torch.Tensor)]
    return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())


def assert_level_memory(root):
    run = tiny.experiment("c100_il", root, {"scenario.tasks": 4, "memory.per_class": 0})
    _, *held = [held_bytes() for _ in run.run(Checkpoints())]
    assert max(held) - min(held) < 0.1 * sum(parameter.nbytes for parameter in run.method.parameters()), held


@pytest.mark.parametrize("engine", ENGINES if EXHAUSTIVE else ["zero2", "zero3"])
def test_nothing_accumulates_from_task_to_task(image_root, tmp_path, engine):
    launched(tmp_path, engine, 2, assert_level_memory, image_root)
