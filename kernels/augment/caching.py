"""Keeps compiled code from outliving its source."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba import njit

# numba's disk cache watches only the file of the cached function, and Triton's misses a module's constants.
SOURCES = "columns.py", "formulas.py", "cpu_steps.py"
SOURCES_DIGEST = hashlib.blake2b(
    b"".join(Path(__file__).with_name(name).read_bytes() for name in SOURCES), digest_size=4
).hexdigest()


def compiled_to_disk(function: Callable[..., None]) -> Any:
    function.__qualname__ += f"_{SOURCES_DIGEST}"  # names the cache's files
    return njit(function, cache=True, nogil=True, error_model="numpy")
