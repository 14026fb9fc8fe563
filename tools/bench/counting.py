"""`onward bench --count`: what a compiled step asks of a GPU, counted with none."""

from collections.abc import Iterator
from contextlib import ExitStack
from unittest import mock

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from ... import ranks
from ...data.scenario import TaskSequence
from ...loading.building import build_method
from ...methods.phase import Phase
from ...recipe import Recipe
from ...runtime import candidates
from ...training.collectives import bring_together
from ...training.forward import weighed
from ...training.step import in_phase
from ...workflows.experiment import plan_of
from .report import Figures, Table, one_line
from .scheduling import kernels_of
from .stock_model import make_stock, using_stock_losses
from .workload import describe, open_tasks, timed_phase

TABLE = Table(
    12,
    {
        "gb_outside_convolutions": ("GB moved", 2),
        "launches": ("launches", 0),
        "collectives": ("collect.", 0),
        "estimated_h100_ms": ("est. ms", 1),
    },
)
OF_KERNELS = "fused_norm", "gathered_pooling", "merged_launches"
# Fitted to the profile of c100_podnet_ours on an H100 in docs/performance.md, but for the cost of a launch: a guess.
GFLOP_PER_MS, GB_PER_MS, MS_PER_LAUNCH = 476, 2.97, 0.002


def count(recipe: Recipe, with_baseline: bool) -> Figures:
    tasks, workload = open_tasks(recipe), describe(recipe)
    names = ["onward", "candidates", *["compiled"] * with_baseline]
    return {
        **workload,
        "contenders": {name: counted(recipe, tasks, name, workload["gflop_per_step"]) for name in names},
    }


def counted(recipe: Recipe, tasks: TaskSequence, name: str, gflop: float) -> Figures:
    method, size = build_method(recipe, plan_of(tasks)), recipe.data.image_size
    phase = timed_phase(method, tasks)
    rows = (1 + phase.replays) * phase.batch_size
    images = torch.empty(len(phase.views) * rows, size, size, 3, dtype=torch.bfloat16).movedim(-1, 1)
    labels = torch.zeros(rows, dtype=torch.int64)
    with in_phase(method, phase), ExitStack() as held:
        held.callback(candidates.use, ())
        candidates.use(OF_KERNELS if name == "candidates" else ())
        if name == "compiled":
            make_stock(method)
            held.enter_context(using_stock_losses())
        method.to(memory_format=torch.channels_last)
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
            kernels = kernels_of(weighed, phase.loss, {}, images, labels)
        gb = sum(kernel.bytes_moved for kernel in kernels if "convolution" not in kernel.operator) / 1e9
        estimate = gflop / GFLOP_PER_MS + gb / GB_PER_MS + len(kernels) * MS_PER_LAUNCH
        figures = {"gb_outside_convolutions": gb, "launches": len(kernels), "estimated_h100_ms": estimate}
        if name != "compiled":  # whose SyncBatchNorm needs a GPU
            method.to("meta")
            merged = collectives_of(phase, images.to("meta", torch.float32), labels.to("meta"))
            figures["collectives"] = len(merged) if name == "candidates" else sum(map(len, merged))
    return figures


def collectives_of(phase: Phase, images: Tensor, labels: Tensor) -> list[list]:
    """On two ranks, in the sets that `overlapped_collectives` merges."""

    def step(images: Tensor, labels: Tensor) -> None:
        weighed(phase.loss, {}, images, labels)[0].backward()

    with mock.patch.object(ranks, "count", lambda: 2):
        return bring_together(make_fx(step)(images, labels).graph)


def lines(figures: Figures) -> Iterator[str]:
    yield one_line({key: value for key, value in figures.items() if key != "contenders"})
    yield TABLE.header()
    yield from (TABLE.row(name, found) for name, found in figures["contenders"].items())
    yield "Of the loss and its backward pass. Bytes leave out convolutions, and collectives are those on several ranks."
    yield "The time is an estimate for one H100, and has not been measured."
