"""Marczak et al.'s evaluation of a backbone. Each model's features are extracted once, for all analyses."""

from dataclasses import dataclass
from statistics import fmean
from typing import Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from ..data.scenario import Part
from ..kernels.augment import View
from ..methods.base import Method
from ..methods.task import Task
from ..runtime.seeding import seeded
from ..storage.state import MethodState
from ..training.feed import open_feed
from ..training.loop import Trainer
from .evaluator import Evaluator, Result, curves, percent
from .features import TaskReader, extract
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
    def embed(self, method: Method, part: Part) -> Embedded:
        return Embedded.of(part, *(self.features(method, source, source.samples) for source in (part.train, part.test)))

    def after_epoch(self, method: Method, epoch: int) -> dict[str, float]:
        every = self.recipe.evaluation.online_every
        if not every or (epoch + 1) % every:
            return {}
        return {"online_knn": fmean(self.embed(method, part).probe()[0][FIXED] for part in self.tasks.parts)}

    def after_task(self, method: Method, task: Task) -> tuple[Result, pa.Table]:
        return self.analyse(method, task.index)

    def analyse(self, method: Method, task: int) -> tuple[Result, pa.Table]:
        self.hardware.place(method)
        parts = self.tasks.parts
        embedded = {part.classes: self.embed(method, part) for part in parts}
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
            result |= self.final_analyses(method, embedded)
        samples = np.concatenate([part.test.samples for part in parts])
        labels = np.concatenate([part.test.labels[part.test.samples] for part in parts])
        columns = {"task": np.full(len(samples), task), "sample": samples, "label": labels}
        return result, pa.table(columns | {"knn": torch.cat(predictions).cpu().numpy()})

    def first_task_stability(self, first: Embedded, first_class: int) -> Result:
        """Nearest-mean accuracy on the first task, with the means taken right after it and with today's."""
        today = class_means(first.bank, first.bank_labels - first_class)
        old = self.kept.setdefault("class_means", today.cpu()).to(today.device)
        comparable = {"old_means": old} if old.shape == today.shape else {}  # the features may have grown
        return {
            name: percent(nearest_mean(first.queries, means) == first.labels - first_class)
            for name, means in (comparable | {"new_means": today}).items()
        }

    def cka_to_earlier_models(self, queries: Tensor, task: int) -> list[float]:
        self.kept[f"queries_{task}"] = queries.cpu()
        return [linear_cka(self.kept[f"queries_{earlier}"].to(queries.device), queries) for earlier in range(task)]

    def final_analyses(self, method: Method, embedded: dict[range, Embedded]) -> Result:
        result: Result = {}
        if self.recipe.evaluation.linear_probe:
            result["linear_probe"] = [
                self.linear_probe(method, part, embedded[part.classes]) for part in self.tasks.parts
            ]
        if self.tasks.transfer:
            result["transfer"] = {root: self.transfer(method, part) for root, part in self.tasks.transfer.items()}
        return result

    def linear_probe(self, method: Method, part: Part, embedded: Embedded) -> float:
        optimization, feed = self.recipe.evaluation.linear_probe, self.feeds[part.train]
        assert optimization
        with seeded(self.recipe.seed):
            probe = LinearProbe(method, embedded.queries.shape[1], part.classes, optimization)
        task = Task(0, part.classes, feed.samples, feed.labels, TaskReader(probe, self.hardware, feed, 0))
        Trainer(MethodState(probe), self.hardware).learn(task, feed)
        return percent(probe.head(embedded.queries).argmax(1) == embedded.labels - part.classes.start)

    def transfer(self, method: Method, part: Part) -> Result:
        features = []
        for source in part.train, part.test:
            with open_feed(source, source.samples, self.recipe.data, self.hardware) as feed:
                view = View(interpolation="bicubic")
                features.append(extract(method, self.hardware, feed, feed.samples, view))
        accuracies, _ = Embedded.of(part, *features).probe()
        return {"knn": accuracies[FIXED], "best_knn": max(accuracies), "probes": by_probe(accuracies)}

    def overall(self, results: list[Result]) -> Result:
        matrix, first = curves(results)["accuracy_matrix"], self.recipe.scenario.skip
        is_measured = len(matrix) > 1 and len(self.tasks.tested[first]) > 1  # among one class, any model scores 100
        return {"forgetting": matrix[0][first] - matrix[-1][first]} if is_measured else {}


def first_task_effects(matrix: list[list[float]], without_first: list[list[float]]) -> Result:
    """From the task-aware accuracy matrices of a run on T1, T2, ... and of one that skipped T1."""
    after_both, after_second = matrix[1], without_first[0]
    return {
        "forward_transfer": after_both[1] - after_second[1],
        "task_exclusion_difference": after_both[0] - after_second[0],
    }
