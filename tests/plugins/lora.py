"""Low-rank adapters with dropout (Hu et al., 2022) on the attention of a frozen timm ViT."""

from torch import nn

from onward.methods import Baseline
from onward.recipe import MethodOptions


class LowRank(nn.Module):
    def __init__(self, frozen, rank):
        super().__init__()
        self.frozen, self.dropout = frozen, nn.Dropout(0.2)
        self.down = nn.Linear(frozen.in_features, rank, bias=False)
        self.up = nn.Linear(rank, frozen.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.frozen(x) + self.up(self.down(self.dropout(x)))


class LoRA(Baseline):
    class Options(MethodOptions):
        rank: int = 4

    def __init__(self, recipe, plan):
        super().__init__(recipe, plan)
        self.backbone.requires_grad_(False)
        for name, layer in [*self.backbone.named_modules()]:
            if name.endswith("attn.qkv"):
                self.backbone.set_submodule(name, LowRank(layer, self.options.rank))
