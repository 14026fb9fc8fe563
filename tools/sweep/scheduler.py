"""Jobs on this machine's devices, each with a log of its own."""

import fcntl
import math
import signal
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any, BinaryIO

from ...errors import UserError
from ...runtime.progress import log
from ...storage.run_folder import RunFolder
from .devices import Device
from .forks import FORK, Forks
from .plan import Job
from .work import FAULT, GPU_OUT_OF_MEMORY, GPU_TAKEN, USER_ERROR, work_alone, work_in_turns

EXPLAINED = USER_ERROR, GPU_OUT_OF_MEMORY, GPU_TAKEN
RETRY_S = 1
LAST_WORDS_BYTES = 8000
MOST_IN_TURNS = 8


@dataclass(frozen=True)
class Started:
    jobs: list[Job]
    device: Device
    places: int
    process: BaseProcess
    statuses: Sequence[int]  # of jobs that take turns
    at: float


class Scheduler:
    def __init__(self, jobs: list[Job], devices: list[Device], per_device: int | None, interleaves: bool) -> None:
        """`interleaves` says whether runs that take turns have proved themselves on these devices."""
        self.waiting, self.devices, self.runs = list(jobs), devices, sum(job.is_run for job in jobs)
        self.alone = {job.name for job in jobs if not (job.is_small or per_device)}
        self.taking_turns = {job.name for job in jobs if job.may_take_turns(interleaves)}
        self.most_in_turns = min(per_device or MOST_IN_TURNS, MOST_IN_TURNS)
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
        unfinished = [*self.waiting, *(job for started in self.running for job in started.jobs)]
        first_tasks = [job for job in unfinished if not job.is_run]
        ready = [job for job in self.waiting if not any(map(job.waits_for, first_tasks))]
        while ready:
            device = min(self.devices, key=lambda device: device.taken)
            if device.taken == device.places:
                return
            jobs = self.company_of_first(ready)
            needs_all = len(jobs) > 1 or (jobs[0].name in self.alone and device.gpu is not None)
            places = device.places if needs_all else 1
            if device.taken + places <= device.places:
                self.start(jobs, device, places)
            ready = [job for job in ready if job not in jobs]

    def company_of_first(self, ready: list[Job]) -> list[Job]:
        """The first job, and those that are to take turns with it. The free devices get equal shares."""
        sharing = self.taking_turns - self.alone
        if ready[0].name not in sharing:
            return ready[:1]
        alike = [job for job in ready if job.name in sharing and job.process_settings == ready[0].process_settings]
        free = max(1, sum(not device.taken for device in self.devices))
        return alike[: min(self.most_in_turns, math.ceil(len(alike) / free))]

    def start(self, wanted: list[Job], device: Device, places: int) -> None:
        with ExitStack() as files:
            claimed = [(job, output) for job in wanted if (output := self.claim(job, files))]
            if not claimed:
                return
            jobs, outputs = [job for job, _ in claimed], [output for _, output in claimed]
            statuses: Any = FORK.RawArray("i", [FAULT] * len(jobs)) if len(jobs) > 1 else ()
            together = partial(work_in_turns, jobs, device, outputs, statuses)
            try:
                process = self.forks.start(together if statuses else partial(work_alone, jobs[0], device, outputs[0]))
            except OSError as error:
                raise UserError(f"cannot start {jobs[0].name}: {error.strerror}") from None
        self.running.append(Started(jobs, device, places, process, statuses, time.monotonic()))
        device.taken += places
        for job in jobs:
            self.waiting.remove(job)
            log.info("Started %s on %s%s", job.name, device, ", taking turns" if statuses else "")

    def claim(self, job: Job, files: ExitStack) -> BinaryIO | None:
        """Its log. The child inherits the lock on that, so a job is taken for as long as its process lives."""
        try:
            job.log.parent.mkdir(parents=True, exist_ok=True)
            output = files.enter_context(job.log.open("ab"))
            fcntl.flock(output, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if job.name not in self.elsewhere:
                log.info("Another process is at work on %s; it is looked at again afterwards.", job.name)
            self.elsewhere.add(job.name)
            return None
        except OSError as error:
            raise UserError(f"cannot start {job.name} with its log in {job.log}: {error.strerror}") from None
        return output

    def end(self, started: Started) -> None:
        started.process.join()
        self.running.remove(started)
        started.device.taken -= started.places
        for job, status in zip(started.jobs, started.statuses or [started.process.exitcode or 0], strict=True):
            if started.statuses and status not in (0, USER_ERROR):  # the fault may have been another run's
                log.info("%s was cut short, and will go on in a process of its own.", job.name)
                self.taking_turns.discard(job.name)
                self.waiting.insert(0, job)
            elif status in (GPU_OUT_OF_MEMORY, GPU_TAKEN) and started.places < started.device.places:
                cause = "found a GPU that cannot be shared" if status == GPU_TAKEN else "ran out of memory"
                log.info("%s %s, and will go on with a GPU to itself.", job.name, cause)
                self.waiting.insert(0, job)
                self.alone |= {other.name for other in self.waiting} if status == GPU_TAKEN else {job.name}
            else:
                self.tell(job, status, time.monotonic() - started.at)

    def tell(self, job: Job, status: int, seconds: float) -> None:
        self.ended += job.is_run
        count = f"[{self.ended}/{self.runs}] " if job.is_run else ""
        if status:
            # A failed first task fails no run: each goes on from its last checkpoint, and meets the fault or does not.
            self.failed += [job] * job.is_run
            log.info("%sFAILED %s: %s\n    Its log is %s", count, job.name, cause_of_failure(job, status), job.log)
        else:
            took = timedelta(seconds=round(seconds))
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
