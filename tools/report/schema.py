"""The parts of `summary.json` and `evaluation.json` that a report uses. Validating them finds damage in one place."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator


class Record(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class Spectrum(Record):
    eigenvalues: list[float]
    holding_95_percent: int


class NearestMean(Record):
    old_means: float


class TaskResult(Record):
    cka: list[float] | None = None
    spectrum: Spectrum | None = None
    nmc: NearestMean | None = None


class Score(Record):
    aia: float
    last: float


class Analyses(Record):
    """What `evaluation.json` has in common with a representation run's summary."""

    tasks: Annotated[list[TaskResult], Field(min_length=1)]
    forward_transfer: float | None = None
    task_exclusion_difference: float | None = None

    @model_validator(mode="after")
    def keep_the_last_spectrum(self) -> Self:
        for task in self.tasks[:-1]:  # these are most of a run's bytes, and are not plotted
            task.spectrum = None
        return self


class Data(Record):
    fingerprint: str
    kind: str | None = None
    images: dict[str, int] = {}
    each: list["Data"] = []


class Provenance(Record):
    data: Data
    hardware: dict[str, Any]


class Summary(Analyses):
    finished: bool
    tasks: list[TaskResult]
    class_names: list[str]
    provenance: Provenance
    accuracy_of: str = ""
    accuracy: list[float] = []
    accuracy_matrix: list[Annotated[list[float], Field(min_length=1)]] = []
    aia: float | None = None
    last: float | None = None
    aa_old: float | None = None
    aa_new: float | None = None
    forgetting: float | None = None
    nme: Score | None = None
    best_knn: Score | None = None

    @model_validator(mode="after")
    def finished_is_whole(self) -> Self:
        has_every_task = len(self.accuracy) == len(self.accuracy_matrix) == len(self.tasks) > 0
        if self.finished and (self.aia is None or self.last is None or not has_every_task):
            raise ValueError("it says finished, but lacks results")
        return self
