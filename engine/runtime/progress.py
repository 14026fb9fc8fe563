"""What a run shows while it trains."""

import io
import logging
import sys
from functools import partial
from typing import Any

from tqdm import tqdm

from .. import ranks

log = logging.getLogger("onward")


class Messages(logging.StreamHandler):
    def format(self, record: logging.LogRecord) -> str:
        """What the output's encoding lacks is spelt out."""
        encoding = getattr(self.stream, "encoding", None) or "utf-8"
        return super().format(record).encode(encoding, "backslashreplace").decode(encoding)


def show_messages() -> None:
    """Print rank 0's messages, unless the calling program has set up Onward's logger itself."""
    if not log.handlers:
        log.addHandler(Messages(sys.stdout))
        log.setLevel(logging.INFO if ranks.index() == 0 else logging.ERROR)
        log.propagate = False


class ProgressLines(tqdm):
    """For a log file, which keeps all that is written: plain lines, at long intervals and at the end."""

    def __init__(self, **options: Any) -> None:
        self.logged_at = options["initial"]
        super().__init__(file=io.StringIO(), mininterval=30, maxinterval=60, **options)  # it gets the control codes

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if self.n > self.logged_at:
            self.logged_at = self.n
            print(self, file=sys.stderr, flush=True)
        return True


def progress_bar(title: str, images: int, done: int = 0, delay_s: float = 0) -> tqdm:
    """It appears after `delay_s`, and on the first rank only."""
    on_terminal = sys.stderr.isatty()
    kind: Any = partial(tqdm, mininterval=0.5, leave=False) if on_terminal else ProgressLines
    bar = "|{bar}|" if on_terminal else ","
    return kind(
        desc=title,
        initial=done,
        total=images,
        delay=delay_s,
        unit=" images",
        unit_scale=True,
        bar_format="{desc}: {percentage:3.0f}%" + bar + " {rate_noinv_fmt}, {remaining} left{postfix}",
        disable=ranks.index() > 0,
    )
