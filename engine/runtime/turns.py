"""Several runs in one process. Each has a thread and a CUDA stream, and they take turns at launching their steps.

Only one thread is ever at work, and it gives way only between two steps. So the runs cannot disturb each other's
generators or compilation, while the GPU works on all of their streams at once.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

T = TypeVar("T")


class _Turn(threading.local):
    pass_on: Callable[[], None] | None = None


_turn = _Turn()


def is_taking_turns() -> bool:
    return _turn.pass_on is not None


def give_way() -> None:
    """Let each of the other runs take a step, if there are any."""
    if _turn.pass_on:
        _turn.pass_on()


def in_turns(runs: Sequence[Callable[[], T]], on_turn: Callable[[int], None] = lambda _: None) -> list[Future[T]]:
    """Returns when all have ended, well or not. `on_turn` is told whose turn begins."""
    queue = deque(threading.Semaphore(0) for _ in runs)

    def take_part(index: int, own: threading.Semaphore) -> T:
        def wait() -> None:
            own.acquire()
            on_turn(index)

        def pass_on() -> None:
            queue.rotate(-1)
            queue[0].release()
            wait()

        _turn.pass_on = pass_on
        try:
            wait()
            with torch.cuda.stream(torch.cuda.Stream() if torch.cuda.is_available() else None):
                return runs[index]()
        finally:
            queue.popleft()
            if queue:
                queue[0].release()

    with ThreadPoolExecutor(len(runs), thread_name_prefix="onward-run") as threads:
        outcomes = [threads.submit(take_part, index, own) for index, own in enumerate(queue)]
        queue[0].release()
    return outcomes
