"""A method's model as PyTorch and ONNX run it, with nothing of Onward inside."""

import logging
import warnings

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from ..models.norm import Norm
from ..storage.models import TrainedModel, used_tensors


def keep_only(model: nn.Module, used: set[Tensor]) -> None:
    """Drop teachers, projectors and memories, which the program would otherwise carry along."""
    for module in model.modules():
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if tensor not in used:
                setattr(module, name, None)


@torch.no_grad()
def traced(model: TrainedModel, size: int) -> ExportedProgram:
    """For any number of images. The model is of no further use for training."""
    images = torch.zeros(2, 3, size, size)
    model.eval().requires_grad_(False)
    for layer in model.modules():
        if isinstance(layer, Norm):  # PyTorch's own BatchNorm takes any batch size, and runtimes know how to fuse it
            layer.folds = lambda: False  # type: ignore[method-assign]
    keep_only(model, used_tensors(model.method, images.device))
    # Strict, because only then does `len(images)` stay symbolic.
    program = torch.export.export(model, (images,), dynamic_shapes=[{0: Dim.DYNAMIC}], strict=True)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # PyTorch's, about its own code
        return program.run_decompositions({})  # takes out the regions that switch autocast off


def as_onnx(program: ExportedProgram, output_name: str) -> bytes:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        converted = torch.onnx.export(
            program, input_names=["images"], output_names=[output_name], dynamic_shapes=[{0: "batch"}], verbose=False
        )
    assert converted is not None
    return converted.model_proto.SerializeToString()
