"""A process for each contender, which trains only when it is told to.

So all compile at once, each has its own memory and CUDA context, and one that crashes takes no other's figures along.
"""

import faulthandler
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, cast

import torch
from torch._dynamo.utils import counters
from tqdm import tqdm

from ... import ranks
from ...errors import UserError
from ...loading.recipes import load_recipe
from ...runtime.seeding import seeded
from ...workflows.experiment import Experiment
from .contenders import Contender, Onward, Stock, backbone_alone
from .profiling import profile_steps
from .report import Figures, machine
from .timing import peak_flops, peak_host_bytes, seconds_per_call
from .workload import open_tasks, timed_phase

FIRST_STEPS = 4  # enough to compile, autotune and capture a CUDA graph
ANSWER_SECONDS = 300  # beyond the time that was asked for


@dataclass(frozen=True)
class Entry:
    recipe: str
    overrides: tuple[str, ...]
    contender: str
    compile_mode: str | None = None


class Runner:
    """What a lane's process can be asked."""

    def __init__(self, entry: Entry) -> None:
        recipe = load_recipe(entry.recipe, entry.overrides)
        experiment = Experiment(recipe, open_tasks(recipe))
        self.hardware, self.device = experiment.hardware, experiment.hardware.device.type
        with seeded(recipe.seed, 1):
            phase = timed_phase(experiment.method, experiment.tasks)
            if entry.contender == "backbone":
                phase = backbone_alone(experiment, phase)
        self.contender: Contender
        if entry.contender in ("onward", "backbone"):
            self.contender = Onward(experiment, phase)
        else:
            self.contender = Stock(experiment, phase, entry.contender, entry.compile_mode)
        self.step_seconds = 0.0

    def warm_up(self, launched: float) -> Figures:
        contender, start_up = self.contender, time.time() - launched
        step = contender.step_without_loading if isinstance(contender, Stock) else contender.step
        seconds = self.time(step, FIRST_STEPS)
        if counters["inductor"]["cudagraph_skips"]:
            contender.setup["warning"] = "torch.compile declined to use CUDA graphs"
        torch.cuda.empty_cache()
        if self.device == "cuda":
            torch.cuda.reset_peak_memory_stats()  # autotuning tries out enormous workspaces
        return {"setup": contender.setup, "start_up_s": start_up, "compile_s": FIRST_STEPS * seconds}

    def time(self, step: Callable[[], None], steps: int) -> float:
        """Seconds per step on the slowest rank, so that all go on to choose the same number of steps."""
        return ranks.largest(round(1e9 * seconds_per_call(step, self.device, steps))) / 1e9

    def lap(self, seconds: float) -> Figures:
        """Steps for about this long."""
        step, wave = self.contender.step, self.contender.wave
        with self.contender.working():
            # Not counted: it takes back the memory that was given up. The first time it also learns the pace, and
            # uses up what a loader had made beforehand.
            pace = self.time(step, 1 if self.step_seconds else 2 * wave)
            self.step_seconds = self.time(step, wave * max(1, round(seconds / (self.step_seconds or pace) / wave)))
        peak = torch.cuda.max_memory_reserved() if self.device == "cuda" else peak_host_bytes()
        torch.cuda.empty_cache()
        return {"step_seconds": self.step_seconds, "peak_gb": peak / 1e9}

    def lap_without_loading(self, seconds: float) -> float:
        assert isinstance(self.contender, Stock)
        step = self.contender.step_without_loading
        step()
        step_seconds = self.time(step, max(1, round(seconds / self.time(step, 1))))
        torch.cuda.empty_cache()
        return step_seconds

    def machine(self) -> Figures:
        peak = peak_flops(self.hardware.device, self.hardware.dtype)
        torch.cuda.empty_cache()
        return {**machine(), "ranks": ranks.count(), "peak_tflops": round(peak / 1e12, 3)}

    def profile(self, path: Path) -> Figures:
        return profile_steps(self.contender.step, self.device, path)


def serve(pipe: Connection, entry: Entry, environment: dict[str, str], launched: float) -> None:
    os.setpgid(0, 0)  # one signal then reaches the loader's and the compiler's workers too
    os.environ.update(environment)
    faulthandler.enable()
    tqdm.set_lock(threading.RLock())  # its own lock is a semaphore, which a killed process would leave behind
    try:
        runner = Runner(entry)
        pipe.send(runner.warm_up(launched))
        while True:
            question, arguments = pipe.recv()
            pipe.send(getattr(runner, question)(*arguments))
    except (EOFError, BrokenPipeError):
        pass  # the benchmark has gone
    except UserError as error:
        pipe.send(error)
    except Exception as error:
        if not isinstance(error, torch.OutOfMemoryError):
            print(f"{entry.contender} failed on {entry.recipe}:\n{traceback.format_exc()}", file=sys.stderr, flush=True)
        first_line = str(error).strip().partition("\n")[0]
        pipe.send(RuntimeError(f"{type(error).__name__}: {first_line}"))
    finally:  # at once: the others may need the memory, and stopped workers cannot be asked
        os.killpg(0, signal.SIGKILL)


class Lane:
    """The benchmark's end of a contender's process. After a failure it holds the `error`, and answers None."""

    def __init__(self, entry: Entry, environment: dict[str, str]) -> None:
        self.entry = entry
        self.error: str | None = None
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, entry, environment, time.time()))
        self.process.start()
        theirs.close()

    def answer(self, patience_s: float | None) -> Any:
        try:
            reply = self.pipe.recv() if self.pipe.poll(patience_s) else RuntimeError("it ran out of time")
        except (EOFError, OSError):
            reply = RuntimeError("its process died")
        if isinstance(reply, UserError):
            raise reply
        if isinstance(reply, RuntimeError):
            self.error = str(reply)
            self.close()
            return None
        return reply

    def ask(self, question: str, *arguments: object, seconds: float = 0) -> Any:
        if self.error:
            return None
        with suppress(OSError):  # `answer` will say so
            self.pipe.send((question, arguments))
        return self.answer(ANSWER_SECONDS + seconds)

    def close(self) -> None:
        if self.pipe.closed:
            return
        self.pipe.close()
        self.process.kill()
        with suppress(ProcessLookupError):  # it may not have made its group yet
            os.killpg(cast(int, self.process.pid), signal.SIGKILL)
        self.process.join()
