"""A candidate's trial against the proven path: a small gated ResNet's step, for its gradients and its speed.

It has a process of its own, so that a crash or a hang costs the run nothing but the wait.
"""

import argparse
import copy
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from filelock import FileLock
from torch import Tensor

from .. import ranks
from ..errors import UserError
from ..methods.incremental.gates import GatedResNet
from ..recipe import Model
from ..runtime import candidates
from ..runtime.candidates import CANDIDATES, Card, Verdict, store_verdict, stored_verdict, verdict_path
from ..runtime.hardware import DTYPES, Hardware
from ..runtime.progress import log
from ..training.cuda_graph import WARM_UP_STEPS, Graphed
from ..training.forward import inductor_options

LIMIT_S = 600
LONG_RUN_STEPS = 50_000  # several minutes on the fastest cards, so that a trial can pay for itself
LEAST_SPEED_UP = 1.03
MOST_ERROR = 2  # times the proven path's, both against uncompiled fp32


@dataclass(frozen=True)
class Setting:
    device: torch.device
    dtype: torch.dtype
    model: Model = Model(gates="two_stream", stem="podnet")  # noqa: RUF009 (it is frozen)
    batch: int = 128
    size: int = 64
    backend: str = "inductor"
    timed_steps: int = 50


def try_candidates(hardware: Hardware) -> None:
    """Give each candidate that has no verdict on this card its trial, and take those that are accepted."""
    if hardware.tries_candidates:
        arguments = [str(hardware.device), hardware.precision]
        for name in CANDIDATES:
            command = [sys.executable, "-m", __name__, name, *arguments]
            ranks.on_first(partial(hold_trial, name, hardware.card, command))
        hardware.take_candidates()


def hold_trial(name: str, card: Card, command: Sequence[str], limit_s: float = LIMIT_S) -> None:
    """`command` stores the verdict. If it fails to, the candidate has failed."""
    path = verdict_path(name, card)
    try:
        with FileLock(path.with_suffix(".lock")):
            if stored_verdict(name, card):
                return
            log.info("Trying the faster path %s on this GPU. This is done once, and takes a few minutes.", name)
            failure = failure_of(command, limit_s)
            verdict = stored_verdict(name, card) or Verdict(False, failure)
            if "out of memory" not in verdict.reason:  # which says more about the card's other users
                store_verdict(name, card, verdict)
    except (OSError, UserError) as error:
        verdict = Verdict(False, f"its verdict could not be kept ({error})")
    if verdict.accepted:
        log.info("%s is accepted: %s.", name, verdict.reason)
    else:
        log.warning("%s is not used: %s. To try it again, delete %s.", name, verdict.reason, path)


def failure_of(command: Sequence[str], limit_s: float) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=limit_s)
    except subprocess.TimeoutExpired:
        return f"its trial took over {limit_s:g} s"
    last_line = done.stderr.strip().rpartition("\n")[2]
    return f"its trial ended with status {done.returncode} ({last_line})"


def judged(name: str, setting: Setting) -> Verdict:
    """On top of the candidates that the card has accepted before it."""
    torch.manual_seed(0)
    network = GatedResNet(setting.model).to(setting.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    images = (
        torch.randn(3 * setting.batch, setting.size, setting.size, 3).to(setting.device, setting.dtype).movedim(-1, 1)
    )
    exact, _ = outcome(copy.deepcopy(network), images.float(), setting, compiled=False)
    errors, seconds = [], []
    proven = [other for other in candidates.accepted_on(Card(setting.device, setting.dtype)) if other != name]
    for used in proven, [*proven, name]:
        torch.compiler.reset()
        candidates.use(used)
        values, step_s = outcome(copy.deepcopy(network), images, setting, compiled=True)
        errors.append(
            torch.stack([(ours - theirs).norm() / theirs.norm() for ours, theirs in zip(values, exact, strict=True)])
        )
        seconds.append(step_s)
    if not (errors[1] <= MOST_ERROR * errors[0] + 1e-3).all():
        found, usual = (f"{float(error.max()):.1e}" for error in reversed(errors))
        return Verdict(False, f"its gradients or statistics are off by {found}, and the proven path's by {usual}")
    speed_up = seconds[0] / seconds[1]
    return Verdict(speed_up >= LEAST_SPEED_UP, f"its step is {speed_up:.2f} times as fast as the proven one")


def outcome(network: GatedResNet, images: Tensor, setting: Setting, compiled: bool) -> tuple[list[Tensor], float]:
    """The first step's gradient and change in the running statistics, and the seconds that a step takes."""

    def loss(images: Tensor) -> Tensor:
        encoding = network(images, ssl_rows=2 * setting.batch)
        return torch.cat([encoding.features, encoding.ssl_features]).square().mean()

    options = inductor_options() if setting.backend == "inductor" else None
    forward = torch.compile(loss, backend=setting.backend, options=options, fullgraph=True) if compiled else loss

    def step(images: Tensor) -> None:
        network.zero_grad()
        with torch.autocast(images.device.type, setting.dtype, images.dtype != torch.float32, cache_enabled=False):
            value = forward(images)
        (1024 * value).backward()  # as a loss scale, for fp16

    before = torch.cat([buffer.flatten() for buffer in network.buffers()])
    run = Graphed(step) if images.is_cuda else step
    run(images)
    gradient = torch.cat([p.grad.flatten() for p in network.parameters() if p.grad is not None])
    values, laps = [gradient, torch.cat([buffer.flatten() for buffer in network.buffers()]) - before], []
    for _ in range(WARM_UP_STEPS + setting.timed_steps if compiled else 1):
        started = time.perf_counter()
        run(images)
        torch.get_device_module(images.device).synchronize(images.device)
        laps.append(time.perf_counter() - started)
    return values, statistics.median(laps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=CANDIDATES)
    parser.add_argument("device", type=torch.device)
    parser.add_argument("precision", choices=DTYPES)
    args = parser.parse_args()
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    with torch.cuda.device(args.device):
        verdict = judged(args.name, Setting(args.device, DTYPES[args.precision]))
    store_verdict(args.name, Card(args.device, DTYPES[args.precision]), verdict)
    print(verdict)


if __name__ == "__main__":
    main()
