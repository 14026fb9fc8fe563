"""Signals that ask a run to stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1


class Stopped(SystemExit):
    def __init__(self, number: int) -> None:
        super().__init__(128 + number)


class StopSignals:
    """During training a signal waits for a checkpoint. Elsewhere, or at a second Ctrl-C, the run ends at once."""

    received = 0  # the class's own is for runs on other threads than the main one

    def __init__(self) -> None:
        self.deferring = False

    def receive(self, number: int, _frame: object) -> None:
        # A repeated SIGTERM is no sign of impatience: a scheduler and a launcher each send their own.
        if self.received and number != signal.SIGINT:
            return
        repeated, self.received = self.received, number
        if repeated or not self.deferring:
            raise Stopped(number)

    @contextmanager
    def handled(self) -> Iterator[None]:
        with ExitStack() as previous:
            if threading.current_thread() is threading.main_thread():  # no other may handle signals
                for number in STOP_SIGNALS:
                    previous.callback(signal.signal, number, signal.signal(number, self.receive))
            yield

    @classmethod
    def relay_to_threads(cls) -> None:
        """From now on, a signal makes every run in this process stop at its next step."""
        for number in STOP_SIGNALS:
            signal.signal(number, lambda received, _: setattr(cls, "received", received))

    @contextmanager
    def deferred(self) -> Iterator[None]:
        self.deferring = True
        try:
            yield
        finally:
            self.deferring = False
        if self.received:  # just after the last checkpoint
            raise Stopped(self.received)
