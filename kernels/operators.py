"""What the losses share: their registration as `torch.ops.onward`, the choice of backend, and input checks."""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

BACKENDS = {"cpu": "cpu", "cuda": "triton"}  # device type -> suffix of the modules that serve it
NORM_FLOOR = 1e-12  # as in torch.nn.functional.normalize

_library = torch.library.Library("onward", "FRAGMENT")
_import = functools.cache(importlib.import_module)


def backend(loss: str, tensor: Tensor) -> ModuleType:
    """Imported on first use, so that Triton and numba load only where they run."""
    return _import(f"{__package__}.{loss}_{BACKENDS[tensor.device.type]}")


def define(
    name: str,
    compute: Callable[..., Any],
    fake: Callable[..., Any],
    gradients: Callable[..., tuple[Tensor | None, ...]] | None = None,
    *,
    saves_input: bool = False,
) -> Callable[..., Any]:
    """Register `compute` as an operator, at a lower cost per call than `torch.library.custom_op`.

    A loss returns `(loss, saved)`. Then `gradients(upstream, saved)` returns the gradients of its leading arguments;
    with `saves_input` it also gets the first argument.
    """

    def on_gpu(first: Tensor, *others: Any) -> Any:
        with torch.cuda.device(first.get_device()):  # Triton launches on the current device, not on the tensor's
            return compute(first, *others)

    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.mark_non_differentiable(output[1])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(output[1], *inputs[:saves_input])

    def backward(ctx: Any, upstream: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("onward.kernels has no second derivatives: differentiate it with create_graph=False")
        leading = gradients(upstream, *ctx.saved_tensors) if gradients and upstream is not None else ()
        return leading + (None,) * (len(ctx.needs_input_grad) - len(leading))

    _library.define(name + torch.library.infer_schema(compute, mutates_args=()), tags=torch.Tag.pt2_compliant_tag)
    _library.impl(name, compute, "CPU")
    _library.impl(name, on_gpu, "CUDA")
    operator = getattr(torch.ops.onward, name).default
    torch.library.register_fake(operator, fake, lib=_library)
    if gradients:
        torch.library.register_autograd(operator, backward, setup_context=save, lib=_library)
    return operator


def working_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def wants_gradient(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def constant(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.requires_grad else tensor


def check_inputs(axes: tuple[str, ...], **inputs: Tensor) -> None:
    """The inputs must be floating-point tensors with these axes, alike in shape and device."""
    first_name, first = next(iter(inputs.items()))
    for name, tensor in inputs.items():
        if tensor.ndim != len(axes) or tensor.numel() == 0:
            raise ValueError(f"{name} must have the shape ({', '.join(axes)}), none 0, not {tuple(tensor.shape)}")
        if tensor.shape != first.shape:
            raise ValueError(
                f"{first_name} and {name} must have the same shape, not {tuple(first.shape)} and {tuple(tensor.shape)}"
            )
        if tensor.device != first.device:
            raise ValueError(f"{first_name} and {name} must be on one device, not {first.device} and {tensor.device}")
        if not tensor.dtype.is_floating_point or (tensor.dtype == torch.float64 and tensor.is_cuda):
            raise TypeError(f"{name} must be float32, bfloat16 or float16 (or float64 on a CPU), not {tensor.dtype}")


def ceil_div(total: int, step: int) -> int:
    """Triton has this and the next too, but its versions cost microseconds a call outside a kernel."""
    return -(-total // step)


def next_power_of_2(number: int) -> int:
    return 1 << (number - 1).bit_length()
