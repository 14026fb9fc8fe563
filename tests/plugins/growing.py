"""A network that gains a backbone with each task, as DER does (Yan et al., 2021)."""

import torch
import torch.nn.functional as F
from torch import nn

from onward.methods import Baseline, frozen_copy
from onward.models.heads import among


class Growing(Baseline):
    def __init__(self, recipe, plan):
        super().__init__(recipe, plan)
        self.earlier = nn.ModuleList()

    def make_head(self, width, classes):
        return nn.Linear(width, classes)

    def grow(self, task, classes):
        if task > 0:
            self.earlier.append(frozen_copy(self.backbone))
            narrow, self.head = self.head, self.make_head((task + 1) * self.backbone.feature_width, self.plan.classes)
            with torch.no_grad():
                self.head.weight[:, : narrow.in_features] = narrow.weight
                self.head.bias.copy_(narrow.bias)

    def evaluated_features(self, images):
        return torch.cat([backbone(images).features for backbone in (*self.earlier, self.backbone)], 1)

    def loss(self, images, labels):
        outputs = self.head(self.evaluated_features(images))
        return {"classification": F.cross_entropy(among(outputs, self.seen), labels)}
