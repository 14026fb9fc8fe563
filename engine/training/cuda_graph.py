"""Replays a whole training step with one launch."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

WARM_UP_STEPS = 2  # they compile, autotune and allocate, none of which may happen during a capture


@cache
def capture_stream(device: torch.device) -> torch.cuda.Stream:
    # One for the process: cuBLAS keeps a workspace for every stream that it has seen.
    return torch.cuda.Stream(device)


class Graphed:
    """Behaves as `step`, which must return nothing. The warm-up calls are real steps, so none has to be undone."""

    def __init__(self, step: Callable[..., None]) -> None:
        self.step = step
        self.calls = 0
        self.graph = torch.cuda.CUDAGraph()
        self.inputs: list[Tensor] = []

    def __call__(self, *inputs: Tensor) -> None:
        self.calls += 1
        if self.calls <= WARM_UP_STEPS:
            self.warm_up(inputs)
            return
        if not self.inputs:
            self.capture(inputs)
        for captured, given in zip(self.inputs, inputs, strict=True):
            captured.copy_(given)
        self.graph.replay()

    def warm_up(self, inputs: tuple[Tensor, ...]) -> None:
        stream = capture_stream(inputs[0].device)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self.step(*inputs)
        torch.cuda.current_stream().wait_stream(stream)

    def capture(self, inputs: tuple[Tensor, ...]) -> None:
        self.inputs = [torch.empty_like(given) for given in inputs]
        # Thread-local, because a streaming loader's threads go on using CUDA meanwhile.
        with torch.cuda.graph(self.graph, stream=capture_stream(inputs[0].device), capture_error_mode="thread_local"):
            self.step(*self.inputs)
