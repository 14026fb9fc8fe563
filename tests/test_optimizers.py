"""Each optimiser key does what a plain PyTorch loop does with it, on every engine."""

import copy
import math
from dataclasses import replace

import launching
import pytest
import torch
from launching import launched

import tiny
from onward.errors import UserError
from onward.methods import Group
from onward.recipe import Optimization
from onward.storage.models import whole_weights
from onward.training.optimizer import learning_rate

PLAIN = {"model.backbone": tiny.plugin("others.py:Small"), "train.epochs": 2, "train.first_lr": None}
PLAIN |= {"train.lr": 0.02, "train.weight_decay": 0.1, "train.schedule": "cosine", "train.milestones": []}
GROUPS = [{"parameters": "*.bias*", "weight_decay": 0}, {"parameters": "backbone.*", "lr_factor": 0.25}]
EVERYTHING = {"train.groups": GROUPS, "train.clip_norm": 0.3, "train.schedule_by": "step", "train.micro_batches": 2}
STOCK = {
    "sgd": lambda groups: torch.optim.SGD(groups, momentum=0.9),
    "adam": lambda groups: torch.optim.Adam(groups, betas=(0.8, 0.9), eps=1e-3),
    "adamw": lambda groups: torch.optim.AdamW(groups, betas=(0.8, 0.9), eps=1e-3),
}


def keys_of(optimizer):
    adam = {"train.betas": [0.8, 0.9], "train.eps": 1e-3} if "adam" in optimizer else {}
    return PLAIN | {"train.optimizer": optimizer} | adam


def by_hand(method, batches, optimizer, settings, clip=None, by_step=False, scale=None):
    """Two epochs of three steps, with a cosine."""
    weights = dict(method.named_parameters())
    stock = STOCK[optimizer]([{"params": [weights[name]], **settings(name)} for name in weights])
    cosine = lambda step: (1 + math.cos(math.pi * (step / 6 if by_step else step // 3 / 2))) / 2  # noqa: E731
    schedule = torch.optim.lr_scheduler.LambdaLR(stock, cosine)
    for images, labels in batches:
        stock.zero_grad()
        method.loss(images, labels)["classification"].backward()
        if clip:
            assert torch.nn.utils.clip_grad_norm_(weights.values(), clip) > clip
        for name, factor in (scale or {}).items():
            weights[name].grad *= factor
        stock.step()
        schedule.step()
    return whole_weights(method)


def trained_both_ways(root, keys, change=lambda method, phase: phase, **reference):
    run = tiny.experiment("c100_replay", root, keys)
    with run.task(0) as (task, feed):
        run.method.begin(task)
        twin, phase = copy.deepcopy(run.method), change(run.method, run.method.main_phase(task))
        whole = replace(phase, optimization=phase.optimization.model_copy(update={"micro_batches": 1}))
        batches = [batch for epoch in (0, 1) for batch in feed.epoch(whole, [], (0, 0, 0, epoch))]
        run.method.phases = lambda task: [phase]
        for checked in run.trainer.phases(task, feed):
            list(run.trainer.steps(checked, feed))
    return whole_weights(run.method), by_hand(twin, batches, keys["train.optimizer"], **reference)


@pytest.mark.parametrize("optimizer", STOCK)
def test_groups_clipping_schedule_and_accumulation(image_root, optimizer):
    def settings(name):
        if ".bias" in name:
            return {"lr": 0.02, "weight_decay": 0}
        return {"lr": 0.005 if name.startswith("backbone") else 0.02, "weight_decay": 0.1}

    keys = keys_of(optimizer) | EVERYTHING
    torch.testing.assert_close(*trained_both_ways(image_root, keys, settings=settings, clip=0.3, by_step=True))


@pytest.mark.parametrize("optimizer", STOCK)
def test_groups_and_gradient_scales_made_in_code(image_root, optimizer):
    def change(method, phase):
        groups = [Group([*method.head.parameters()], lr=0.05, weight_decay=0.3)]
        return replace(phase, groups=groups, gradient_scale={method.head.weight.values: 0.01})

    def settings(name):
        return {"lr": 0.05, "weight_decay": 0.3} if name.startswith("head") else {"lr": 0.02, "weight_decay": 0.1}

    scale = {"head.weight.values": 0.01}
    torch.testing.assert_close(
        *trained_both_ways(image_root, keys_of(optimizer), change, settings=settings, scale=scale)
    )


def test_warm_up_and_milestones_by_step():
    options = Optimization(epochs=3, lr=1, warmup_epochs=1, schedule="step", milestones=(0.5,), schedule_by="step")
    rates = [learning_rate(options, epoch, step, 3) for epoch in range(3) for step in range(3)]
    assert rates == pytest.approx([0, 0.5, 1, 1, *[0.1] * 5])


def test_an_unknown_optimiser_is_refused_in_a_phase_made_in_code(image_root):
    def change(method, phase):
        return replace(phase, optimization=phase.optimization.model_copy(update={"optimizer": "lion"}))

    with pytest.raises(UserError, match=r"optimization.optimizer='lion' is impossible.*'adamw'"):
        trained_both_ways(image_root, keys_of("sgd"), change)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"train.groups": [{"parameters": "bakbone.*"}]}, r"matches 'bakbone\.\*'"),
        ({"train.micro_batches": 3}, "8 does not divide among 3 micro_batches"),
        ({"train.micro_batches": 8}, "two images in a micro-batch"),
    ],
)
def test_impossible_keys_are_refused(train, keys, message):
    with pytest.raises(UserError, match=message):
        train("c100_replay", keys)


def train_adamw(root, out, stop_at=None):
    if stop_at:
        tiny.signal_at_step(pytest.MonkeyPatch(), stop_at)
    keys = keys_of("adamw") | EVERYTHING | {"train.keep_momentum": True, "train.epochs": 5, "method.strategy": "pfr"}
    launching.train("c100_slmlp", root, out, keys | {"method.projector.kind": "none", "method.projector.reset": None})


def test_adamw_goes_on_from_engine_to_engine(image_root, tmp_path):
    """PFR's predictor joins in the second task, so its steps are counted apart from the backbone's."""
    train_adamw(image_root, tmp_path / "alone")
    for engine in "zero1", "zero3", "ddp":
        launched(tmp_path, engine, 2, train_adamw, image_root, tmp_path / "run", 5, status=143)
    launched(tmp_path, "zero2", 2, train_adamw, image_root, tmp_path / "run")
    assert tiny.distance(tiny.weights(tmp_path / "run"), tiny.weights(tmp_path / "alone")) < 1e-4
