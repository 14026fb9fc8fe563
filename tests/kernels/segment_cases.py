"""Inputs of the segments' sums, and the Triton backend called on any device. The interpreter's process imports this."""

import torch

FORMS = {"moments": 1, "gradient": 2, "masked gradient": 4}  # how many arguments each takes


def arguments(form, shape, dtype, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    maps = [(torch.randn(shape, generator=generator) + 0.5).to(device, dtype) for _ in range(2)]
    # Multiples of a quarter, so that no rounding can move a value across the ReLU's edge.
    coefficients = [(torch.randint(-8, 8, shape[::2], generator=generator) / 4).to(device) for _ in range(2)]
    return [*maps, *coefficients][: FORMS[form]] + [None] * (4 - FORMS[form])


def in_triton(*arguments):
    from onward.kernels import segments_triton

    return segments_triton.part_sums(*arguments)
