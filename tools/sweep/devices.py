"""Where a sweep's jobs run, and how many at once."""

import os
from dataclasses import dataclass

import joblib
import psutil
import torch
from torch._inductor import config as inductor_config

from .forks import in_a_fork

SMALL_RUNS_PER_GPU = 3
HOST_BYTES_PER_RUN = 3 << 30


@dataclass
class Device:
    gpu: str | None  # as CUDA_VISIBLE_DEVICES names it
    places: int
    threads: int  # for each job
    taken: int = 0

    def __str__(self) -> str:
        return "the CPU" if self.gpu is None else f"GPU {self.gpu}"

    def enter(self) -> None:
        """Confine this process to the device and to its share of the cores."""
        if self.gpu is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = self.gpu
        for variable in "OMP_NUM_THREADS", "LOKY_MAX_CPU_COUNT":  # the second limits the decoding of images
            os.environ[variable] = str(self.threads)
        torch.set_num_threads(self.threads)
        if "TORCHINDUCTOR_COMPILE_THREADS" not in os.environ:  # each run would start a worker for every core
            inductor_config.compile_threads = self.threads


def visible_gpus() -> list[str]:
    count = in_a_fork(torch.cuda.device_count)  # which may start CUDA
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in listed.split(",")][:count] if listed else [str(index) for index in range(count)]


def open_devices(runs: int, per_device: int | None) -> list[Device]:
    """Threads go by all of the sweep's `runs`, finished ones too: on a CPU their number decides the last bits."""
    cores, gpus = joblib.cpu_count(), visible_gpus()
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    threads = int(chosen) if chosen.isdecimal() else 0
    fitting = min(cores // max(1, threads), psutil.virtual_memory().total // HOST_BYTES_PER_RUN)
    places = per_device or (SMALL_RUNS_PER_GPU if gpus else max(1, fitting))
    threads = threads or max(1, cores // min(runs, places * max(1, len(gpus))))
    return [Device(gpu, places, threads) for gpu in gpus] or [Device(None, places, threads)]
