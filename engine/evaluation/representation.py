"""Marczak et al.'s evaluation of a backbone. Each model's features are extracted once, for all analyses."""

from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from ..data import open_dataset
from ..data.scenario import Part, TaskSequence, relabel
from ..kernels.augment import View
from ..methods.base import Method, Task
from ..runtime.hardware import Hardware
from ..runtime.seeding import seeded
from ..storage.checkpoint import Checkpoints
from ..training.feed import open_feed
from ..training.loop import Trainer
from .evaluator import Evaluator, Result, curves, percent
from .features import extract
from .geometry import class_means, linear_cka, nearest_mean, spectrum
from .knn import FIXED, PROBES, knn
from .linear_probe import LinearProbe


@dataclass(frozen=True)
class Embedded:
    """A data set's features: its training images are the bank, and its test images the queries."""

    bank: Tensor
    bank_labels: Tensor
    queries: Tensor
    labels: Tensor

    @classmethod
    def of(cls, part: Part, bank: Tensor, queries: Tensor) -> Self:
        train, test = (torch.from_numpy(s.labels[s.samples]).to(bank.device) for s in (part.train, part.test))
        return cls(bank, train, queries, test)

    def restricted_to(self, classes: range) -> "Embedded":
        train, test = ((classes.start <= y) & (y < classes.stop) for y in (self.bank_labels, self.labels))
        return Embedded(self.bank[train], self.bank_labels[train], self.queries[test], self.labels[test])

    def probe(self) -> tuple[list[float], Tensor]:
        """The accuracy of each of the 42 probes, and the fixed probe's predictions."""
        predictions = knn(self.bank, self.bank_labels, self.queries)
        hits = (predictions == self.labels).sum(1).tolist()
        return [100 * count / len(self.labels) for count in hits], predictions[FIXED]


def by_probe(accuracies: list[float]) -> dict[str, float]:
    return {str(probe): accuracy for probe, accuracy in zip(PROBES, accuracies, strict=True)}


class RepresentationEvaluator(Evaluator):
    def __init__(self, method: Method, tasks: TaskSequence, hardware: Hardware) -> None:
        super().__init__(method, tasks, hardware)
        others = {root: open_dataset(root, None) for root in self.recipe.evaluation.transfer}
        self.others = {root: relabel(other, range(len(other.class_names))) for root, other in others.items()}

    def embed(self, part: Part) -> Embedded:
        return Embedded.of(part, *(self.features(source, source.samples) for source in (part.train, part.test)))

    def after_epoch(self, epoch: int) -> dict[str, float]:
        every = self.recipe.evaluation.online_every
        if not every or (epoch + 1) % every:
            return {}
        return {"online_knn": fmean(self.embed(part).probe()[0][FIXED] for part in self.tasks.parts)}

    def after_task(self, task: Task) -> tuple[Result, pa.Table]:
        return self.analyse(task.index)

    def analyse(self, task: int) -> tuple[Result, pa.Table]:
        parts = self.tasks.parts
        embedded = {part.classes: self.embed(part) for part in parts}
        whole, predictions = zip(*(embedded[part.classes].probe() for part in parts), strict=True)
        accuracies = {part.classes: scores for part, scores in zip(parts, whole, strict=True)}
        for classes in self.tasks.tested:
            if classes not in embedded:  # else the task is a whole data set, which has been probed
                embedded[classes] = embedded[parts[0].classes].restricted_to(classes)
                accuracies[classes] = embedded[classes].probe()[0]
        aware = [accuracies[classes] for classes in self.tasks.tested]
        queries = torch.cat([embedded[part.classes].queries for part in parts])
        first = self.tasks.stages[0].classes
        result = {
            "scores": {
                "knn": {"accuracy": fmean(a[FIXED] for a in whole), "by_task": [a[FIXED] for a in aware]},
                "best_knn": {"accuracy": fmean(map(max, whole)), "by_task": [max(a) for a in aware]},
            },
            "probes": {"by_data_set": [by_probe(a) for a in whole], "by_task": [by_probe(a) for a in aware]},
            "nmc": self.first_task_stability(embedded[first], first.start),
            "cka": self.cka_to_earlier_models(queries, task),
            "spectrum": spectrum(queries),
        }
        if task == len(self.tasks.stages) - 1:
            result |= self.final_analyses(embedded)
        samples = np.concatenate([part.test.samples for part in parts])
        labels = np.concatenate([part.test.labels[part.test.samples] for part in parts])
        columns = {"task": np.full(len(samples), task), "sample": samples, "label": labels}
        return result, pa.table(columns | {"knn": torch.cat(predictions).cpu().numpy()})

    def first_task_stability(self, first: Embedded, first_class: int) -> Result:
        """Nearest-mean accuracy on the first task, with the means taken right after it and with today's."""
        today = class_means(first.bank, first.bank_labels - first_class)
        old = self.kept.setdefault("class_means", today.cpu()).to(today.device)
        return {
            name: percent(nearest_mean(first.queries, means) == first.labels - first_class)
            for name, means in {"old_means": old, "new_means": today}.items()
        }

    def cka_to_earlier_models(self, queries: Tensor, task: int) -> list[float]:
        self.kept[f"queries_{task}"] = queries.cpu()
        return [linear_cka(self.kept[f"queries_{earlier}"].to(queries.device), queries) for earlier in range(task)]

    def final_analyses(self, embedded: dict[range, Embedded]) -> Result:
        result: Result = {}
        if self.recipe.evaluation.linear_probe:
            result["linear_probe"] = [self.linear_probe(part, embedded[part.classes]) for part in self.tasks.parts]
        if self.others:
            result["transfer"] = {root: self.transfer(part) for root, part in self.others.items()}
        return result

    def linear_probe(self, part: Part, embedded: Embedded) -> float:
        assert self.recipe.evaluation.linear_probe
        with seeded(self.recipe.seed):
            probe = LinearProbe(self.recipe, self.method.backbone, part.classes, self.recipe.evaluation.linear_probe)
        feed = self.feeds[part.train]
        task = Task(0, part.classes, feed.samples, feed.labels, partial(extract, probe.backbone, self.hardware, feed))
        Trainer(probe.to(self.hardware.device), self.hardware, Checkpoints()).learn(task, feed)
        return percent(probe.head(embedded.queries).argmax(1) == embedded.labels - part.classes.start)

    def transfer(self, part: Part) -> Result:
        features = []
        for source in part.train, part.test:
            with open_feed(source, source.samples, self.recipe.data, self.hardware) as feed:
                view = View(interpolation="bicubic")
                features.append(extract(self.method.backbone, self.hardware, feed, feed.samples, view))
        accuracies, _ = Embedded.of(part, *features).probe()
        return {"knn": accuracies[FIXED], "best_knn": max(accuracies), "probes": by_probe(accuracies)}

    def overall(self, results: list[Result]) -> Result:
        matrix, first = curves(results)["accuracy_matrix"], self.recipe.scenario.skip
        return {"forgetting": matrix[0][first] - matrix[-1][first]} if len(matrix) > 1 else {}


def first_task_effects(matrix: list[list[float]], without_first: list[list[float]]) -> Result:
    """From the task-aware accuracy matrices of a run on T1, T2, ... and of one that skipped T1."""
    after_both, after_second = matrix[1], without_first[0]
    return {
        "forward_transfer": after_both[1] - after_second[1],
        "task_exclusion_difference": after_both[0] - after_second[0],
    }
