"""Murata et al.'s hyperparameter search (supplement, C.4 and C.6), on a hold-out from the training data."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import optuna
from filelock import FileLock
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import TrialState

from ..data.holdout import with_validation
from ..data.scenario import class_order, cut_classes, open_datasets, plan_tasks
from ..errors import Diverged, UserError
from ..evaluation.evaluator import curves
from ..loading.classes import method_class
from ..loading.differences import differing_keys
from ..loading.marks import marked_keys
from ..loading.recipes import override, present_code, validate, write_recipe
from ..recipe import Recipe, Search
from ..runtime.progress import log, show_messages
from ..storage.checkpoint import Checkpoints
from .experiment import Experiment
from .first_task import FirstTask, identity

Space = Mapping[str, Sequence[Any]]

HELD_OUT = 0.1
ENDED = TrialState.COMPLETE, TrialState.PRUNED
LATER_LR_SPACE: Space = {"train.lr": [2e-4, 1e-3, 2e-3, 1e-2, 2e-2]}


def published_space(recipe: Recipe) -> Space:
    """What the keys declare, which for Onward's is Tables 2 and 4. The paper fixes the later tasks' rate on CIFAR."""
    marked = {key: mark.values for key, mark in marked_keys(recipe) if isinstance(mark, Search)}
    return {**marked, **(LATER_LR_SPACE if recipe.data.image_size > 32 else {})}


def pseudo_sequence(recipe: Recipe, names: Sequence[str]) -> dict[str, Any]:
    """The first task's classes as three tasks, 50 as 30 + 10 + 10, so that tuning sees no later class."""
    base = class_order(recipe, names)[: len(cut_classes(recipe, len(names))[0])]
    if len(base) < 3:
        raise UserError(f"tuning cuts the first task into three, and it has {len(base)} classes: raise scenario.base")
    increment = max(1, len(base) // 5)
    return {"scenario": {"order": base, "base": len(base) - 2 * increment, "increment": increment, "tasks": None}}


class Tuner:
    """A study in a folder. Any number of processes may work on it, at once or in turn."""

    def __init__(self, recipe: Recipe, folder: Path, space: Space | None = None) -> None:
        self.recipe = override(recipe, {"train.first_lr": recipe.train.of_task(0).lr, "out": None})
        self.folder, self.space = folder, space or published_space(recipe)
        if not self.space:
            raise UserError(f"the paper tunes nothing of {recipe.method.name}: name values with --space key=[1,2,3]")
        for key, values in self.space.items():
            for value in values:
                override(self.recipe, {key: value})  # a mistake shows now, and not in some later trial
        if recipe.continue_from:
            raise UserError("tuning trains from the first task: leave continue_from out")
        dataset, *others = open_datasets(recipe)
        if others:
            raise UserError("tuning needs a single data.root")
        self.dataset = with_validation(dataset, HELD_OUT, recipe.seed)  # which drops the test split unread
        self.whole_sequence = method_class(recipe.method.name).tuned_on_whole_sequence
        self.scenario = {} if self.whole_sequence else pseudo_sequence(recipe, dataset.class_names)
        self.study = self.open_study()

    def open_study(self) -> optuna.Study:
        journal = self.folder / "study.log"
        if not journal.exists() and any(self.folder.glob("[!.]*")):
            raise UserError(f"{self.folder} holds something that is not a study: choose another --study")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"cannot write to {self.folder} ({error.strerror}): choose another --study") from None
        study = optuna.create_study(
            storage=JournalStorage(JournalFileBackend(str(journal))),
            study_name="onward",
            direction="maximize",
            pruner=optuna.pruners.MedianPruner(n_warmup_steps=1),  # the first task says little about forgetting
            load_if_exists=True,
        )
        ours = {"space": {k: list(v) for k, v in self.space.items()}, "data": self.dataset.provenance["fingerprint"]}
        if not study.user_attrs:
            study.set_user_attr("setup", {**ours, "recipe": self.recipe.model_dump(mode="json")})
        theirs = study.user_attrs["setup"]
        differences = [
            *differing_keys(*(one.model_dump(mode="json") for one in (validate(theirs["recipe"]), self.recipe)))
        ]
        if differences := differences + [f"its {key} differs" for key in ours if theirs[key] != ours[key]]:
            raise UserError(f"{self.folder} holds another study ({'; '.join(differences)}): choose another --study")
        return study

    def search(self, trials: int) -> Path:
        """Work until the study has that many trials. Returns the best recipe's file."""
        show_messages()
        while len(self.study.get_trials(deepcopy=False, states=ENDED)) < trials:
            trial = self.study.ask()
            # Seeded by the trial's number: repeatable, yet workers and restarts do not draw the same values.
            self.study.sampler = optuna.samplers.TPESampler(seed=(self.recipe.seed + trial.number) % 2**32)
            values = {key: choices[suggest(trial, key, len(choices))] for key, choices in self.space.items()}
            trial.set_user_attr("values", values)
            score = self.score(trial, values)
            self.study.tell(trial, score, TrialState.PRUNED if score is None else TrialState.COMPLETE)
            log.info("Trial %d, %s: %s", trial.number, values, "pruned" if score is None else f"{score:.2f}%")
        if not self.study.get_trials(deepcopy=False, states=[TrialState.COMPLETE]):
            raise UserError("every trial diverged: search lower rates or loss weights")
        best = self.study.best_trial
        recipe = override(self.recipe, best.user_attrs["values"])
        with FileLock(self.folder / ".best.lock"):  # with a digest in it, edited code would pass for the same run
            write_recipe(self.folder / "best.yaml", recipe.model_copy(update={"code_digest": None}))
        log.info("Best: %s, %.2f%% on the hold-out.", best.user_attrs["values"], best.value)
        return self.folder / "best.yaml"

    def score(self, trial: optuna.Trial, values: dict[str, Any]) -> float | None:
        """The hold-out accuracy, or None for a trial that fell behind or diverged."""
        recipe = override(self.recipe, self.scenario | values)
        if present_code(self.recipe) != self.recipe.code_digest:
            raise UserError("your code was edited after the study began: undo that, or choose another --study")
        tasks = plan_tasks(recipe, [self.dataset])
        experiment = Experiment(recipe, tasks)
        first_task = FirstTask(self.folder / "first-tasks" / identity(recipe, tasks))
        checkpoints = Checkpoints(head_start=partial(first_task.state_for, experiment))
        try:
            first_task.train(recipe, tasks)
            with checkpoints.active(), closing(experiment.run(checkpoints)) as learned:
                for _ in islice(learned, 1, None):
                    trial.report(self.accuracy(experiment), experiment.state.task)
                    if experiment.state.task < len(tasks.stages) - 1 and trial.should_prune():
                        return None
        except Diverged:
            return None
        return self.accuracy(experiment)

    def accuracy(self, experiment: Experiment) -> float:
        return curves(experiment.state.results)["last" if self.whole_sequence else "aia"]


def suggest(trial: optuna.Trial, key: str, choices: int) -> int:
    # A position in the list, so that the sampler knows which values are neighbours.
    return trial.suggest_int(key, 0, choices - 1)
