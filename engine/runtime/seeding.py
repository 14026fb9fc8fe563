"""Seeds for the global generators, so that what a method draws is the same on all ranks and after a resume."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_of(*key: int) -> int:
    return int(np.random.SeedSequence(key).generate_state(1)[0])


def seed_torch(seed: int) -> None:
    """Cheap enough for every step."""
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.default_generators[torch.cuda.current_device()].manual_seed(seed)


@contextmanager
def seeded(*key: int) -> Iterator[None]:
    """Seed PyTorch's, NumPy's and Python's generators within the block, and give the caller's back afterwards."""
    of_numpy, of_python, seed = np.random.get_state(), random.getstate(), seed_of(*key)
    with torch.random.fork_rng(devices=[torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
        seed_torch(seed)
        np.random.seed(seed)
        random.seed(seed)
        try:
            yield
        finally:
            np.random.set_state(of_numpy)
            random.setstate(of_python)
