"""`make gpu-check`: the GPU tests and benchmarks in ten minutes, or twenty on several cards, into two files."""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

import psutil
import torch
from filelock import FileLock

from ..data.parallel import cores
from ..errors import UserError, exit_on_user_error
from ..runtime.candidates import JOINT
from .bench.report import Figures, machine, one_line, write_json

# Seconds from the start. The tests run while the training benchmark compiles; whatever is timed has the GPU to itself.
READY_BY, TRAINING_BY, KERNELS_BY = 330, 470, 570
COLLECTIVES_BY, SCALING_BY = 900, 1200  # with several cards
RECIPES = ["c100_podnet_ours", "c100_barlow method.strategy=cassle", "in100_simclr"]
KERNELS = "--no-compile --rows 256 8192 --widths 128 --maps cifar --jobs 1"
# The same stages, small enough for a CPU.
SMALL_RECIPE = (
    "data.root=digits data.classes=null data.image_size=16 scenario.base=2 scenario.increment=2 scenario.order=0 "
    "model.width=16 train.batch_size=8"
)
SMALL_KERNELS = "--no-compile --losses supcon --rows 16 --widths 8 --seconds 0"
ONWARD = "-c", "from onward.tools.cli import main; main()"  # `pip install --target` puts no script on the path


class Stage:
    """A Python command that runs in the background and leaves its figures in `result`."""

    def __init__(self, name: str, arguments: Sequence[str], result: Path, output: Path) -> None:
        self.name, self.result, self.output = name, result, output
        self.command, self.started = [sys.executable, *arguments], time.monotonic()
        environment = os.environ | {"PYTHONUNBUFFERED": "1"} | ({"OMP_NUM_THREADS": "1"} if name == "tests" else {})
        with output.open("w") as file:
            self.process = subprocess.Popen(self.command, stdout=file, stderr=subprocess.STDOUT, env=environment)

    def finish(self, deadline: float) -> Figures:
        try:
            status = "failed" if self.process.wait(max(0, deadline - time.monotonic())) else "passed"
        except subprocess.TimeoutExpired:
            status = "out of time"
            self.stop()
        outcome: Figures = {"status": status, "seconds": round(time.monotonic() - self.started)}
        if self.result.exists():
            outcome |= read_tests(self.result) if self.result.suffix == ".xml" else json.loads(self.result.read_text())
        return outcome

    def stop(self) -> None:
        if self.process.poll() is None:
            root = psutil.Process(self.process.pid)
            for process in [root, *root.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self.process.wait()


def gpu_tests(result: Path) -> list[str]:
    options = ["-m", "gpu", "-v", "--dist=worksteal", f"--numprocesses={max(1, min(8, cores() // 2))}"]
    return ["-m", "pytest", *options, f"--junitxml={result}"]


def read_tests(path: Path) -> Figures:
    outcomes: dict[str, list[str]] = {"passed": [], "skipped": [], "failed": []}
    for case in ElementTree.parse(path).iter("testcase"):
        tags = {child.tag for child in case}
        outcome = "failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"
        outcomes[outcome].append(f"{case.get('classname')}::{case.get('name')}")
    return {"passed": len(outcomes["passed"]), "skipped": len(outcomes["skipped"]), "failed": outcomes["failed"]}


class Check:
    def __init__(self, out: Path, scratch: Path, rehearse: bool) -> None:
        self.out, self.scratch, self.rehearse = out, scratch, rehearse
        self.started = time.monotonic()
        self.stages: list[Stage] = []
        self.report: Figures = {"machine": machine(), "rehearsal": rehearse, "stages": {}}
        (out / "gpu-check.log").write_text("")
        self.log(one_line(self.report["machine"]))

    def run(self) -> None:
        lock = self.scratch / "gpu.lock"
        words = " ".join(f"{recipe} {SMALL_RECIPE}" if self.rehearse else recipe for recipe in RECIPES).split()
        options = "--seconds 0 --against tuned" if self.rehearse else "--seconds 2"
        try:
            with FileLock(lock):
                training = self.bench("training", [*words, *options.split(), f"--timeout={READY_BY}", f"--lock={lock}"])
                self.finish(self.tests(), READY_BY)
            self.finish(training, TRAINING_BY)
            kernels = SMALL_KERNELS if self.rehearse else KERNELS
            self.finish(self.bench("kernels", ["kernels", *kernels.split()]), KERNELS_BY)
            if torch.cuda.device_count() > 1:
                self.scaling(torch.cuda.device_count())
        finally:
            for stage in self.stages:
                stage.stop()

    def scaling(self, cards: int) -> None:
        """The ranks' joint trial, and then one recipe of the training benchmark again, on all cards."""
        launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={cards}"]
        trial = [*launcher, "-m", "onward.workflows.trials", JOINT, "bf16"]
        self.finish(self.start("collectives", trial, self.scratch / "collectives.json"), COLLECTIVES_BY)
        result = self.scratch / "scaling.json"
        bench = [*launcher, "--no-python", sys.executable, *ONWARD, "bench", RECIPES[-1], "--against=none"]
        self.finish(self.start("scaling", [*bench, f"--json={result}"], result), SCALING_BY)

    def tests(self) -> Stage:
        result = self.scratch / "tests.xml"
        return self.start("tests", gpu_tests(result), result)

    def bench(self, name: str, arguments: Sequence[str]) -> Stage:
        result = self.scratch / f"{name}.json"
        return self.start(name, [*ONWARD, "bench", *arguments, f"--json={result}"], result)

    def start(self, name: str, arguments: Sequence[str], result: Path) -> Stage:
        self.log(f"Starting the stage '{name}'")
        self.stages.append(Stage(name, arguments, result, result.with_suffix(".log")))
        return self.stages[-1]

    def finish(self, stage: Stage, by_seconds: float) -> None:
        outcome = self.report["stages"][stage.name] = stage.finish(self.started + by_seconds)
        self.log(f"\n$ {shlex.join(stage.command)}\n{stage.output.read_text(errors='replace')}")
        write_json(self.out / "gpu-check.json", self.report)
        self.log(f"{stage.name}: {outcome['status']} after {outcome['seconds']} s")

    def log(self, text: str) -> None:
        print(text, flush=True)
        with (self.out / "gpu-check.log").open("a") as file:
            print(text, file=file)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="make gpu-check", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check"), help="the folder for the two files")
    parser.add_argument("--rehearse", action="store_true", help="run the stages at a small size, which needs no GPU")
    args = parser.parse_args(argv)
    if not (args.rehearse or torch.cuda.is_available()):
        raise UserError("PyTorch finds no GPU here. To try the stages without one: make gpu-check ARGS=--rehearse")
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot make the folder {args.out}: {error.strerror}. Give another with --out.") from None
    with tempfile.TemporaryDirectory() as scratch:
        check = Check(args.out, Path(scratch), args.rehearse)
        check.run()
    statuses = {name: outcome["status"] for name, outcome in check.report["stages"].items()}
    check.log(f"\n{one_line(statuses)}. The log and the JSON file are in {args.out}")
    if set(statuses.values()) != {"passed"}:
        raise SystemExit(1)


if __name__ == "__main__":
    with exit_on_user_error():
        main()
