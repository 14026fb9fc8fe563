"""A sweep as Slurm jobs, through submitit. Each takes one GPU, and fills it as a sweep on one machine would."""

import re
import shlex
import shutil
import subprocess
import time
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ...data.dataset import digest
from ...errors import UserError
from ...runtime.progress import log, show_messages
from ...runtime.signals import Stopped, StopSignals
from .devices import SMALL_RUNS_PER_GPU, open_devices
from .plan import Job
from .scheduler import Scheduler

MINUTES = 24 * 60
CORES_PER_RUN, GB_PER_RUN = 4, 16
TIMES_OUT_OF_TIME = 20
WARNING_S = 120
# Options that stand in for one of the defaults. Slurm refuses some pairs, and adds others up.
REPLACING = {
    "gpus-per-node": {"gpus", "gres", "gpus-per-task"},
    "cpus-per-task": {"cpus-per-gpu"},
    "mem": {"mem-per-cpu", "mem-per-gpu"},
}
# In Slurm 22.05 and 23.02, srun does not inherit --cpus-per-task.
PASS_ON_CORES = '[ -z "$SLURM_CPUS_PER_TASK" ] || export SRUN_CPUS_PER_TASK="$SLURM_CPUS_PER_TASK"'
SET_BY_THE_SWEEP = {"job-name", "array", "dependency", "nodes", "ntasks", "signal", "output", "error"}


class Batch:
    """What one Slurm job does."""

    def __init__(self, jobs: list[Job], per_device: int | None) -> None:
        self.jobs, self.per_device = jobs, per_device
        self.scheduler: Scheduler | None = None

    def __call__(self) -> None:
        show_messages()
        try:
            with StopSignals().handled():
                devices = open_devices(len(self.jobs), len(self.jobs))
                self.scheduler = Scheduler(self.jobs, devices, self.per_device, interleaves=False)
                failed = self.scheduler.run()
        except Stopped:
            # Saved. To end now could pass for being done, so wait for Slurm to requeue or to kill the job.
            time.sleep(WARNING_S)
            raise
        if failed:
            raise SystemExit(1)

    def checkpoint(self) -> Any:
        """submitit calls this at a pre-emption or shortly before the time limit, and requeues what it returns."""
        from submitit.helpers import DelayedSubmission

        if self.scheduler:
            self.scheduler.forks.stop()
        return DelayedSubmission(Batch(self.jobs, self.per_device))


class Cluster:
    def __init__(self, folder: Path, sbatch: Sequence[str], per_device: int | None) -> None:
        self.folder, self.per_device = folder.resolve(), per_device
        self.options = dict(map(parse_option, sbatch))
        self.job_name = f"onward-{digest(str(self.folder))[:8]}"
        self.cancel = f"scancel --name {self.job_name}"
        minutes = str(self.options.pop("time", MINUTES))
        if not minutes.isdecimal() or int(minutes) <= WARNING_S / 60:
            raise UserError(f"--sbatch time={minutes} must be a number of minutes above 2, such as time={MINUTES}")
        self.minutes = int(minutes)
        if find_spec("submitit") is None:
            raise UserError("--slurm needs submitit: install it, or Onward's [slurm] extra")
        if re.search(r"[%\\\n'\"]", str(self.folder)):
            raise UserError(f"Slurm gives %, \\ and quotes in {self.folder} a meaning: choose another --out")
        if missing := [command for command in ("sbatch", "srun", "squeue") if not shutil.which(command)]:
            raise UserError(f"there is no `{missing[0]}` here: use --slurm on a cluster's login node")

    def batches(self, jobs: list[Job]) -> Iterator[list[Job]]:
        """Jobs that fill one GPU together. First tasks stay apart from runs, and ahead of them."""
        kinds: dict[tuple[bool, bool, bool], list[Job]] = {}
        awaited = {job.first_task for job in jobs if not job.is_run}
        for job in jobs:
            kinds.setdefault((job.is_run, job.first_task in awaited, job.is_small), []).append(job)
        for (_, _, small), alike in kinds.items():
            size = self.per_device or (SMALL_RUNS_PER_GPU if small else 1)
            alike.sort(key=lambda job: str(job.first_task))  # so that a batch waits for few others
            yield from (alike[start : start + size] for start in range(0, len(alike), size))

    def submit(self, jobs: list[Job]) -> None:
        import submitit

        self.require_empty_queue()
        trained_by: dict[Path | None, str] = {}
        for batch in self.batches(jobs):
            # `afterany`, because a run can go on from a first task that failed, and would else be queued for ever.
            awaited = sorted({trained_by[job.first_task] for job in batch if job.first_task in trained_by})
            executor = submitit.SlurmExecutor(self.folder / ".slurm", max_num_timeout=TIMES_OUT_OF_TIME)
            executor.update_parameters(
                job_name=self.job_name,
                time=self.minutes,
                signal_delay_s=WARNING_S,
                stderr_to_stdout=True,
                setup=[PASS_ON_CORES],
                dependency=":".join(["afterany", *awaited]) if awaited else None,
                additional_parameters=self.resources(batch),
            )
            try:
                job_id = executor.submit(Batch(batch, self.per_device)).job_id
            except submitit.core.utils.FailedJobError as error:
                raise UserError(f"Slurm refused a job: {error}\n`{self.cancel}` takes back any before it.") from None
            trained_by |= {job.first_task: job_id for job in batch if not job.is_run}
            log.info("Job %s: %s", job_id, "; ".join(job.name for job in batch))
        log.info("Submitted. `squeue --name %s` shows the jobs, and `%s` stops them.", self.job_name, self.cancel)
        log.info("Afterwards: onward report %s", shlex.quote(str(self.folder)))

    def resources(self, batch: list[Job]) -> dict[str, Any]:
        shares = len(batch) if batch[0].is_small else SMALL_RUNS_PER_GPU * len(batch)
        wanted = {"gpus-per-node": 1, "cpus-per-task": CORES_PER_RUN * shares, "mem": f"{GB_PER_RUN * shares}G"}
        defaults = {option: value for option, value in wanted.items() if not REPLACING[option] & self.options.keys()}
        return {"requeue": True, **defaults, **self.options}

    def require_empty_queue(self) -> None:
        command = ["squeue", "--noheader", "--format=%i", f"--name={self.job_name}"]
        queue = subprocess.run(command, capture_output=True, text=True, check=False)
        if queue.returncode:
            raise UserError(f"squeue failed, so this sweep may be queued already: {queue.stderr.strip()}")
        if queued := queue.stdout.split():
            raise UserError(f"Slurm still has {len(queued)} job(s) of this sweep: wait for them, or `{self.cancel}`")


def parse_option(typed: str) -> tuple[str, str | bool]:
    match = re.fullmatch(r"-*([a-z][a-z_-]*)(?:=(.+))?", typed)
    if not match:
        raise UserError(f"--sbatch takes an option of sbatch's on one line, such as partition=gpu, and not '{typed}'")
    if (option := match[1].replace("_", "-")) in SET_BY_THE_SWEEP:
        raise UserError(f"the sweep sets sbatch's --{option} itself: leave it out")
    return option, match[2] or True
