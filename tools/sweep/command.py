"""What `onward sweep` does, from checking its runs to clearing up after them."""

import argparse
import importlib
import os
import shlex
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

from ...data.text import bullets
from ...errors import UserError
from ...runtime.candidates import INTERLEAVED, accepted_on
from ...runtime.hardware import Hardware
from ...runtime.progress import log, show_messages
from ...runtime.signals import Stopped
from ...workflows.train import names_code_digest
from ...workflows.trials import try_candidates
from .devices import open_devices
from .forks import in_a_fork
from .grid import Run, read_runs
from .plan import Job, Status, check, first_task_folder, plan_jobs
from .scheduler import Scheduler
from .slurm import Cluster

# Each run would import these for itself, as late as it can.
SLOW_IMPORTS = "torch._dynamo", "sklearn.cluster", "sklearn.datasets"


def sweep(args: argparse.Namespace) -> None:
    show_messages()
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise UserError("a sweep starts its own processes, one for each run: start it without a launcher")
    folder, runs = read_runs(args.names, args.overrides, args.grid, args.seeds, args.out)
    if not names_code_digest(args.overrides):
        runs = [replace(run, recipe=run.recipe.model_copy(update={"code_digest": run.code})) for run in runs]
    if (folder / "summary.json").exists() or folder.is_file():
        raise UserError(f"{folder} is a file or a single run's folder: choose another --out")
    cluster = Cluster(folder, args.sbatch, args.per_device) if args.slurm else None
    for module in SLOW_IMPORTS:
        importlib.import_module(module)
    log.info("Checking %d run(s)", len(runs))
    found = check(runs)
    jobs = plan_jobs(folder, runs, found, sharing=not args.no_sharing)
    describe(folder, runs, found, jobs, each=args.dry_run)
    if args.dry_run:
        return
    if cluster and jobs:
        cluster.submit(jobs)
        return
    interleaves = len(jobs) > 1 and in_a_fork(lambda: hold_trials(runs[0]))  # now, while no run shares the card
    failed = train(jobs, len(runs), args.per_device, interleaves) if jobs else []
    for path in {first_task_folder(folder, status) for status in found} - {job.first_task for job in failed}:
        shutil.rmtree(path, ignore_errors=True)
    if failed:
        names = bullets(job.name for job in failed)
        log.info("%d of %d run(s) failed. The same command tries them again:%s", len(failed), len(runs), names)
        raise SystemExit(1)
    log.info("All runs have finished. For their table: onward report %s", shlex.quote(str(folder)))


def describe(folder: Path, runs: list[Run], found: list[Status], jobs: list[Job], each: bool) -> None:
    shared = {job.name: job.first_task.name for job in jobs if job.is_run and job.first_task}
    if each:
        for run, status in zip(runs, found, strict=True):
            sharing = f"  (first task {shared[run.name]})" if run.name in shared else ""
            log.info("%-10s  %s%s", status.state, run.name, sharing)
    states = ", ".join(f"{count} {state}" for state, count in Counter(status.state for status in found).items())
    sharing = f" {len(shared)} of them start from {len(set(shared.values()))} shared first task(s)." if shared else ""
    log.info("%d run(s) in %s: %s.%s", len(runs), folder, states, sharing)


def hold_trials(run: Run) -> bool:
    """Returns whether runs that take turns have proved themselves on this machine's card."""
    hardware = Hardware(run.recipe.train)
    try_candidates(hardware, for_sweep=True)
    return INTERLEAVED in accepted_on(hardware.card)


def train(jobs: list[Job], runs: int, per_device: int | None, interleaves: bool) -> list[Job]:
    devices = open_devices(runs, per_device)
    places = ", ".join(f"{device.places} on {device}" for device in devices)
    log.info("At once, up to %s, with %d thread(s) each. Logs: %s", places, devices[0].threads, jobs[0].log.parent)
    try:
        return Scheduler(jobs, devices, per_device, interleaves).run()
    except Stopped:
        log.info("Stopped. The same command goes on from here.")
        raise
