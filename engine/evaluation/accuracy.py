"""Class-incremental accuracy, always among all seen classes (Murata et al., Eq. 21-24)."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

Result = dict[str, Any]


def percent(correct: np.ndarray) -> float:
    return 100 * float(correct.mean())


def score(predictions: Mapping[str, np.ndarray], labels: np.ndarray, tasks: Sequence[range]) -> Result:
    """Each classifier's accuracy on all of `labels`, and on each task's share of them."""
    return {
        name: {
            "accuracy": percent(predicted == labels),
            "by_task": [percent((predicted == labels)[np.isin(labels, classes)]) for classes in tasks],
        }
        for name, predicted in predictions.items()
    }


def averages(scores: Sequence[Result]) -> Result:
    """From one classifier's score after each task."""
    accuracy, matrix = [s["accuracy"] for s in scores], [s["by_task"] for s in scores]
    return {
        "accuracy": accuracy,
        "aia": fmean(accuracy),
        "last": accuracy[-1],
        "aa_old": fmean(row[0] for row in matrix[1:]) if len(matrix) > 1 else None,
        "aa_new": fmean(row[task] for task, row in enumerate(matrix) if task) if len(matrix) > 1 else None,
        "accuracy_matrix": matrix,
    }
