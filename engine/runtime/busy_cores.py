"""Keeping a CPU run at its fair share of cores that other processes use too.

Between operations OpenMP's threads spin. That is fastest on free cores, but on busy ones they spin away their turn
while the thread that they wait for is queued. GNU OpenMP reads its wait policy once, as torch is imported. However, it
all but stops spinning whenever it has more threads than the machine has cores. So a team of sleeping threads is kept
for as long as the cores are busy. The threads that compute stay the same, and so do the results.
"""

import ctypes
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

USERS_SETTINGS = {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"}
LOOK_EVERY_S = 0.1
BUSY_SHARE = 0.15  # of a look's time, spent queued for a core
CROWDED = 1.5  # runnable processes for each core
PROBE_S = 0.2
CALM_LOOKS = 5  # in a row, before threads spin again


@contextmanager
def sharing_busy_cores() -> Iterator[None]:
    """For the length of the block, the calling thread's OpenMP team spins only while it has its cores to itself."""
    statistics = Path(f"/proc/self/task/{threading.get_native_id()}/schedstat")
    try:
        openmp = ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
    except OSError:  # this torch has another OpenMP
        openmp = None
    if openmp is None or USERS_SETTINGS & os.environ.keys() or torch.get_num_threads() == 1 or not statistics.exists():
        yield
        return
    ended = threading.Event()

    def looks() -> Iterator[bool]:
        """Whether the cores have been busy since the last look."""
        queued_s, at = seconds_queued(statistics), time.monotonic()
        while not ended.wait(LOOK_EVERY_S):
            before_s, since, queued_s, at = queued_s, at, seconds_queued(statistics), time.monotonic()
            yield queued_s - before_s > BUSY_SHARE * (at - since)

    def start_team() -> None:
        openmp.GOMP_parallel(openmp.omp_get_thread_num, None, openmp.omp_get_num_procs() + 1, 0)

    watcher = threading.Thread(target=follow, args=(looks(), start_team), name="onward-busy-cores", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()


def seconds_queued(statistics: Path) -> float:
    return int(statistics.read_bytes().split()[1]) / 1e9


def follow(looks: Iterator[bool], start_team: Callable[[], None]) -> None:
    while any(looks):
        with ThreadPoolExecutor(1) as leader:  # a team lives as long as the thread that started it
            leader.submit(start_team).result()
            calm = 0
            for busy in looks:
                calm = 0 if busy else calm + 1
                if calm == CALM_LOOKS:
                    break


def threads_for_crowded_cores() -> int | None:
    """Fewer threads, if other processes outnumber the cores.

    oneDNN's own barriers spin whatever OpenMP is told, so a whole team would mostly wait for its queued members.
    """
    threads, load = torch.get_num_threads(), Path("/proc/loadavg")
    if threads == 1 or os.environ.get("OMP_DYNAMIC", "").lower() == "false" or not load.exists():
        return None
    others = int(load.read_text().split()[3].partition("/")[0]) - 1
    if others < CROWDED * len(os.sched_getaffinity(0)):
        return None
    # In a container those processes may have other cores than ours, so see what share of one a thread gets.
    started, used = time.monotonic(), time.thread_time()
    while (waited := time.monotonic() - started) < PROBE_S:
        pass
    share = (time.thread_time() - used) / waited
    return max(1, int(threads * share)) if share < 1 / CROWDED else None


@contextmanager
def using_threads(threads: int | None) -> Iterator[None]:
    with ExitStack() as afterwards:
        if threads and threads < torch.get_num_threads():
            afterwards.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        yield
