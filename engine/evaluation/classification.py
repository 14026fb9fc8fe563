"""Class-incremental accuracy, always among all seen classes (Murata et al., Eq. 21-24)."""

from statistics import fmean

import numpy as np
import pyarrow as pa
import torch

from .. import ranks
from ..data.scenario import within
from ..methods.base import Method
from ..methods.task import Task
from .evaluator import Evaluator, Result, curves, percent


class ClassificationEvaluator(Evaluator):
    @torch.no_grad()
    def after_task(self, method: Method, task: Task) -> tuple[Result, pa.Table]:
        test, seen = self.tasks.parts[0].test, task.classes.stop
        samples = test.samples_in(range(seen))
        features, labels = self.features(method, test, samples), test.labels[samples]
        with ranks.alone():
            scorers = method.scorers(task)
        predicted = {name: scorer(features)[:, :seen].argmax(1).cpu().numpy() for name, scorer in scorers.items()}
        of_task = [within(labels, classes) for classes in self.tasks.tested[: task.index + 1]]
        scores = {
            name: {"accuracy": percent(guess == labels), "by_task": [percent((guess == labels)[m]) for m in of_task]}
            for name, guess in predicted.items()
        }
        columns = {"task": np.full(len(samples), task.index), "sample": samples, "label": labels, **predicted}
        return {"scores": scores}, pa.table(columns)

    def overall(self, results: list[Result]) -> Result:
        later = curves(results)["accuracy_matrix"][1:]
        return {"aa_old": fmean(row[0] for row in later), "aa_new": fmean(row[-1] for row in later)} if later else {}
