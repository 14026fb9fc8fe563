"""Elastic weight consolidation (Kirkpatrick et al., 2017): gradients between phases, and state in a dict."""

from dataclasses import replace

import torch
import torch.nn.functional as F

from onward.methods import Baseline
from onward.models.heads import among
from onward.recipe import MethodOptions


class EWC(Baseline):
    class Options(MethodOptions):
        strength: float = 1000

    def __init__(self, recipe, plan):
        super().__init__(recipe, plan)
        self.fisher, self.anchors = {}, {}

    def loss(self, images, labels):
        weights, terms = dict(self.backbone.named_parameters()), super().loss(images, labels)
        moved = [(fisher * (weights[name] - self.anchors[name]).square()).sum() for name, fisher in self.fisher.items()]
        return terms | ({"penalty": sum(moved) / 2} if moved else {})

    def phases(self, task):
        self.begin(task)
        yield replace(self.main_phase(task), loss_weights={"penalty": self.options.strength})
        weights = dict(self.backbone.named_parameters())
        for images, labels in task.batches(task.samples, self.recipe.views["weak"], batch_size=8):
            loss = F.cross_entropy(among(self.head(self.backbone(images).features), self.seen), labels)
            for name, gradient in zip(weights, torch.autograd.grad(loss, [*weights.values()]), strict=True):
                self.fisher[name] = self.fisher.get(name, 0) + gradient.square() * len(labels) / len(task.samples)
        self.anchors = {name: weight.detach().clone() for name, weight in weights.items()}
