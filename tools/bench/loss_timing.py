"""Clocks and memory gauges for `onward bench kernels`."""

import functools
import itertools
import os
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

Step = Callable[[], Sequence[Tensor]]  # returns the gradients

LEAST_ROUNDS = 3
BURST_SECONDS = 0.005  # of calls between two synchronisations, as a training loop does not wait after each either


def _seconds_per_call(call: Callable[[], object], device: str, calls: int) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    synchronize()
    return (time.perf_counter() - start) / calls


def median_seconds(calls: Mapping[str, Callable[[], object]], device: str, seconds: float) -> dict[str, float]:
    """Wall time per call. The contenders take turns, so that a busy spell on the machine slows them all."""
    bursts = dict.fromkeys(calls, 1)
    times: dict[str, list[float]] = {name: [] for name in calls}
    deadline = time.perf_counter() + seconds
    for rounds in itertools.count(1):
        for name in list(times):
            try:
                times[name].append(_seconds_per_call(calls[name], device, bursts[name]))
                bursts[name] = max(int(BURST_SECONDS / times[name][-1]), 1)
            except torch.OutOfMemoryError:  # it fitted once, but not in a fragmented pool
                del times[name]
        if rounds >= LEAST_ROUNDS and time.perf_counter() > deadline:
            break
    return {name: statistics.median(values) for name, values in times.items()}


def graph_seconds(step: Step, seconds: float) -> float:
    """The time of a CUDA graph's replay, which leaves out Python and the launches."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()  # libraries set up a stream's workspace on first use, which a capture forbids
    with torch.cuda.graph(graph, stream=stream):
        step()
    return median_seconds({"graph": graph.replay}, "cuda", seconds)["graph"]


@functools.cache
def copy_bytes_per_second() -> float:
    """Bytes read plus bytes written, in a copy far larger than the GPU's cache."""
    source = torch.rand(2**27, device="cuda")
    destination = torch.empty_like(source)
    return 2 * source.nbytes / median_seconds({"copy": lambda: destination.copy_(source)}, "cuda", 0.1)["copy"]


def peak_bytes(step: Step, device: str) -> int:
    """The most memory that torch holds during a step, beyond the inputs and the gradients."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        gradients = step()
        peak = torch.cuda.max_memory_allocated() - before
    else:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs every start and stop
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            gradients = step()
        assert profile.kineto_results is not None
        events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
        peak = max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())))
    return peak - sum(gradient.nbytes for gradient in gradients)
