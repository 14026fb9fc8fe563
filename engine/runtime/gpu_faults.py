"""Errors that mean a GPU had no room for this process. Only PyTorch's allocator has a class for them."""

import re

import torch

# From a new context, a kernel's launch, Triton, cuBLAS and cuDNN. Inductor quotes the error that it has met.
NO_MEMORY = re.compile(r"CUDA.*out of memory|OutOfMemoryError|_ALLOC_FAILED|_ALLOCATION_FAILED|CUBLAS_STATUS_NOT_INIT")
TAKEN = "busy or unavailable"  # a GPU in exclusive mode takes one process


def is_out_of_gpu_memory(error: BaseException | None) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and bool(NO_MEMORY.search(str(error)))
    )


def is_gpu_taken(error: BaseException) -> bool:
    return TAKEN in str(error)
