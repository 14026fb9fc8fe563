"""A method's model as PyTorch and ONNX run it, with nothing of Onward inside."""

import logging
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ..errors import UserError
from ..methods.base import Method
from ..models.adapted import Adapted
from ..models.backbones import Backbone
from ..models.heads import ClassRows
from ..models.norm import Norm


def backbone_weights(backbone: Backbone) -> dict[str, Tensor]:
    """Under the network's own names, and with running statistics shaped as BatchNorm's where there is one set."""
    network = backbone.network if isinstance(backbone, Adapted) else backbone
    weights = network.state_dict()
    for name, layer in network.named_modules(remove_duplicate=False):
        if isinstance(layer, Norm):
            weights |= {key: statistics.squeeze(0) for key, statistics in layer.named_buffers(name, recurse=False)}
    return {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in weights.items()}


class Predictor(nn.Module):
    """From images to the scores that gave the run's accuracy or, if it has no classifier, to features."""

    def __init__(self, method: Method, classes: int) -> None:
        super().__init__()
        self.method, self.classes = method, classes
        self.classifier_name = next(iter(method.classifiers())) if method.classifies else None

    def forward(self, images: Tensor) -> Tensor:
        features = self.method.backbone(images).features
        if self.classifier_name is None:
            return features
        return self.method.classifiers()[self.classifier_name](features)[:, : self.classes]


class Operands(TorchFunctionMode):
    """Notes every tensor that code uses."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: set[Tensor] = set()

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        self.tensors.update(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
        return func(*args, **(kwargs or {}))


def keep_only(method: Method, used: set[Tensor]) -> None:
    """Drop teachers, projectors and memories, which the program would otherwise carry along."""
    saved = {tensor.data_ptr() for tensor in method.weights().values()}
    of_backbone = set(method.backbone.modules())  # whose unsaved buffers are constants
    for module in method.modules():
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if tensor not in used:
                setattr(module, name, None)
            elif tensor.data_ptr() not in saved and module not in of_backbone and type(module) is not ClassRows:
                raise UserError(
                    f"the classifier reads `{name}`, which saved models do not hold: make that buffer persistent, "
                    "and train again"
                )


@torch.no_grad()
def traced(predictor: Predictor, size: int) -> ExportedProgram:
    """For any number of images. The predictor is of no further use for training."""
    images = torch.zeros(2, 3, size, size)
    predictor.eval().requires_grad_(False)
    for layer in predictor.modules():
        if isinstance(layer, Norm):  # PyTorch's own BatchNorm takes any batch size, and runtimes know how to fuse it
            layer.folds = lambda: False  # type: ignore[method-assign]
    with Operands() as operands:
        predictor(images)
    keep_only(predictor.method, operands.tensors)
    # Strict, because only then does `len(images)` stay symbolic.
    program = torch.export.export(predictor, (images,), dynamic_shapes=[{0: Dim.DYNAMIC}], strict=True)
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
