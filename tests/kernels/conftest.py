"""Two ways to check Triton kernels without a GPU: run them in the interpreter, and compile them ahead of time."""

import multiprocessing
import pickle
import re
import subprocess
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace
from typing import NamedTuple

import pytest
from interpreter_process import call_pickled, switch_interpreter_on

# The most that one block may ask for.
SHARED_MEMORY_BYTES = {75: 64 * 1024, 80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024, 120: 99 * 1024}


@pytest.fixture(scope="session")
def interpret():
    """`interpret(function, *args, **kwargs)` calls a module-level function where Triton kernels run on CPU tensors.

    Triton reads its switch on import, and Inductor needs it off, so the call is made in a second process, started
    once. Arguments, the result and any exception travel by pickle. `tl.dot` is wrong on bf16 there.
    """
    pytest.importorskip("triton")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), switch_interpreter_on) as process:

        def call(function, *args, **kwargs):
            # Plain pickle copies tensors, where multiprocessing's own would move them to shared memory.
            return pickle.loads(process.submit(call_pickled, pickle.dumps((function, args, kwargs))).result())

        yield call


class Binary(NamedTuple):
    name: str
    ptx: str
    shared_bytes: int
    registers: int
    spilled_bytes: int


def _describe(kernel, folder):
    from triton import knobs

    cubin = folder / "kernel.cubin"
    cubin.write_bytes(kernel.asm["cubin"])
    usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin], text=True)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return Binary(kernel.name, kernel.asm["ptx"], kernel.metadata.shared, int(registers), int(stack))


@pytest.fixture
def compile_for(monkeypatch, tmp_path):
    """`compile_for(90, function, *args, **kwargs)` returns a `Binary` for each kernel that the function launches.

    Nothing runs, so pass CPU or meta tensors. Each kernel is specialised on its arguments as in a real launch, and
    must fit in the shared memory of the architecture.
    """
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    def call(architecture, function, *args, **kwargs):
        kernels = []
        run = triton.JITFunction.run
        driver = SimpleNamespace(
            get_current_device=lambda: f"sm_{architecture}",  # keys Triton's cache of compiled kernels
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        )

        def compile_only(self, *args, **kwargs):
            kernels.append(run(self, *args, **kwargs | {"warmup": True}))

        with monkeypatch.context() as patch:
            patch.setattr(triton.runtime.driver, "_active", driver)
            patch.setattr(triton.JITFunction, "run", compile_only)
            function(*args, **kwargs)
        binaries = [_describe(kernel, tmp_path) for kernel in kernels]
        assert binaries, "no kernel was launched"
        for binary in binaries:
            assert binary.shared_bytes <= SHARED_MEMORY_BYTES[architecture], binary.name
        return binaries

    call.shared_bytes = SHARED_MEMORY_BYTES
    return call
