"""Clocks and memory gauges for single kernels."""

import functools
import itertools
import os
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .timing import median_seconds

Step = Callable[[], Sequence[Tensor]]  # returns the gradients


def graph_seconds(step: Callable[[], object], seconds: float) -> float:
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
