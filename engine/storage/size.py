"""What a method's accuracy costs: its model's parameters, and all that it keeps from one task to the next."""

import numpy as np

from ..methods.base import saved_name
from .models import is_kept
from .state import MethodState


def size_of(state: MethodState) -> dict[str, float]:
    """An exemplar counts as the network's input in 8 bits. Teachers, which a task can copy anew, do not count."""
    method = state.method
    own = [value for path, value in method.named_parameters() if is_kept(method, path) and saved_name(path) == path]
    parameters = sum(value.numel() for value in own)  # a wrapper's only serve training
    kept = {tensor for path, tensor in state.tensors().items() if is_kept(method, path)} | {*method.also_kept()}
    exemplar_bytes = len(np.unique(method.remembered())) * 3 * method.recipe.data.image_size**2
    return {"parameters": parameters, "memory_mb": (sum(tensor.nbytes for tensor in kept) + exemplar_bytes) / 1e6}
