"""Jobs on this machine's devices, each in a process and with a log of its own."""

import fcntl
import os
import signal
import sys
import time
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import BinaryIO

from ...data.scenario import open_datasets, plan_tasks
from ...errors import UserError, exit_on_user_error
from ...loading.recipes import present_code, validate
from ...runtime.busy_cores import sharing_busy_cores
from ...runtime.gpu_faults import is_gpu_taken, is_out_of_gpu_memory
from ...runtime.progress import log, show_messages
from ...storage.run_folder import RunFolder
from ...workflows.first_task import FirstTask
from ...workflows.train import explained_memory_errors, train_resolved
from .devices import Device
from .forks import Forks
from .plan import Job

USER_ERROR, GPU_OUT_OF_MEMORY, GPU_TAKEN = 2, 3, 4  # exit statuses
EXPLAINED = USER_ERROR, GPU_OUT_OF_MEMORY, GPU_TAKEN
RETRY_S = 1
LAST_WORDS_BYTES = 8000


def work(job: Job, device: Device, output: BinaryIO) -> None:
    for stream in 1, 2:
        os.dup2(output.fileno(), stream)
    print(f"--- {time.strftime('%F %T')}: {job.name} on {device}", flush=True)
    device.enter()
    with exit_on_user_error():
        recipe, first_task = validate(job.recipe), FirstTask(job.first_task) if job.first_task else None
        if present_code(recipe) != job.code:  # or it would be averaged with the runs of the earlier code
            raise UserError("your code was edited after the sweep began: undo that, or sweep into another --out")
        try:
            if job.is_run:
                train_resolved(recipe, first_task, job.data)
            elif first_task:
                show_messages()
                with explained_memory_errors(), sharing_busy_cores():
                    first_task.train(recipe, plan_tasks(recipe, open_datasets(recipe)))
        except UserError as error:
            if is_out_of_gpu_memory(error.__cause__):
                print(f"onward: {error}", flush=True)
                sys.exit(GPU_OUT_OF_MEMORY)
            raise
        except RuntimeError as error:
            if is_gpu_taken(error):
                print(f"onward: {device} is in exclusive mode, and another process has it", flush=True)
                sys.exit(GPU_TAKEN)
            raise


@dataclass(frozen=True)
class Started:
    job: Job
    device: Device
    places: int
    process: BaseProcess
    at: float


class Scheduler:
    def __init__(self, jobs: list[Job], devices: list[Device], large_runs_share: bool) -> None:
        self.waiting, self.devices, self.runs = list(jobs), devices, sum(job.is_run for job in jobs)
        self.alone = {job.name for job in jobs if not (job.is_small or large_runs_share)}
        self.running: list[Started] = []
        self.elsewhere: set[str] = set()
        self.ended, self.failed = 0, list[Job]()
        self.forks = Forks()

    def run(self) -> list[Job]:
        """Returns the runs that failed."""
        with self.forks:
            while self.waiting or self.running:
                self.start_what_fits()
                ended = wait([started.process.sentinel for started in self.running], RETRY_S)
                for started in [s for s in self.running if s.process.sentinel in ended or not s.process.is_alive()]:
                    self.end(started)
        return self.failed

    def start_what_fits(self) -> None:
        first_tasks = [job for job in (*self.waiting, *(s.job for s in self.running)) if not job.is_run]
        for job in list(self.waiting):
            device = min(self.devices, key=lambda device: device.taken)
            if device.taken == device.places:
                return
            places = device.places if job.name in self.alone and device.gpu is not None else 1
            if device.taken + places <= device.places and not any(map(job.waits_for, first_tasks)):
                self.start(job, device, places)

    def start(self, job: Job, device: Device, places: int) -> None:
        try:
            job.log.parent.mkdir(parents=True, exist_ok=True)
            with job.log.open("ab") as output:
                # The child inherits the lock with its output, so a job is taken for as long as its process lives.
                fcntl.flock(output, fcntl.LOCK_EX | fcntl.LOCK_NB)
                process = self.forks.start(partial(work, job, device, output))
        except BlockingIOError:
            if job.name not in self.elsewhere:
                log.info("Another process is at work on %s; it is looked at again afterwards.", job.name)
            self.elsewhere.add(job.name)
            return
        except OSError as error:
            raise UserError(f"cannot start {job.name} with its log in {job.log}: {error.strerror}") from None
        self.waiting.remove(job)
        self.running.append(Started(job, device, places, process, time.monotonic()))
        device.taken += places
        log.info("Started %s on %s", job.name, device)

    def end(self, started: Started) -> None:
        started.process.join()
        job, status = started.job, started.process.exitcode
        self.running.remove(started)
        started.device.taken -= started.places
        if status in (GPU_OUT_OF_MEMORY, GPU_TAKEN) and started.places < started.device.places:
            cause = "found a GPU that cannot be shared" if status == GPU_TAKEN else "ran out of memory"
            log.info("%s %s, and will go on with a GPU to itself.", job.name, cause)
            self.waiting.insert(0, job)
            self.alone |= {other.name for other in self.waiting} if status == GPU_TAKEN else {job.name}
            return
        self.ended += job.is_run
        count = f"[{self.ended}/{self.runs}] " if job.is_run else ""
        if status:
            # A failed first task fails no run: each goes on from its last checkpoint, and meets the fault or does not.
            self.failed += [job] * job.is_run
            log.info("%sFAILED %s: %s\n    Its log is %s", count, job.name, cause_of_failure(job, status), job.log)
        else:
            took = timedelta(seconds=round(time.monotonic() - started.at))
            log.info("%sFinished %s in %s%s", count, job.name, took, scores_of(job) if job.is_run else "")


def scores_of(job: Job) -> str:
    return ": AIA {aia:.2f}, LA {last:.2f}".format(**RunFolder(job.recipe["out"]).summary())


def cause_of_failure(job: Job, status: int) -> str:
    if status < 0:
        return f"ended by a signal ({signal.strsignal(-status)})"
    with job.log.open("rb") as file:
        file.seek(max(0, job.log.stat().st_size - LAST_WORDS_BYTES))
        end = file.read().decode(errors="replace").strip()
    before_cause = "\nonward: " if status in EXPLAINED else "\n"  # else a traceback's last line
    return end.rpartition(before_cause)[2]
