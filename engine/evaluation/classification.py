"""Class-incremental accuracy among all seen classes (Murata et al., Eq. 21-24), and the figures derived from it."""

from statistics import fmean

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from .. import ranks
from ..data.scenario import Scope
from ..methods.base import Method
from ..methods.task import Task
from .evaluator import Evaluator, Result, curves, percent
from .features import evaluating


class ClassificationEvaluator(Evaluator):
    untrained: list[float]  # the accuracy on each task but the first

    def before_training(self, method: Method) -> None:
        self.untrained = self.ahead(method, self.tasks.tested[1:])

    def before_task(self, method: Method, results: list[Result]) -> Result:
        # A run that began without these figures may have no model from the start of the task that it resumes.
        if not (self.untrained and results and "top5" in results[0]):
            return {}
        (before,) = self.ahead(method, [self.tasks.tested[len(results)]])
        return {"accuracy_before": before, "accuracy_untrained": self.untrained[len(results) - 1]}

    @torch.no_grad()
    def ahead(self, method: Method, tasks: list[Scope]) -> list[float]:
        """The accuracy on tasks that are still to come, each among its own and the earlier classes."""
        if not (tasks and method.scores_unseen_classes()) or self.recipe.scenario.kind == "data":
            return []
        samples, labels, masks = self.test_images(tasks)
        outputs = next(iter(method.classifiers().values()))(self.test_features(method, samples)).cpu()
        return [accuracy(outputs[m], labels[m], range(task.classes.stop)) for task, m in zip(tasks, masks, strict=True)]

    def test_images(self, tasks: list[Scope]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The samples of all these tasks, their labels, and for each task a mask over them."""
        test = self.tasks.parts[0].test
        masks = np.stack([test.in_task(task) for task in tasks])
        samples = np.flatnonzero(masks.any(0))
        return samples, test.labels[samples], masks[:, samples]

    def test_features(self, method: Method, samples: np.ndarray) -> Tensor:
        return self.features(method, self.tasks.parts[0].test, samples)

    @torch.no_grad()
    def online(self, method: Method, task: int) -> dict[str, float]:
        (samples, labels, _), classifiers = self.test_images(self.tasks.tested[: task + 1]), method.classifiers()
        scorer = classifiers.get("classifier") or next(iter(classifiers.values()))  # class means come only at the end
        with evaluating(method):  # or a head with BatchNorm would learn from the test images
            outputs = scorer(self.test_features(method, samples)).cpu()
        return {"online_accuracy": accuracy(outputs, labels, range(self.tasks.tested[task].classes.stop))}

    @torch.no_grad()
    def after_task(self, method: Method, task: Task) -> tuple[Result, pa.Table]:
        seen, tested = task.classes.stop, self.tasks.tested[: task.index + 1]
        samples, labels, of_task = self.test_images(tested)
        features = self.test_features(method, samples)
        with ranks.alone():
            scorers = method.scorers(task)
        outputs = {name: scorer(features)[:, :seen].cpu() for name, scorer in scorers.items()}
        predicted = {name: one.argmax(1).numpy() for name, one in outputs.items()}
        scores = {
            name: {"accuracy": percent(guess == labels), "by_task": [percent((guess == labels)[m]) for m in of_task]}
            for name, guess in predicted.items()
        }
        main = next(iter(outputs.values()))
        result = {
            "scores": scores,
            "top5": percent((main.topk(min(5, seen)).indices.numpy() == labels[:, None]).any(1)),
            "task_il": [accuracy(main[m], labels[m], one.classes) for one, m in zip(tested, of_task, strict=True)],
        }
        columns = {"task": np.full(len(samples), task.index), "sample": samples, "label": labels, **predicted}
        return result, pa.table(columns)

    def overall(self, results: list[Result]) -> Result:
        """Results that an earlier release recorded have only their `scores`."""
        last, later = results[-1], results[1:]
        figures = retention(curves(results)["accuracy_matrix"]) if later else {}
        if "top5" in last:
            figures |= {"top5": last["top5"], "task_il": fmean(last["task_il"])}
        if later and all("accuracy_before" in result for result in later):
            figures["fwt"] = fmean(result["accuracy_before"] - result["accuracy_untrained"] for result in later)
        return figures


def accuracy(outputs: Tensor, labels: np.ndarray, among: range) -> float:
    return percent(among.start + outputs[:, among.start : among.stop].argmax(1).numpy() == labels)


def retention(matrix: list[list[float]]) -> Result:
    """From the accuracy after each task (rows) on each task so far."""
    histories = [[row[task] for row in matrix[task:]] for task in range(len(matrix) - 1)]
    return {
        "aa_old": fmean(row[0] for row in matrix[1:]),
        "aa_new": fmean(row[-1] for row in matrix[1:]),
        "average_forgetting": fmean(max(history) - history[-1] for history in histories),
        "bwt": fmean(history[-1] - history[0] for history in histories),
    }
