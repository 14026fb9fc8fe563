"""Networks that were written without Onward in mind, made to behave as its own."""

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ..errors import UserError
from .norm import Norm, per_view
from .protocol import BackboneOutput

PLAIN_KINDS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm


class BatchNorm(Norm):
    """Stands in for one of PyTorch's, and takes its statistics across ranks."""

    def __init__(self, layer: _BatchNorm) -> None:
        super().__init__(layer.num_features)
        with_activation = type(layer).__name__ == "BatchNormAct2d"  # timm's
        own_forward = all(type(layer).forward is not kind.forward for kind in PLAIN_KINDS) and not with_activation
        if own_forward or layer.momentum is None or layer.running_mean is None or layer.running_var is None:
            raise UserError(
                f"Onward cannot take the statistics of {layer} across ranks: use torch.nn's own BatchNorm, with a "
                "momentum and running statistics"
            )
        self.weight, self.bias, self.momentum, self.eps = layer.weight, layer.bias, layer.momentum, layer.eps
        self.running_mean[0], self.running_var[0] = layer.running_mean, layer.running_var
        self.training, self.num_features, self.affine = layer.training, layer.num_features, layer.affine
        self.track_running_stats = True
        self.drop, self.act = (layer.get_submodule(n) if with_activation else nn.Identity() for n in ("drop", "act"))

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return self.act(self.drop(super().forward(x, per_view(len(x), 1))))


# Each passes for one of PyTorch's, because code that keeps BatchNorm in evaluation mode finds it by `isinstance`.
STAND_INS = {
    base: type("BatchNorm", (BatchNorm, base), {"_load_from_state_dict": nn.Module._load_from_state_dict})
    for base in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, _BatchNorm)
}


def adopt_batch_norms(model: nn.Module) -> None:
    adopted: dict[nn.Module, BatchNorm] = {}  # a layer that is shared stays shared
    for name, layer in [*model.named_modules(remove_duplicate=False)]:
        if isinstance(layer, _BatchNorm) and not isinstance(layer, Norm):
            kind = next(stand_in for base, stand_in in STAND_INS.items() if isinstance(layer, base))
            model.set_submodule(name, adopted.setdefault(layer, kind(layer)))


class Adapted(nn.Module):
    """A backbone from any module that maps images to features. It gives no maps."""

    def __init__(self, network: nn.Module, feature_width: int) -> None:
        super().__init__()
        self.network, self.feature_width = network, feature_width
        adopt_batch_norms(self)
        self.has_batch_norm = any(isinstance(layer, Norm) for layer in self.modules())

    def forward(self, images: Tensor, views: int = 1) -> BackboneOutput:
        # A call for each view, because only the network knows which of a layer's rows belong to which image.
        parts = images.chunk(views) if self.has_batch_norm and self.training else [images]
        return BackboneOutput(torch.cat([self.network(part) for part in parts]).float())
