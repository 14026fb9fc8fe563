"""timm's Vision Transformer, run block by block, with places for prompts, prefixes, adapters and low-rank updates.

The network keeps timm's modules and names, so its weights load and export as they are.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .protocol import Backbone
from .weights import network_of

Layer = Callable[[Tensor], Tensor]
ADAPTER_SCALE, ADAPTER_DROPOUT = 0.1, 0.1


def is_vit(backbone: Backbone) -> bool:
    """Whether `vit_features` computes what the backbone does. Classes go by name, as timm may not be installed."""

    def is_timms(module: nn.Module, name: str) -> bool:
        return type(module).__name__ == name and type(module).__module__.startswith("timm.")

    network: Any = network_of(backbone)
    return is_timms(network, "VisionTransformer") and all(
        is_timms(block, "Block")
        and is_timms(block.attn, "Attention")
        and type(block.attn.qkv) is nn.Linear
        and all(isinstance(getattr(block.attn, extra, None), nn.Identity | None) for extra in ("norm", "gate"))
        for block in network.blocks
    )


def blocks_of(backbone: Backbone) -> list[Any]:
    network: Any = network_of(backbone)
    return [*network.blocks]


def vit_features(
    backbone: Backbone,
    images: Tensor,
    prompts: Tensor | None = None,
    prefixes: Sequence[Tensor] = (),
    adapters: Sequence[Layer] = (),
    updates: Sequence[Layer] = (),
    watch: Callable[[int, Tensor], object] | None = None,
) -> Tensor:
    """(n, width) in fp32. Each sequence has an entry for each block from the first on, and may end early.

    Args:
        prompts: (n, tokens, width), put before the patches. The features are then the mean of their outputs.
        prefixes: (n or 1, 2, rows, width), put before attention's keys and values.
        adapters: run beside the MLP, on the stream after attention.
        updates: map attention's input to what is added to its keys and values, (n, tokens, 2 * width).
        watch: is shown each block's number and its attention's input.
    """
    vit: Any = network_of(backbone)
    x = vit.patch_drop(vit._pos_embed(vit.patch_embed(images)))
    read = slice(0, 1) if vit.global_pool == "token" else slice(None)
    if prompts is not None:
        if vit.cls_token is not None and vit.pos_embed is not None and not vit.no_embed_class:
            prompts = prompts + vit.pos_embed[:, :1]
        first = vit.num_prefix_tokens
        x, read = torch.cat([x[:, :first], prompts, x[:, first:]], 1), slice(first, first + prompts.shape[1])
    x = vit.norm_pre(x)
    for index, block in enumerate(vit.blocks):
        wanted = read if index == len(vit.blocks) - 1 else slice(None)  # no later block reads the other tokens
        inputs = block.norm1(x)
        if watch is not None:
            watch(index, inputs)
        prefix = prefixes[index] if index < len(prefixes) else None
        update = updates[index](inputs) if index < len(updates) else None
        x = x[:, wanted] + block.drop_path1(block.ls1(attend(block.attn, inputs, wanted, prefix, update)))
        branch = block.drop_path2(block.ls2(block.mlp(block.norm2(x))))
        x = x + (branch + adapters[index](x) if index < len(adapters) else branch)
    x = vit.norm(x)
    return (vit.forward_head(x) if prompts is None else vit.fc_norm(x.mean(1))).float()


def attend(layer: Any, x: Tensor, wanted: slice, prefix: Tensor | None, update: Tensor | None) -> Tensor:
    """The attention layer's output at the wanted tokens."""

    def in_heads(rows: Tensor) -> Tensor:
        return rows.unflatten(2, (layer.num_heads, -1)).transpose(1, 2)

    width = layer.qkv.out_features // 3
    weights = layer.qkv.weight.split([width, 2 * width])
    biases = (None, None) if layer.qkv.bias is None else layer.qkv.bias.split([width, 2 * width])
    queries, both = F.linear(x[:, wanted], weights[0], biases[0]), F.linear(x, weights[1], biases[1])
    keys, values = (both if update is None else both + update).chunk(2, 2)
    queries, keys, values = layer.q_norm(in_heads(queries)), layer.k_norm(in_heads(keys)), in_heads(values)
    if prefix is not None:
        prefix = prefix.to(values.dtype).expand(x.shape[0], -1, -1, -1)
        keys, values = torch.cat([in_heads(prefix[:, 0]), keys], 2), torch.cat([in_heads(prefix[:, 1]), values], 2)
    dropout = layer.attn_drop.p if layer.training else 0.0
    mixed = attention(queries, keys, values, dropout)
    return layer.proj_drop(layer.proj(mixed.transpose(1, 2).flatten(2)))


def attention(queries: Tensor, keys: Tensor, values: Tensor, dropout: float) -> Tensor:
    """PyTorch's fused kernel. In bf16 on a CPU with no matrix unit, that takes twice as long as its three parts."""
    if torch.compiler.is_compiling() or not queries.is_cpu or queries.dtype != torch.bfloat16 or has_matrix_unit():
        return F.scaled_dot_product_attention(queries, keys, values, dropout_p=dropout)
    scores = (queries * queries.shape[-1] ** -0.5).contiguous() @ keys.contiguous().mT
    return F.dropout(scores.softmax(-1), dropout) @ values.contiguous()


@cache
def has_matrix_unit() -> bool:
    return bool(torch.cpu.get_capabilities().get("amx_bf16"))


class Adapter(nn.Module):
    """AdaptFormer's bottleneck (Chen et al., 2022). It starts out adding nothing."""

    def __init__(self, width: int, bottleneck: int) -> None:
        super().__init__()
        self.down, self.up = nn.Linear(width, bottleneck), nn.Linear(bottleneck, width)
        self.dropout = nn.Dropout(ADAPTER_DROPOUT)
        for parameter in self.down.bias, self.up.weight, self.up.bias:
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        return ADAPTER_SCALE * self.up(self.dropout(F.relu(self.down(x))))


def new_adapters(backbone: Backbone, bottleneck: int) -> nn.ModuleList:
    return nn.ModuleList(Adapter(backbone.feature_width, bottleneck) for _ in blocks_of(backbone))
