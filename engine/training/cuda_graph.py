"""Replays a whole training step with one launch."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from ..runtime.turns import is_taking_turns

WARM_UP_STEPS = 2  # they compile, autotune and allocate, none of which may happen during a capture


def capture_stream(device: torch.device) -> torch.cuda.Stream:
    """cuBLAS keeps a workspace for each stream. Graphs that replay side by side must not share one, and others may."""
    return torch.cuda.current_stream(device) if is_taking_turns() else shared_stream(device)


@cache
def shared_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Graphed:
    """Behaves as `step`, which must return nothing. The warm-up calls are real steps, so none has to be undone."""

    def __init__(self, step: Callable[..., None]) -> None:
        self.step = step
        self.calls = 0
        self.graph = torch.cuda.CUDAGraph()
        self.inputs: tuple = ()

    def __call__(self, *inputs: Any) -> None:
        self.calls += 1
        if self.calls <= WARM_UP_STEPS:
            self.warm_up(inputs)
            return
        if not self.inputs:
            self.capture(inputs)
        for captured, given in zip(tree_leaves(self.inputs), tree_leaves(inputs), strict=True):
            captured.copy_(given)
        self.graph.replay()

    def warm_up(self, inputs: tuple) -> None:
        stream = capture_stream(tree_leaves(inputs)[0].device)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self.step(*inputs)
        torch.cuda.current_stream().wait_stream(stream)

    def capture(self, inputs: tuple) -> None:
        self.inputs = tree_map(torch.empty_like, inputs)
        stream = capture_stream(tree_leaves(inputs)[0].device)
        # Thread-local, because a streaming loader's threads go on using CUDA meanwhile.
        with torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):
            self.step(*self.inputs)
