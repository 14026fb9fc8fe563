"""What a backbone is."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self, runtime_checkable

from torch import Tensor, nn


@dataclass(frozen=True)
class BackboneOutput:
    """A backbone's response to n images."""

    features: Tensor
    """(n, feature_width), in fp32."""
    maps: Sequence[Tensor] = ()
    """Each stage's output before its ReLU, (n, channels, height, width). Empty if the backbone gives none."""


class ModuleLike(Protocol):
    """The part of `torch.nn.Module` that Onward uses. A protocol cannot inherit from the class itself."""

    def train(self, mode: bool = True) -> Self: ...
    def modules(self) -> Iterator[nn.Module]: ...
    def parameters(self) -> Iterator[nn.Parameter]: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state_dict: dict[str, Any]) -> Any: ...


@runtime_checkable
class Backbone(ModuleLike, Protocol):
    """Any module with a `feature_width` whose forward pass returns a `BackboneOutput`."""

    feature_width: int

    def __call__(self, images: Tensor, views: int = 1) -> BackboneOutput:
        """Encode (views * batch, 3, size, size) images. BatchNorm takes its statistics over each view on its own."""
