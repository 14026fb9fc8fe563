"""What a sweep's child process does: one job, or several that take turns."""

import os
import sys
import time
import traceback
from collections.abc import MutableSequence, Sequence
from functools import partial
from typing import BinaryIO

from ...data.scenario import open_datasets, plan_tasks
from ...errors import UserError, exit_on_user_error
from ...loading.recipes import present_code, validate
from ...runtime.busy_cores import sharing_busy_cores
from ...runtime.gpu_faults import is_gpu_taken, is_out_of_gpu_memory
from ...runtime.progress import show_messages
from ...runtime.signals import StopSignals
from ...runtime.turns import in_turns
from ...workflows.first_task import FirstTask
from ...workflows.train import explained_memory_errors, train_resolved
from .devices import Device
from .plan import Job

FAULT, USER_ERROR, GPU_OUT_OF_MEMORY, GPU_TAKEN = 1, 2, 3, 4  # exit statuses


def work_alone(job: Job, device: Device, output: BinaryIO) -> None:
    print_to(output)
    device.enter()
    work(job, device)


def work_in_turns(
    jobs: Sequence[Job], device: Device, outputs: Sequence[BinaryIO], statuses: MutableSequence[int]
) -> None:
    """As each job ends, it enters the exit status that a process of its own would have had."""

    def take_part(index: int) -> None:
        try:
            work(jobs[index], device)
            statuses[index] = 0
        except SystemExit as ending:
            statuses[index] = int(ending.code or 0)
        except Exception:
            traceback.print_exc()

    device.enter()
    StopSignals.relay_to_threads()
    in_turns([partial(take_part, index) for index in range(len(jobs))], lambda index: print_to(outputs[index]))


def print_to(output: BinaryIO) -> None:
    for stream, number in (sys.stdout, 1), (sys.stderr, 2):
        stream.flush()
        os.dup2(output.fileno(), number)


def work(job: Job, device: Device) -> None:
    print(f"--- {time.strftime('%F %T')}: {job.name} on {device}", flush=True)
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
