"""Dark experience replay (Buzzega et al., 2020): a reservoir that keeps the logits that each image entered with."""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F

from onward.methods import Baseline
from onward.ranks import whole_batch

SLOTS = 12
NOWHERE = SLOTS  # a spare row, for images that do not enter


class Reservoir(Baseline):
    def __init__(self, recipe, plan):
        super().__init__(recipe, plan)
        self.held, self.offered = {}, 0  # the sample in each slot
        self.register_buffer("logits", torch.zeros(SLOTS + 1, plan.classes), persistent=False)

    def remembered(self):
        return np.array([*self.held.values()], np.int64)

    def phases(self, task):
        self.begin(task)
        phase = self.main_phase(task)
        new = task.shuffled(task.samples, phase.optimization)
        order, slots = np.stack([new, new], 2), np.full((*new.shape[:2], 2, new.shape[2]), NOWHERE)
        for step in np.ndindex(new.shape[:2]):
            if self.held:
                slots[step][1] = np.random.randint(len(self.held), size=new.shape[2])
                order[step][1] = [self.held[slot] for slot in slots[step][1]]
            self.offer(new[step], written=slots[step][0])
        yield replace(phase, order=order, targets=np.stack([task.labels[order], slots], -1), loss=self.replay_loss)

    def offer(self, samples, written):
        for position, sample in enumerate(samples):
            slot = self.offered if self.offered < SLOTS else np.random.randint(self.offered + 1)
            self.offered += 1
            if slot < SLOTS:
                written[written == slot] = NOWHERE
                self.held[slot], written[position] = sample, slot

    def replay_loss(self, images, targets):
        new, replayed = self.head(self.backbone(images, views=2).features).chunk(2)
        (labels, _), (written, read) = targets.unflatten(0, (2, -1)).unbind(-1)
        dark = ((replayed - self.logits[read]).square().mean(1) * (read < NOWHERE)).mean()
        entering = whole_batch(new.detach() * (written < NOWHERE)[:, None])
        self.logits.index_copy_(0, whole_batch(written), entering)
        return {"classification": F.cross_entropy(new, labels), "logits": dark}
