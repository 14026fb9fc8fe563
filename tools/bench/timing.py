"""The clocks and gauges that the benchmarks share."""

import itertools
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

Calls = Mapping[str, Callable[[], object]]

LEAST_ROUNDS = 3
BURST_SECONDS = 0.005  # of calls between two synchronisations, as a training loop does not wait after each either


def seconds_per_call(
    call: Callable[[], object], device: str, calls: int = 1, clock: Callable[[], float] = time.perf_counter
) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = clock()
    for _ in range(calls):
        call()
    synchronize()
    return (clock() - start) / calls


def median_of_rounds(
    calls: Calls, device: str, rounds: int, clock: Callable[[], float] = time.perf_counter
) -> dict[str, float]:
    """Seconds per long call, after a round that warms up. The contenders take turns, so a busy spell slows them all."""
    times = [[seconds_per_call(call, device, 1, clock) for call in calls.values()] for _ in range(1 + rounds)]
    return dict(zip(calls, map(statistics.median, zip(*times[1:], strict=True)), strict=True))


def seconds_on_one_core(calls: Calls, rounds: int) -> dict[str, float]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return median_of_rounds(calls, "cpu", rounds, time.thread_time)
    finally:
        torch.set_num_threads(threads)


def median_seconds(calls: Calls, device: str, seconds: float) -> dict[str, float]:
    """Wall time per short call, from bursts that take turns for `seconds`."""
    bursts = dict.fromkeys(calls, 1)
    times: dict[str, list[float]] = {name: [] for name in calls}
    deadline = time.perf_counter() + seconds
    for rounds in itertools.count(1):
        for name in list(times):
            try:
                times[name].append(seconds_per_call(calls[name], device, bursts[name]))
                bursts[name] = max(int(BURST_SECONDS / times[name][-1]), 1)
            except torch.OutOfMemoryError:  # it fitted once, but not in a fragmented pool
                del times[name]
        if rounds >= LEAST_ROUNDS and time.perf_counter() > deadline:
            break
    return {name: statistics.median(values) for name, values in times.items()}


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The speed of a large matrix product."""
    side = 8192 if device.type == "cuda" else 1024
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    return 2 * side**3 / median_seconds({"product": lambda: matrix @ matrix}, device.type, 0.1)["product"]


def peak_host_bytes() -> int:
    # `getrusage` would report the peak of the process that started this one.
    status = Path("/proc/self/status").read_text()
    field = "VmHWM:" if "VmHWM:" in status else "VmRSS:"  # some sandboxes keep no peak
    return 1024 * int(status.split(field)[1].split()[0])
