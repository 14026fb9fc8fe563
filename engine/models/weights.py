"""A backbone's weights under the network's own names: read for `model.weights`, and written for exports."""

import json
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from xxhash import xxh3_128

from ..errors import UserError
from ..runtime.files import typed_path
from .adapted import Adapted
from .norm import Norm
from .protocol import Backbone

# Where Onward and other training scripts put the network, in a file that holds several.
USUAL_PREFIXES = "", "backbone.", "backbone.network.", "state_dict.", "model.", "state_dict.module.", "model.module."
HEADS = "fc.", "head.", "classifier."


def network_of(backbone: Backbone) -> nn.Module:
    return backbone.network if isinstance(backbone, Adapted) else cast(nn.Module, backbone)


def backbone_weights(backbone: Backbone) -> dict[str, Tensor]:
    """Running statistics are shaped as BatchNorm's where there is one set."""
    network = network_of(backbone)
    weights = network.state_dict()
    for name, layer in network.named_modules(remove_duplicate=False):
        if isinstance(layer, Norm):
            weights |= {key: statistics.squeeze(0) for key, statistics in layer.named_buffers(name, recurse=False)}
    return {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in weights.items()}


def weights_file(source: str) -> Path:
    path = typed_path(source)
    if not path.is_dir():
        if not path.is_file():
            raise UserError(f"model.weights: there is no file or run folder {path}")
        return path
    for name in "model.safetensors", "backbone.safetensors":  # a run's, or an export's
        if (path / name).is_file():
            return path / name
    raise UserError(f"model.weights: {path} has no model.safetensors. Give a finished run's folder, or a file.")


def weights_fingerprint(source: str) -> str:
    """Of the tensors, and not of the file that holds them."""
    total = xxh3_128()
    for name, tensor in sorted(read_weights(weights_file(source)).items()):
        total.update(json.dumps([name, tensor.shape, tensor_hash(tensor)]).encode())
    return total.hexdigest()


def tensor_hash(tensor: Tensor) -> str:
    content = tensor.detach().cpu().contiguous().flatten().view(torch.uint8)
    return xxh3_128(content.numpy().data).hexdigest()


def read_weights(path: Path) -> dict[str, Tensor]:
    try:
        with torch.serialization.safe_globals([Namespace]):  # training scripts save their arguments too
            content = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # each format fails in its own way
        raise UserError(
            f"model.weights: cannot read {path} ({type(error).__name__}). Give a .safetensors file, or a torch.save of "
            "a state_dict, alone or in a dict with plain values."
        ) from None
    return dict(named_tensors(content))


def named_tensors(content: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    if isinstance(content, Tensor):
        yield name.removeprefix("."), content
    elif isinstance(content, dict):
        for key, value in content.items():
            yield from named_tensors(value, f"{name}.{key}")


@torch.no_grad()
def load_weights(backbone: Backbone, source: str) -> None:
    """All of the backbone's tensors must be there, under one prefix such as `backbone.` or `module.`, or none."""
    path, wanted = weights_file(source), network_of(backbone).state_dict()
    wanted = {name: tensor for name, tensor in wanted.items() if not name.endswith("num_batches_tracked")}
    stored = read_weights(path)
    prefix = prefix_of(stored, [*wanted], path)
    found = {name.removeprefix(prefix): tensor for name, tensor in stored.items() if name.startswith(prefix)}

    def misfit(why: str) -> UserError:
        return UserError(f"model.weights: {path} does not fit the backbone ({why}). Set the `model` keys that it had.")

    if missing := [name for name in wanted if name not in found]:
        raise misfit(f"it lacks {len(missing)} of {len(wanted)} tensors, such as {missing[0]}")
    layers = {name.partition(".")[0] for name in wanted}
    for name in sorted(found.keys() - wanted.keys()):
        if name.partition(".")[0] in layers and not name.endswith("num_batches_tracked") and not name.startswith(HEADS):
            raise misfit(f"it has {name}, which the backbone lacks")
    for name, tensor in wanted.items():
        # A Norm has a row for each set of statistics, where PyTorch's BatchNorm has a vector.
        if tensor.shape not in (found[name].shape, (1, *found[name].shape)):
            raise misfit(f"{name} is {tuple(found[name].shape)} there and {tuple(tensor.shape)} here")
        tensor.copy_(found[name])


def prefix_of(stored: dict[str, Tensor], wanted: list[str], path: Path) -> str:
    first = next(iter(wanted), "")
    prefixes = {name.removesuffix(first) for name in stored if f".{name}".endswith(f".{first}")}
    whole = sorted(prefix for prefix in prefixes if all(prefix + name in stored for name in wanted))
    for usual in USUAL_PREFIXES:
        if usual in whole:
            return usual
    if len(whole) > 1:
        raise UserError(f"model.weights: {path} holds several such networks ({', '.join(whole)}). Save one on its own.")
    return min(whole or prefixes, key=len, default="")
