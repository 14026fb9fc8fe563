"""A candidate's trial against the proven path: some steps of a real recipe, for their gradients and their speed.

It has a process of its own on each rank that takes part, so that a crash or a hang costs the run nothing but the wait.
"""

import argparse
import os
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from .. import ranks
from ..data.scenario import open_datasets, plan_tasks
from ..errors import UserError
from ..loading.recipes import load_recipe
from ..runtime.candidates import (
    CANDIDATES,
    INTERLEAVED,
    JOINT,
    Card,
    Verdict,
    accepted_everywhere,
    store_verdict,
    stored_verdict,
    verdict_path,
)
from ..runtime.hardware import DTYPES, Hardware, join_ranks
from ..runtime.progress import log
from ..runtime.turns import in_turns
from ..training.cuda_graph import WARM_UP_STEPS
from ..training.forward import flat
from .experiment import Experiment

LIMIT_S = 600
LONG_RUN_STEPS = 50_000  # several minutes on the fastest cards, so that a trial can pay for itself
LEAST_SPEED_UP = 1.03
MOST_ERROR = 2  # times the proven path's, both against uncompiled fp32
TIMED_STEPS, RUNS_IN_TURNS = 40, 4

# PODNet with the framework. Its weights all but stand still, so its momentum sums the gradients of one network.
RECIPE = "digits"
KEYS = {"model.width": 64, "train.epochs": 1, "train.first_lr": 1e-12, "train.keep_momentum": True}
LARGE = {"data.image_size": 64, "model.stem": "podnet"}
SMALL = {"data.image_size": 32, "model.backbone": "resnet32"}  # one run leaves most of a GPU idle
BATCH = 128
LAUNCH = "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"


@dataclass(frozen=True)
class Outcome:
    values: list[Tensor]  # the momentum, and the change in the running statistics
    started: float
    ended: float


def try_candidates(hardware: Hardware, for_sweep: bool = False) -> None:
    """Give each candidate that has no verdict on this card its trial, and take those that are accepted."""
    if not hardware.tries_candidates:
        return
    for name in CANDIDATES:
        if hardware.suits(name) or (for_sweep and name == INTERLEAVED):
            trial = partial(hold_trial, name, hardware.card, [sys.executable, "-m", __name__, name, hardware.precision])
            if name != JOINT:
                ranks.on_first(partial(trial, environment_alone()))
            elif not all(ranks.from_each(stored_verdict(name, hardware.card))):
                trial(environment_together())
    hardware.take_candidates()


def environment_alone() -> dict[str, str]:
    return {key: value for key, value in os.environ.items() if key not in LAUNCH and not key.startswith("ACCELERATE_")}


def environment_together() -> dict[str, str]:
    """The same ranks meet again, at a port of their own."""

    def free_port() -> int:
        with socket.create_server(("", 0)) as server:
            return server.getsockname()[1]

    return os.environ | {"MASTER_PORT": str(ranks.on_first(free_port)), "TORCHELASTIC_USE_AGENT_STORE": "False"}


def hold_trial(
    name: str, card: Card, command: Sequence[str], environment: Mapping[str, str], limit_s: float = LIMIT_S
) -> None:
    """`command` stores the verdict. If it fails to, the candidate has failed."""
    path = verdict_path(name, card)
    try:
        with nullcontext() if name == JOINT else FileLock(path.with_suffix(".lock")):
            if name != JOINT and stored_verdict(name, card):
                return
            log.info("Trying the faster path %s on this GPU. This is done once, and takes a few minutes.", name)
            failure = failure_of(command, environment, limit_s)
            verdict = stored_verdict(name, card) or Verdict(False, failure)
            if "out of memory" not in verdict.reason:  # which says more about the card's other users
                store_verdict(name, card, verdict)
    except (OSError, UserError) as error:
        verdict = Verdict(False, f"its verdict could not be kept ({error})")
    if verdict.accepted:
        log.info("%s is accepted: %s.", name, verdict.reason)
    else:
        log.warning("%s is not used: %s. To try it again, delete %s.", name, verdict.reason, path)


def failure_of(command: Sequence[str], environment: Mapping[str, str], limit_s: float) -> str:
    try:
        done = subprocess.run(command, env=environment, capture_output=True, errors="replace", timeout=limit_s)
    except subprocess.TimeoutExpired:
        return f"its trial took over {limit_s:g} s"
    last_line = done.stderr.strip().rpartition("\n")[2]
    return f"its trial ended with status {done.returncode} ({last_line})"


def judged(name: str, proven: Sequence[str], keys: Mapping[str, Any]) -> Verdict:
    """On top of the candidates that are proven already."""
    exact = outcome({**keys, "train.precision": "fp32", "train.compile": False, "train.cuda_graph": False}, ())
    runs = RUNS_IN_TURNS if name == INTERLEAVED else 1
    trials = [partial(outcome, {**keys, "seed": seed}, [*proven, name]) for seed in range(runs)]
    usual = outcome(keys, proven)
    tried = [done.result() for done in in_turns(trials)] if runs > 1 else [trials[0]()]
    usual_errors, errors = (
        torch.stack([(ours - theirs).norm() / theirs.norm() for ours, theirs in zip(one, exact.values, strict=True)])
        for one in (usual.values, tried[0].values)
    )
    if not all(ranks.from_each(bool((errors <= MOST_ERROR * usual_errors + 1e-3).all()))):
        found, expected = (f"{float(one.max()):.1e}" for one in (errors, usual_errors))
        return Verdict(False, f"its gradients or statistics are off by {found}, and the proven path's by {expected}")
    seconds = max(one.ended for one in tried) - min(one.started for one in tried)
    speed_up = min(ranks.from_each(runs * (usual.ended - usual.started) / seconds))
    return Verdict(speed_up >= LEAST_SPEED_UP, f"its step is {speed_up:.2f} times as fast as the proven one")


def outcome(keys: Mapping[str, Any], candidates: Sequence[str]) -> Outcome:
    recipe = load_recipe(RECIPE, {**KEYS, **keys, "train.candidates": [*candidates]})
    run = Experiment(recipe, plan_tasks(recipe, open_datasets(recipe)))
    statistics = [*run.method.get_submodule("backbone").buffers()]
    before, untimed = flat(statistics), WARM_UP_STEPS + 2

    def clock() -> float:
        if run.hardware.device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        return time.perf_counter()

    with run.task(0) as (task, feed):
        phase = next(run.trainer.phases(task, feed))
        order = np.random.default_rng(0).choice(task.samples, (1, untimed + TIMED_STEPS, phase.batch_size))
        steps = enumerate(run.trainer.steps(replace(phase, order=order), feed), 1)
        started, ended = [clock() for done, _ in steps if done in (untimed, untimed + TIMED_STEPS)]
    momentum = flat([state["momentum_buffer"] for state in run.state.kept_optimizer.values()])
    return Outcome([momentum, flat(statistics) - before], started, ended)


def keys_for(name: str, precision: str) -> dict[str, Any]:
    batch = max(2, BATCH // ranks.count()) * ranks.count()
    return (SMALL if name == INTERLEAVED else LARGE) | {"train.precision": precision, "train.batch_size": batch}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=CANDIDATES)
    parser.add_argument("precision", choices=DTYPES)
    args = parser.parse_args()
    join_ranks()
    keys = keys_for(args.name, args.precision)
    card = Hardware(load_recipe(RECIPE, keys).train).card
    verdict = judged(args.name, [other for other in accepted_everywhere(card) if other != args.name], keys)
    store_verdict(args.name, card, verdict)
    print(verdict)
    ranks.leave()


if __name__ == "__main__":
    main()
