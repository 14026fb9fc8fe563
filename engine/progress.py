"""What a run shows while it trains."""

import logging
import sys

from tqdm import tqdm

from . import ranks
from .methods.base import Phase

log = logging.getLogger("onward")


def show_messages() -> None:
    """Print rank 0's messages, unless the calling program has set up Onward's logger itself."""
    if not log.handlers:
        log.addHandler(logging.StreamHandler(sys.stdout))
        log.setLevel(logging.INFO if ranks.index() == 0 else logging.ERROR)
        log.propagate = False


def progress_bar(task: int, phase: Phase, steps_done: int, steps_per_epoch: int) -> tqdm:
    options, on_terminal = phase.optimization, sys.stderr.isatty()
    return tqdm(
        desc=f"task {task + 1} {phase.name}",
        initial=steps_done * options.batch_size,
        total=options.epochs * steps_per_epoch * options.batch_size,
        unit=" images",
        unit_scale=True,
        bar_format="{desc}: {percentage:3.0f}%|{bar}| {rate_noinv_fmt}, {remaining} left{postfix}"
        + ("" if on_terminal else "\n"),
        mininterval=0.5 if on_terminal else 30,
        maxinterval=60,
        leave=not on_terminal,
        disable=ranks.index() > 0,
    )
