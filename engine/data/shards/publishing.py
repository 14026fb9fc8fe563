"""Make a folder appear whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from ...errors import UserError

# Long enough for the workers of a killed conversion to notice and let go.
LOCK_SECONDS = 5


@contextmanager
def staging(out: Path) -> Iterator[Path]:
    """An empty folder beside `out`, with the sole right to replace it. It is gone afterwards unless published."""
    work = out.with_name(f".{out.name}.converting")
    work.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(work / "lock").acquire(timeout=LOCK_SECONDS)
    except Timeout:
        raise UserError(f"Another conversion is writing {out}. Wait for it to end.") from None
    with lock:
        try:
            for left_by_a_kill in ("new", "old"):
                shutil.rmtree(work / left_by_a_kill, ignore_errors=True)
            (work / "new").mkdir()
            yield work / "new"
        finally:
            shutil.rmtree(work, ignore_errors=True)


def publish(staged: Path, out: Path) -> None:
    for path in (*staged.iterdir(), staged):
        flush(path)
    old = staged.with_name("old")
    try:
        if out.exists():
            out.rename(old)
        staged.rename(out)
    finally:
        if old.exists() and not out.exists():
            old.rename(out)
    flush(out.parent)


def flush(path: Path) -> None:
    """Without this a power cut could keep the rename and lose the contents."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
