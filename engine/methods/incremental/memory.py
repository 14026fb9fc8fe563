"""The exemplars that a method keeps of past classes, and the class means that they define."""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...recipe import Recipe
from ..task import Task

PATIENCE = 1000  # rounds in a row that find no new image


def herd(features: np.ndarray, count: int, patience: int = PATIENCE) -> np.ndarray:
    """The rows whose running mean best follows the mean of all, most important first.

    As in iCaRL's code, a round may pick an earlier image again. Some images would never get their turn, so once the
    rounds stop finding new ones, earlier picks leave the candidates. With no patience they leave at once.
    """
    unit = F.normalize(torch.from_numpy(features).double(), dim=1)
    mu = unit.mean(0)
    w = mu.clone()
    picks: dict[int, None] = {}
    repeats = 0
    while len(picks) < min(count, len(unit)):
        scores = unit @ w
        if repeats >= patience:
            scores[list(picks)] = -torch.inf
        pick = int(scores.argmax())
        if repeats < patience:
            repeats = repeats + 1 if pick in picks else 0
        picks[pick] = None
        w += mu - unit[pick]
    return np.array([*picks], np.int64)


class Exemplars(nn.Module):
    """The samples that `memory` keeps of each class. `update` chooses those of a task."""

    only_for_training = True

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.options, self.seed, self.view = recipe.memory, recipe.seed, recipe.test_view
        self.mirrors = recipe.views[recipe.method.view].flip > 0
        self.of_class: dict[int, np.ndarray] = {}

    @property
    def enabled(self) -> bool:
        return bool(self.options.per_class or self.options.total)

    @property
    def samples(self) -> np.ndarray:
        return np.concatenate([np.empty(0, np.int64), *self.of_class.values()])

    def restore(self, samples: np.ndarray, labels: np.ndarray) -> None:
        self.of_class = {int(label): samples[labels == label] for label in np.unique(labels)}

    def quota(self, label: int, seen: int) -> int:
        if self.options.total is None:
            return self.options.per_class or 0
        return self.options.total // seen + (not self.options.round_down and label < self.options.total % seen)

    def update(self, task: Task) -> None:
        """Choose exemplars of the task's classes; under a fixed total, older classes give up their last picks."""
        if not self.enabled:
            return
        seen = task.classes.stop
        if self.options.selection != "random":
            patience = PATIENCE if self.options.selection == "herding" else 0
            features = task.features(task.samples, self.view).cpu().numpy()
            for label in task.classes:
                picks = herd(features[task.labels[task.samples] == label], self.quota(label, seen), patience)
                self.take_in(label, task.samples_of(label)[picks], task)
        else:
            for label in task.classes:
                picks = np.random.default_rng([self.seed, label]).permutation(task.samples_of(label))
                self.take_in(label, picks, task)
        self.of_class = {label: samples[: self.quota(label, seen)] for label, samples in self.of_class.items()}

    def take_in(self, label: int, picks: np.ndarray, task: Task) -> None:
        """A class that comes again has its picks dealt in among the earlier ones, so all tasks get equal shares."""
        if task.revisits and (held := self.of_class.get(label)) is not None:
            turns = np.concatenate([np.arange(len(held)) / task.index, np.arange(len(picks))])
            picks = np.concatenate([held, picks])[np.argsort(turns, kind="stable")]
        if len(picks):
            self.of_class[label] = picks

    def class_means(self, task: Task) -> Tensor:
        """Each class's mean unit feature, for NME. Mirror images count too, if training flips images."""
        views = [self.view, replace(self.view, flip=1.0)] if self.mirrors else [self.view]
        unit = torch.stack([F.normalize(task.features(self.samples, view), dim=1) for view in views]).mean(0)
        return torch.stack([rows.mean(0) for rows in unit.split([len(s) for s in self.of_class.values()])])
