"""Short methods that each use one more part of the interface."""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from onward.methods import Baseline, Method
from onward.models.backbones import build_backbone
from onward.models.heads import among
from onward.models.randomness import Mixup
from onward.ranks import whole_batch


class Small(nn.Sequential):
    """A backbone with no BatchNorm and no ReLU, so that runs can be compared closely."""

    def __init__(self, options):
        super().__init__(nn.Conv2d(3, 6, 3, 2), nn.Tanh(), nn.AdaptiveAvgPool2d(2), nn.Flatten())


class AGEM(Baseline):
    def phases(self, task):
        self.begin(task)
        phase = replace(self.main_phase(task), samples=task.samples)
        two = {"replays": 1, "loss": self.new_loss, "second_loss": self.memory_loss, "combine": self.project}
        yield replace(phase, **two) if task.index else phase
        self.exemplars.update(task)

    def new_loss(self, images, labels):
        return self.loss(images.chunk(2)[0], labels.chunk(2)[0])

    def memory_loss(self, images, labels):
        return {"memory": self.loss(images.chunk(2)[1], labels.chunk(2)[1])["classification"]}

    def project(self, g, r):
        return g - (g @ r).clamp_max(0) / (r @ r) * r


class MixedCrops(Baseline):
    """mixup on a large view, a small view beside it, and a count of each sample's visits."""

    def __init__(self, recipe, plan):
        super().__init__(recipe, plan)
        self.mixup = Mixup(0.4)
        self.register_buffer("visits", torch.zeros(plan.samples))

    def main_phase(self, task):
        phase = super().main_phase(task)
        with_ids = lambda samples: np.stack([task.labels[samples], samples], -1)  # noqa: E731
        return replace(phase, views=[*phase.views] * 2, sizes=[16, 8], targets=with_ids)

    def loss(self, images, targets):
        (large, small), (labels, samples) = images, targets.unbind(1)
        self.visits.index_add_(0, whole_batch(samples), whole_batch(torch.ones_like(samples)).float())
        mixed, partners, share = self.mixup(large)
        outputs, of_small = (among(self.head(self.backbone(x).features), self.seen) for x in (mixed, small))
        own, other = (F.cross_entropy(outputs, y) for y in (labels, labels[partners]))
        return {"mixed": share * own + (1 - share) * other, "small": F.cross_entropy(of_small, labels)}


class Prototypes(Method):
    """SimpleCIL (Zhou et al., 2024), which trains nothing."""

    classifies = True

    def __init__(self, recipe, plan):
        super().__init__(recipe, plan)
        self.backbone, self.means = build_backbone(recipe), []

    def phases(self, task):
        self.means += [task.features(task.samples_of(c), self.recipe.test_view).mean(0) for c in task.classes]

    def classifiers(self):
        return {"prototypes": lambda features: F.normalize(features) @ F.normalize(torch.stack(self.means)).T}
