"""Child processes that start at once, with everything imported, and do not outlive their parent.

The parent must compute nothing with torch and leave CUDA alone: neither's threads survive a fork.
"""

import gc
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Self, TypeVar

from ...errors import UserError
from ...runtime.signals import StopSignals

T = TypeVar("T")

FORK = multiprocessing.get_context("fork")
ORPHAN_GRACE_S = 60


class Forks:
    """Leaving the `with` block stops the children that are still at work."""

    def __enter__(self) -> Self:
        self.lifeline = os.pipe()
        self.children: list[BaseProcess] = []
        return self

    def __exit__(self, *_error: object) -> None:
        try:
            self.stop()
        finally:  # at a second Ctrl-C
            for child in self.children:
                child.kill()
                child.join()
            for end in self.lifeline:
                os.close(end)

    def stop(self) -> None:
        """Let each child save, and wait for it."""
        for child in self.children:
            child.terminate()
        for child in self.children:
            child.join()

    def start(self, work: Callable[[], None]) -> BaseProcess:
        child = FORK.Process(target=self.be_child, args=(work,))
        child.start()
        self.children = [*(other for other in self.children if other.is_alive()), child]
        return child

    def be_child(self, work: Callable[[], None]) -> None:
        gc.freeze()  # or each collection would walk through every imported module, and copy its pages
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # Slurm's call to requeue is for the parent alone
        os.close(self.lifeline[1])
        threading.Thread(target=self.stop_when_orphaned, daemon=True).start()
        with StopSignals().handled():
            work()

    def stop_when_orphaned(self) -> None:
        os.read(self.lifeline[0], 1)  # returns when the parent, the only writer, has gone
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(ORPHAN_GRACE_S)
        os.kill(os.getpid(), signal.SIGKILL)


def in_a_fork(function: Callable[[], T]) -> T:
    """Its result or its `UserError`, with this process left as it was."""
    receiver, sender = FORK.Pipe(duplex=False)

    def answer() -> None:
        try:
            sender.send(function())
        except UserError as error:
            sender.send(error)

    with Forks() as forks, receiver:
        with sender:
            child = forks.start(answer)
        try:
            outcome = receiver.recv()
        except EOFError:
            child.join()
            # Its traceback, often of the user's own code, is above. A second one would bury it.
            raise SystemExit(f"onward: the sweep's check ended with status {child.exitcode}") from None
        child.join()
    if isinstance(outcome, UserError):
        raise outcome
    return outcome
