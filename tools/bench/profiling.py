"""Where a step's time goes, read from the profiler's own trace."""

import gzip
import json
import math
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch.profiler import ProfilerActivity, profile

from .report import Figures, Table
from .timing import seconds_per_call

STEPS = {"cuda": 20, "cpu": 3}
KERNELS_SHOWN = 40
TABLE = Table(0, {"ms": ("ms/step", 3), "percent": ("% busy", 1), "calls": ("calls", 1)})


def profile_steps(step: Callable[[], None], device: str, path: Path) -> Figures:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs every start and stop
    with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * (device == "cuda")]) as profiler:
        seconds_per_call(step, device, STEPS[device])
    profiler.export_chrome_trace(str(path))
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    return {"trace": str(path), **summarize(events, device, STEPS[device])}


def is_work(event: dict[str, Any], device: str) -> bool:
    if device == "cuda":
        return event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")
    return event.get("cat") == "cpu_op" and event["name"].startswith(("aten::", "onward::"))


def summarize(events: Sequence[dict[str, Any]], device: str, steps: int) -> Figures:
    """The kernels by time, and the share of the span from first to last in which any of them ran."""
    work = sorted((event for event in events if is_work(event, device)), key=lambda e: (e["ts"], -e["dur"]))
    if not work:
        raise RuntimeError("the profiler recorded no work on the device")
    durations_us = defaultdict(list)
    busy_us, end = 0.0, -math.inf
    for event in work:
        if device == "cuda" or event["ts"] >= end:  # a CPU's operators nest, and the outermost counts
            durations_us[event["name"]].append(event["dur"])
        start, end = max(end, event["ts"]), max(end, event["ts"] + event["dur"])
        busy_us += end - start
    kernels = [
        {"name": name, "ms": sum(us) / 1e3 / steps, "percent": 100 * sum(us) / busy_us, "calls": len(us) / steps}
        for name, us in sorted(durations_us.items(), key=lambda item: -sum(item[1]))
    ]
    return {
        "busy_percent": 100 * busy_us / (end - work[0]["ts"]),
        "busy_ms": busy_us / 1e3 / steps,
        "calls": sum(map(len, durations_us.values())) / steps,
        "kernels": kernels,
    }


def profile_lines(found: Figures) -> list[str]:
    title = "Busy {busy_percent:.1f}% of the time: {busy_ms:.2f} ms and {calls:.0f} kernels a step. Trace: {trace}"
    rows = [f"{TABLE.row('', kernel)}  {kernel['name'][:110]}" for kernel in found["kernels"][:KERNELS_SHOWN]]
    return [title.format(**found), TABLE.header(), *rows]
