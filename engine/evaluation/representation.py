"""Marczak et al.'s evaluation of a backbone. Each model's features are extracted once, for all analyses."""

from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from ..data.scenario import Part, Scope
from ..kernels.augment import View
from ..methods.base import Method
from ..methods.task import Task
from ..runtime.seeding import seeded
from ..storage.probes import TASK_PROBES
from ..storage.state import MethodState
from ..training.feed import Feed, open_feed
from ..training.loop import Trainer
from .evaluator import Evaluator, Result, curves, percent
from .features import TaskReader, extract
from .geometry import centred, class_means, collapse, linear_cka, nearest_mean, spectrum
from .knn import FIXED, PROBES, knn
from .linear_probe import LinearProbe

WATCHED_IMAGES = 256  # of the task's own, whose features show a collapse


@dataclass(frozen=True)
class Embedded:
    """A data set's features: its training images are the bank, and its test images the queries."""

    part: Part
    bank: Tensor
    queries: Tensor

    @property
    def labels(self) -> list[Tensor]:
        """Of the bank, and of the queries."""
        return [torch.from_numpy(s.labels[s.samples]).to(self.bank.device) for s in (self.part.train, self.part.test)]

    def rows_of(self, tasks: list[Scope]) -> list[tuple[Tensor, Tensor]]:
        """Each task's rows of the bank and of the queries."""
        bank, queries = (
            [torch.from_numpy(np.flatnonzero(s.in_task(task, samples))).to(self.bank.device) for task in tasks]
            for s, samples in ((s, s.samples) for s in (self.part.train, self.part.test))
        )
        return [*zip(bank, queries, strict=True)]

    def probe(self, rows: np.ndarray | slice = slice(None)) -> list[float]:
        """The accuracy of each of the 42 probes, with these rows of the bank."""
        bank_labels, labels = self.labels
        return accuracies_of(knn(self.bank[rows], bank_labels[rows], self.queries) == labels)

    def probe_with(self, tasks: list[Scope]) -> tuple[list[float], dict[Scope, list[float]], Tensor]:
        """Those, the task-aware ones of each task, and the fixed probe's predictions."""
        (bank_labels, labels), rows = self.labels, self.rows_of(tasks) if len(tasks) > 1 else []
        found = knn(self.bank, bank_labels, self.queries, rows)
        predictions, aware = found if rows else (found, found)
        whole, hits = accuracies_of(predictions == labels), aware == labels
        by_task = [accuracies_of(hits[:, queries]) for _, queries in rows] or [whole]
        return whole, dict(zip(tasks, by_task, strict=True)), predictions[FIXED]


def accuracies_of(hits: Tensor) -> list[float]:
    return [100 * count / hits.shape[1] for count in hits.sum(1).tolist()]


def by_probe(accuracies: list[float]) -> dict[str, float]:
    return {str(probe): accuracy for probe, accuracy in zip(PROBES, accuracies, strict=True)}


class RepresentationEvaluator(Evaluator):
    def embed(self, method: Method, part: Part) -> Embedded:
        return Embedded(part, *(self.features(method, source, source.samples) for source in (part.train, part.test)))

    def after_epoch(self, method: Method, task: int, epoch: int, feed: Feed) -> dict[str, float]:
        watched = feed.samples[:: -(-len(feed.samples) // WATCHED_IMAGES)]
        features = extract(method, self.hardware, feed, watched, self.recipe.test_view)
        return collapse(features) | super().after_epoch(method, task, epoch, feed)

    def online(self, method: Method, task: int) -> dict[str, float]:
        return {"online_knn": fmean(self.embed(method, part).probe()[FIXED] for part in self.tasks.parts)}

    def after_task(self, method: Method, task: Task) -> tuple[Result, pa.Table]:
        return self.analyse(method, task.index)

    def tasks_in(self, part: Part) -> list[Scope]:
        return [task for task in dict.fromkeys(self.tasks.tested) if task.classes.start in part.classes]

    def analyse(self, method: Method, task: int) -> tuple[Result, pa.Table]:
        self.hardware.place(method)
        parts, first = self.tasks.parts, self.tasks.tested[self.recipe.scenario.skip]
        embedded = [self.embed(method, part) for part in parts]
        whole, of_tasks, predictions = zip(*(one.probe_with(self.tasks_in(one.part)) for one in embedded), strict=True)
        accuracies = {scope: scores for found in of_tasks for scope, scores in found.items()}
        aware = [accuracies[scope] for scope in self.tasks.tested]
        queries = torch.cat([one.queries for one in embedded])
        result = {
            "scores": {
                "knn": {"accuracy": fmean(a[FIXED] for a in whole), "by_task": [a[FIXED] for a in aware]},
                "best_knn": {"accuracy": fmean(map(max, whole)), "by_task": [max(a) for a in aware]},
            },
            "probes": {"by_data_set": [by_probe(a) for a in whole]},
            TASK_PROBES: torch.tensor(aware, dtype=torch.float64),
            "nmc": self.stability(next(one for one in embedded if first.classes.start in one.part.classes), first),
            "cka": self.cka_to_earlier_models(queries, task),
            "spectrum": spectrum(queries),
        }
        if task == len(self.tasks.stages) - 1:
            result |= self.final_analyses(method, embedded)
        samples = np.concatenate([part.test.samples for part in parts])
        labels = np.concatenate([part.test.labels[part.test.samples] for part in parts])
        columns = {"task": np.full(len(samples), task), "sample": samples, "label": labels}
        return result, pa.table(columns | {"knn": torch.cat(predictions).cpu().numpy()})

    def stability(self, embedded: Embedded, first: Scope) -> Result:
        """Nearest-mean accuracy on the first task, with the means taken right after it and with today's."""
        ((bank, queries),), (bank_labels, labels) = embedded.rows_of([first]), embedded.labels
        today = class_means(embedded.bank[bank], bank_labels[bank] - first.classes.start)
        old = self.kept.setdefault("class_means", today.cpu()).to(today.device)
        comparable = {"old_means": old} if old.shape == today.shape else {}  # the features may have grown
        return {
            name: percent(nearest_mean(embedded.queries[queries], means) == labels[queries] - first.classes.start)
            for name, means in (comparable | {"new_means": today}).items()
        }

    def cka_to_earlier_models(self, queries: Tensor, task: int) -> list[float]:
        for earlier in range(task):
            if (raw := self.kept.pop(f"queries_{earlier}", None)) is not None:  # from a checkpoint of format 1
                self.kept[f"centred_{earlier}"] = centred(raw)
        ours = centred(queries)
        self.kept[f"centred_{task}"] = ours.cpu()
        return [linear_cka(self.kept[f"centred_{earlier}"].to(ours.device), ours) for earlier in range(task)]

    def final_analyses(self, method: Method, embedded: list[Embedded]) -> Result:
        options, result = self.recipe.evaluation, Result()
        if options.linear_probe:
            result["linear_probe"] = [self.linear_probe(method, one) for one in embedded]
        if options.linear_probe and self.recipe.scenario.kind == "domains":
            each = embedded[0].rows_of(self.tasks.tested)
            result["linear_probe_by_domain"] = [self.linear_probe(method, embedded[0], b.tolist(), q) for b, q in each]
        if options.label_shares:
            shares = options.label_shares
            result["semi_supervised"] = {
                f"{s:g}": [self.semi_supervised(method, e, s) for e in embedded] for s in shares
            }
        if transfer := self.tasks.transfer:
            sizes = np.resize(options.transfer_sizes or self.recipe.data.image_size, len(options.transfer)).tolist()
            size_of = dict(zip(options.transfer, sizes, strict=True))
            result["transfer"] = {root: self.transfer(method, part, size_of[root]) for root, part in transfer.items()}
        return result

    def linear_probe(
        self, method: Method, embedded: Embedded, bank: Any = slice(None), queries: Any = slice(None)
    ) -> float:
        """Trained on these rows of the bank, and scored on these of the queries."""
        part, optimization = embedded.part, self.recipe.evaluation.linear_probe
        assert optimization
        with seeded(self.recipe.seed):
            probe = LinearProbe(method, embedded.queries.shape[1], part.classes, optimization)
        feed = self.feeds[part.train]
        task = Task(0, part.classes, feed.samples[bank], feed.labels, TaskReader(probe, self.hardware, feed, 0))
        Trainer(MethodState(probe), self.hardware).learn(task, feed)
        return percent((probe.head(embedded.queries).argmax(1) == embedded.labels[1] - part.classes.start)[queries])

    def semi_supervised(self, method: Method, embedded: Embedded, share: float) -> Result:
        """A smaller share's images are among a larger one's, and every class keeps at least one."""
        labels = embedded.labels[0].cpu().numpy()
        order = np.random.default_rng(self.recipe.seed).permutation(len(labels))
        of_class = (order[labels[order] == label] for label in embedded.part.classes)
        rows = np.sort(np.concatenate([one[: max(1, round(share * len(one)))] for one in of_class]))
        accuracies = embedded.probe(rows)
        result = {"images": len(rows), "knn": accuracies[FIXED], "best_knn": max(accuracies)}
        if self.recipe.evaluation.linear_probe:
            result["linear_probe"] = self.linear_probe(method, embedded, rows)
        return result

    def transfer(self, method: Method, part: Part, size: int) -> Result:
        features, data = [], self.recipe.data.model_copy(update={"image_size": size})
        for source in part.train, part.test:
            with open_feed(source, source.samples, data, self.hardware) as feed:
                features.append(extract(method, self.hardware, feed, feed.samples, View(interpolation="bicubic")))
        accuracies = Embedded(part, *features).probe()
        return {"knn": accuracies[FIXED], "best_knn": max(accuracies), "probes": by_probe(accuracies)}

    def overall(self, results: list[Result]) -> Result:
        matrix, first = curves(results)["accuracy_matrix"], self.recipe.scenario.skip
        is_measured = len(matrix) > 1 and len(self.tasks.tested[first].classes) > 1  # among one, any model scores 100
        return {"forgetting": matrix[0][first] - matrix[-1][first]} if is_measured else {}


def first_task_effects(matrix: list[list[float]], without_first: list[list[float]]) -> Result:
    """From the task-aware accuracy matrices of a run on T1, T2, ... and of one that skipped T1."""
    after_both, after_second = matrix[1], without_first[0]
    return {
        "forward_transfer": after_both[1] - after_second[1],
        "task_exclusion_difference": after_both[0] - after_second[0],
    }
