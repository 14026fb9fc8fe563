"""`onward bench kernels`: time and peak memory of each loss, forward plus backward, beside stock PyTorch."""

import argparse
import contextlib
import functools
import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import kernels
from ...errors import UserError
from ...runtime.hardware import DTYPES
from . import stock_losses
from .loss_timing import Step, copy_bytes_per_second, graph_seconds, peak_bytes
from .report import Table, add_json_option, machine, one_line, write_json
from .timing import median_seconds

SETTINGS: dict[str, dict[str, float]] = {
    "supcon": {"temperature": 0.2},
    "relation_distill": {"student_temperature": 0.2, "teacher_temperature": 0.01},
    "contrastive_distill": {"temperature": 0.2},
    "pod_spatial": {},
    "barlow": {"off_diagonal": 0.005},
}
ROWS = {"cuda": [256, 1024, 8192, 65536], "cpu": [256, 1024, 8192]}
MAPS = {  # the four stages of PODNet's ResNet-18, at its batch sizes
    "cifar": [(128, 64 << stage, 32 >> stage, 32 >> stage) for stage in range(4)],
    "imagenet": [(64, 64 << stage, 112 >> stage, 112 >> stage) for stage in range(4)],
}
BARLOW_SHAPES = [(256, 2048), (2048, 2048)]
STOCK_CPU_ROWS = 16384  # beyond this, the stock losses could exhaust the host's memory, which nothing survives


class Case(NamedTuple):
    loss: str
    shape: tuple[int, ...]


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="onward bench kernels", description=__doc__)
    add = parser.add_argument
    add("--device", choices=ROWS, default="cuda" if torch.cuda.is_available() else "cpu")
    add("--losses", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    add("--rows", nargs="+", type=int, help=f"N of the pairwise losses (default: {ROWS})")
    add("--widths", nargs="+", type=int, default=[128, 256], help="d of the pairwise losses")
    add("--maps", nargs="+", choices=MAPS, help="POD's feature maps (default: both on a GPU, cifar on a CPU)")
    add("--nchw", action="store_true", help="POD's maps in the default memory format, not channels-last")
    add("--dtype", choices=DTYPES, help="of the inputs and of autocast (default: bf16 on a GPU, fp32 on a CPU)")
    add("--compile", action=argparse.BooleanOptionalAction, help="time torch.compile too (default: on a GPU)")
    add("--seconds", type=float, help="spent timing each case (default: 0.2 on a GPU, 1 on a CPU)")
    add("--jobs", type=int, default=min(torch.get_num_threads(), 16), help="processes that compile for a GPU")
    add_json_option(parser)
    args = parser.parse_args(argv)

    gpu = args.device == "cuda"
    if gpu and not torch.cuda.is_available():
        raise UserError("PyTorch finds no GPU here. Use --device cpu.")
    args.rows = args.rows or ROWS[args.device]
    if min(args.rows + args.widths) < 1:
        raise UserError("--rows and --widths must be positive.")
    args.maps = args.maps or (list(MAPS) if gpu else ["cifar"])
    args.dtype = args.dtype or ("bf16" if gpu else "fp32")
    args.compile = gpu if args.compile is None else args.compile
    args.seconds = (0.2 if gpu else 1.0) if args.seconds is None else args.seconds
    return args


def cases(args: argparse.Namespace) -> Iterator[Case]:
    pairwise = [(rows, width) for width in args.widths for rows in args.rows]
    shapes: dict[str, Sequence[tuple[int, ...]]] = {
        "pod_spatial": [shape for name in args.maps for shape in MAPS[name]],
        "barlow": BARLOW_SHAPES,
    }
    return (Case(loss, shape) for loss in args.losses for shape in shapes.get(loss, pairwise))


def make_inputs(case: Case, args: argparse.Namespace) -> tuple[Tensor, Tensor]:
    torch.manual_seed(0)
    first = torch.randn(case.shape, device=args.device, dtype=DTYPES[args.dtype])
    if case.loss == "pod_spatial" and not args.nchw:
        first = first.contiguous(memory_format=torch.channels_last)
    if case.loss == "supcon":
        second = torch.randint(100, case.shape[:1], device=args.device)
    else:
        second = first + torch.randn_like(first)
    return first.requires_grad_(), second.requires_grad_(case.loss == "barlow")


def make_step(loss: Callable[..., Tensor], inputs: tuple[Tensor, Tensor], settings: dict[str, float]) -> Step:
    learned = [x for x in inputs if x.requires_grad]
    upstream = torch.ones((), device=inputs[0].device)
    return lambda: torch.autograd.grad(loss(*inputs, **settings), learned, upstream)


def with_autocast(loss: Callable[..., Tensor], args: argparse.Namespace) -> Callable[..., Tensor]:
    if args.dtype == "fp32":
        return loss
    return torch.autocast(args.device, DTYPES[args.dtype])(loss)


def compile_afresh(loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Each case gets code for its own shapes, and none meets the limit on recompilation."""
    from torch._functorch import config as autograd_config
    from torch._inductor import config as inductor_config

    torch.compiler.reset()
    inductor_config.compile_threads = 1  # the cases are compiled side by side instead
    autograd_config.force_non_lazy_backward_lowering = True  # so that a case too large to run is still compiled whole
    return torch.compile(loss, fullgraph=True, dynamic=False)


def make_steps(case: Case, args: argparse.Namespace) -> dict[str, Step]:
    losses = {"ours": getattr(kernels, case.loss)}
    if args.device == "cuda" or case.shape[0] <= STOCK_CPU_ROWS:
        losses["eager"] = getattr(stock_losses, case.loss)
        if args.compile:
            losses["compiled"] = compile_afresh(losses["eager"])
    inputs = make_inputs(case, args)
    return {name: make_step(with_autocast(loss, args), inputs, SETTINGS[case.loss]) for name, loss in losses.items()}


def fill_caches(case: Case, args: argparse.Namespace) -> None:
    """Compile a case into Triton's and Inductor's caches on disk, in one of several processes that share the GPU."""
    torch.cuda.set_per_process_memory_fraction(0.6 / args.jobs)
    with contextlib.suppress(torch.OutOfMemoryError):
        for name, step in make_steps(case, args).items():
            if name != "eager":
                step()


def measure(case: Case, args: argparse.Namespace) -> dict[str, Any]:
    steps = make_steps(case, args)
    result: dict[str, Any] = case._asdict()
    for name, step in list(steps.items()):
        try:
            step()  # compiles
            result[f"{name}_mb"] = peak_bytes(step, args.device) / 1e6
        except torch.OutOfMemoryError:
            del steps[name]
    times = median_seconds(steps, args.device, args.seconds)
    result |= {f"{name}_ms": 1e3 * time for name, time in times.items()}
    if args.device == "cuda" and "ours" in times:
        result["ours_graph_ms"] = 1e3 * graph_seconds(steps["ours"], args.seconds / 4)
        if case.loss == "pod_spatial":  # three maps read and one written
            moved = 4 * torch.Size(case.shape).numel() * DTYPES[args.dtype].itemsize
            result["copy_percent"] = 100 * moved / (result["ours_graph_ms"] / 1e3) / copy_bytes_per_second()
    for name in ("eager", "compiled"):
        if "ours" in times and name in times:
            result[f"{name}_ratio"] = times[name] / times["ours"]
    return result


COLUMNS = {  # key: title, decimals
    "ours_ms": ("ours ms", 3),
    "ours_graph_ms": ("in graph", 3),
    "eager_ms": ("eager ms", 3),
    "compiled_ms": ("comp. ms", 3),
    "eager_ratio": ("x eager", 1),
    "compiled_ratio": ("x comp.", 1),
    "ours_mb": ("ours MB", 1),
    "eager_mb": ("eager MB", 1),
    "compiled_mb": ("comp. MB", 1),
    "copy_percent": ("% copy", 0),
}


def main(argv: Sequence[str]) -> None:
    args = parse(argv)
    gpu = args.device == "cuda"
    if gpu and args.jobs > 1:
        with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as processes:
            list(processes.map(functools.partial(fill_caches, args=args), cases(args)))
    report: dict[str, Any] = {**machine(), "device": args.device, "dtype": args.dtype}
    if gpu:
        report["copy_gb_per_second"] = round(copy_bytes_per_second() / 1e9)
    show = functools.partial(print, flush=True)
    show(one_line(report))
    show("Forward plus backward. MB: the peak beyond inputs and gradients. A dash: not run, or out of memory.")
    table, report["results"] = Table(36, COLUMNS), []
    show(table.header(f"{'loss':20}shape"))
    for case in cases(args):
        report["results"].append(measure(case, args))
        show(table.row(f"{case.loss:20}{'x'.join(map(str, case.shape))}", report["results"][-1]))
        write_json(args.json, report)  # after every case, so that an interrupted run keeps what it measured
