"""Every view of a batch, on the device that holds the pool."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import columns, cpu
from .mixing import mix_images
from .pool import Pool
from .view import View

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def render(
    pool: Pool,
    rows: Tensor,
    parameters: Tensor,
    views: Sequence[View],
    *,
    size: int,
    mean: Sequence[float],
    std: Sequence[float],
    dtype: torch.dtype,
) -> Tensor:
    """The normalised views of images `rows`: (views * images, 3, size, size), channels_last, view 0's first.

    `parameters` is what `draw` gave for these images, `views` and `size`, moved to the pool's device. On CUDA the work
    is queued on the current stream, with no synchronisation and no copy from the host.
    """
    _check(pool, rows, parameters, len(views))
    if dtype not in _DTYPES:
        raise ValueError(f"dtype must be float32, bfloat16 or float16, not {dtype}")
    if len(rows) % 2 and any(view.mixes for view in views):
        raise ValueError(f"mixup and CutMix pair neighbouring images, so they need an even number, not {len(rows)}")
    if size < 1:
        raise ValueError(f"size must be at least 1, not {size}")
    if len(mean) != 3 or len(std) != 3 or min(std) <= 0:
        raise ValueError(f"mean and std must be three numbers each, with std above 0, not {mean} and {std}")
    gains = [1 / (255 * float(spread)) for spread in std]
    biases = [-float(centre) / float(spread) for centre, spread in zip(mean, std, strict=True)]
    affine = (*gains, *biases)

    device = pool.pixels.device
    shape = (len(views) * rows.shape[0], size, size, 3)
    rows, parameters = rows.contiguous(), parameters.contiguous()
    if pool.pixels.is_cuda:
        from . import gpu  # imports Triton, which only CUDA builds of torch bring

        out = torch.empty(shape, dtype=dtype, device=device)
        with torch.cuda.device(device):
            gpu.render_into(out, pool, rows, parameters, affine, views)
    elif pool.pixels.is_cpu:
        out = torch.empty(shape, dtype=torch.float32, device=device)  # numba has no 16-bit floats
        cpu.render_into(out, pool, rows, parameters, affine, views)
        out = out.to(dtype)
    elif pool.pixels.is_meta:
        out = torch.empty(shape, dtype=dtype, device=device)
    else:
        raise ValueError(f"the pool must be on a CUDA device or the CPU, not on {device}")
    for index, view in enumerate(views):
        if view.mixes:
            mix_images(out.unflatten(0, (len(views), len(rows)))[index], parameters[:, index])
    return out.permute(0, 3, 1, 2)


def _check(pool: Pool, rows: Tensor, parameters: Tensor, view_count: int) -> None:
    """The kernels index raw memory, so they must get exactly the layout that they assume."""
    device, images, batch = pool.pixels.device, pool.offsets.numel(), rows.numel()
    for name, tensor, dtype, shape in (
        ("pool.pixels", pool.pixels, torch.uint8, (pool.pixels.numel(),)),
        ("pool.offsets", pool.offsets, torch.int64, (images,)),
        ("pool.sizes", pool.sizes, torch.int32, (images, 2)),
        ("rows", rows, torch.int64, (batch,)),
        ("parameters", parameters, torch.float32, (batch, view_count, columns.COUNT)),
    ):
        if tensor.dtype != dtype or tensor.shape != shape or tensor.device != device:
            found = f"{tensor.dtype} {tuple(tensor.shape)} on {tensor.device}"
            raise ValueError(f"{name} must be {dtype} {shape} on {device}, not {found}")
    if not (pool.pixels.is_contiguous() and pool.offsets.is_contiguous() and pool.sizes.is_contiguous()):
        raise ValueError("the pool's tensors must be contiguous")
