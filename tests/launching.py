"""Ranks as forks of one server, which pays for the imports once. They get the environment that a launcher gives."""

import gc
import multiprocessing
import os
import socket
import sys
from contextlib import contextmanager

import torch

import onward
import tiny

EXHAUSTIVE = bool(os.environ.get("ONWARD_EXHAUSTIVE"))
PATIENCE_S = 280
LOOPBACK = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["onward.workflows.train", "sklearn.cluster", "torch._dynamo", "deepspeed", "pytest"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def environment(engine, rank, count, port):
    if count == 1 and engine == "ddp":
        return {}
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    zero = {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_ZERO_STAGE": engine[-1]}
    store = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "TORCHELASTIC_USE_AGENT_STORE": True}
    return place | store | (zero if engine != "ddp" else {})


def be_rank(variables, log, function, arguments):
    gc.freeze()  # or each phase's collection would walk through every imported module
    os.environ.update(LOOPBACK | {k: str(v) for k, v in variables.items()})
    torch.set_num_threads(1)
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # with more ranks than cores, gloo's threads spin
    with log.open("w") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
        os.dup2(file.fileno(), sys.stderr.fileno())
    function(*arguments)


class Launch:
    def __init__(self, folder, engine, count, function, arguments):
        self.store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        port = self.store.port
        self.logs = [folder / f"{port}-rank{rank}.log" for rank in range(count)]
        self.processes = [
            FORKS.Process(target=be_rank, args=(environment(engine, rank, count, port), log, function, arguments))
            for rank, log in enumerate(self.logs)
        ]

    def wait(self):
        for process in self.processes:
            process.join(PATIENCE_S)
        return [process.exitcode for process in self.processes]

    def outputs(self):
        return [log.read_text() for log in self.logs]


@contextmanager
def started(folder, engine, count, function, *arguments):
    launch = Launch(folder, engine, count, function, arguments)
    for process in launch.processes:
        process.start()
    try:
        yield launch
    finally:
        for process in launch.processes:
            process.kill()
            process.join()


def launched(folder, engine, count, function, *arguments, status=0):
    """Call `function` on `count` ranks that must all exit with `status`. Returns what each has printed."""
    with started(folder, engine, count, function, *arguments) as launch:
        assert launch.wait() == [status] * count, "\n".join(launch.outputs())
    return launch.outputs()


def train(name, root, out, more=None):
    return onward.train(name, tiny.overrides(name, root, out, more))
