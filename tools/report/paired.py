"""A row's difference from the baseline, seed by seed."""

from dataclasses import dataclass

from .groups import Group, Spread

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Difference:
    mean: float
    interval: tuple[float, float] | None  # Student's, so one seed has none
    seeds: int

    def __str__(self) -> str:
        interval = " [{:.2f}, {:.2f}]".format(*self.interval) if self.interval else ""
        return f"{self.mean:+.2f}{interval}"


def paired_differences(group: Group, baseline: Group) -> dict[str, Difference]:
    """By metric, over the seeds that both have finished."""
    from scipy.special import stdtrit  # here, because it is slow to import and few reports need it

    theirs = {run.seed: run.figures for run in baseline.averaged}
    pairs = [(run.figures, theirs[run.seed]) for run in group.averaged if run.seed in theirs]
    differences = {}
    for metric in group.figures.keys() & baseline.figures.keys() if pairs else ():
        mean, std = Spread.of([ours[metric] - other[metric] for ours, other in pairs])
        interval = None
        if std is not None:
            margin = float(stdtrit(len(pairs) - 1, (1 + CONFIDENCE) / 2)) * std / len(pairs) ** 0.5
            interval = mean - margin, mean + margin
        differences[metric] = Difference(mean, interval, len(pairs))
    return differences
