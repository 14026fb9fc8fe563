"""`continue_from`: a run that takes over a finished one's state, and trains only the tasks that follow.

The data may have gained classes, and lost all old training images but the exemplars. Images are known again by their
content, and the learned ones keep their sample numbers, so whatever the method holds about them stays true.
"""

from collections import defaultdict, deque
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from .. import ranks
from ..data import Dataset
from ..data.dataset import StoredSplit
from ..data.scenario import UNUSED, Begun, Labelled, TaskSequence, class_labels, open_datasets, plan_tasks
from ..errors import UserError
from ..evaluation.representation import RepresentationEvaluator
from ..loading.classes import method_class
from ..loading.differences import differing_keys
from ..loading.marks import later_keys
from ..recipe import Recipe
from ..runtime.files import replacing
from ..storage.checkpoint import RunState, write_whole
from ..storage.final_state import FILE, learned_hashes, read_final_state
from ..storage.models import load_method, read_model_file, saved_names
from ..storage.run_folder import RunFolder, for_saved_models
from ..storage.summary import Summary
from .experiment import Experiment

MAY_CHANGE = (
    *(
        "continue_from",
        "data.classes",
        "data.class_level",
        "data.bit_depth",
        "data.allow_test_copies",
        "train.*",
        "evaluation.*",
    ),
    *("scenario.tasks", "scenario.increment", "scenario.order", "views.probe.*"),
)
ABSENT = -1


def begun_by(summary: Summary) -> Begun:
    return Begun(summary["class_names"], [task["classes"] for task in summary["tasks"]])


def parent_of(recipe: Recipe) -> RunFolder | None:
    """The run whose weights this one starts from."""
    folder = RunFolder(source) if (source := recipe.continue_from or recipe.model.weights) else None
    return folder if folder and (folder.path / "summary.json").is_file() else None


def save_final_state(folder: RunFolder, experiment: Experiment) -> None:
    """All that a later run needs beside `model.safetensors`."""
    names, tasks = saved_names(experiment.method), experiment.tasks
    start = experiment.method_state.snapshot()
    in_model = {path: name for path, name in names.items() if start.tensors.pop(path, None) is not None}
    state = replace(experiment.state, task=len(tasks.stages), start=start, phases=[], kept_for_evaluation={})
    train, test = tasks.parts[0].train, tasks.parts[0].test
    images = {"train": hashed(train), "test": hashed(test), "taught": torch.from_numpy(tasks.stages[0].source.labels)}
    learned = [stage.source.split.hashes(stage.samples) for stage in tasks.stages]
    learned += [learned_hashes(parent)] if (parent := parent_of(experiment.recipe)) else []
    images["learned"] = torch.from_numpy(np.unique(np.concatenate(learned)).view(np.int64))
    write_whole(folder.path / FILE, {"format": 2, "state": state.content(), "in_model": in_model, **images})
    split, remembered = tasks.stages[-1].source.split, np.unique(experiment.method.remembered()).astype(np.int64)
    if len(remembered) and isinstance(split, StoredSplit):  # so that the user knows which images to keep
        with replacing(folder.path / "exemplars.parquet") as file:
            pq.write_table(pa.table({"sample": remembered, "image": [*map(split.name, remembered.tolist())]}), file)


def hashed(source: Labelled) -> torch.Tensor:
    """Each sample's label and hash."""
    hashes = np.zeros(len(source.labels), np.uint64)
    hashes[source.samples] = source.split.hashes(source.samples)
    return torch.from_numpy(np.stack([source.labels, hashes.view(np.int64)], 1))


class Continuation:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.folder = recipe, RunFolder(str(recipe.continue_from))
        self.summary = self.folder.summary()
        self.refuse_other_recipes()
        self.begun = begun_by(self.summary)
        if not (content := read_final_state(self.folder)):
            self.refuse(
                f"its {FILE} is missing or damaged, and Onward 0.1 wrote none",
                "start from its backbone with model.weights",
            )
        self.content: dict[str, Any] = content or {}
        self.test_numbers = self.present = np.empty(0, np.int64)
        self.tasks = self.plan()

    def refuse(self, why: str, fix: str) -> None:
        raise UserError(f"continue_from: cannot go on from {self.folder.path}, because {why}: {fix}")

    def refuse_other_recipes(self) -> None:
        recipe = self.recipe
        if not self.summary["finished"]:
            self.refuse("it has not finished", "run its own command again first")
        if RunFolder(str(recipe.out)).path.resolve() == self.folder.path.resolve():
            self.refuse("it is also this run's `out`", "give a new folder as `out`")
        if recipe.scenario.kind != "classes" or recipe.scenario.skip:
            self.refuse("more tasks would change the earlier ones", "use scenario.kind=classes and scenario.skip=0")
        trained, free = self.folder.recipe(), [*MAY_CHANGE]
        if len(self.summary["tasks"]) == 1 and getattr(trained.method, "strategy", "finetune") == "finetune":
            free += later_keys(recipe)  # which it could not have been given
        differences = differing_keys(trained.model_dump(mode="json"), recipe.model_dump(mode="json"))
        if fixed := [text for text in differences if not any(fnmatchcase(text.split()[0], key) for key in free)]:
            self.refuse("; ".join(fixed), "keep these as they were, or take only its backbone with model.weights")

    def plan(self) -> TaskSequence:
        recipe, done = self.recipe, len(self.begun.stops)
        if isinstance(recipe.data.root, list):
            tasks = plan_tasks(recipe, open_datasets(recipe))
            then, now = (
                one["fingerprint"].split("+")[:done] for one in (self.summary["provenance"]["data"], tasks.provenance)
            )
            if then != now:
                self.refuse("it learned other data sets", "put those first in data.root")
        else:
            # A k-NN probe needs the old classes' training images, and a classifier only its exemplars.
            optional = self.begun.class_names if method_class(recipe.method.name).classifies else ()
            (dataset,) = open_datasets(recipe, optional)
            depth = self.summary["provenance"]["data"].get("bit_depth")
            if depth and dataset.provenance.get("bit_depth", depth) != depth:
                self.refuse(f"its 16-bit images were scaled as {depth} bits", f"set data.bit_depth={depth}")
            tasks = plan_tasks(recipe, [self.renumbered(dataset)], self.begun)
            tasks.stages[0].source.labels[self.present] = self.content["taught"].numpy()[self.present]
        if len(tasks.stages) <= done:
            self.refuse(f"it has trained all {done} tasks", "raise scenario.tasks or set it to null, or add classes")
        return tasks

    def renumbered(self, dataset: Dataset) -> Dataset:
        labels = np.array([*class_labels(self.begun.class_names, dataset.class_names), UNUSED])
        train, test = (self.content[split].numpy() for split in ("train", "test"))
        self.test_numbers = found_again(labels[test[:, 0]], test[:, 1], dataset, "test")
        if lost := np.count_nonzero((self.test_numbers == ABSENT) & (test[:, 0] != UNUSED)):
            self.refuse(f"{lost:,} of its test images are not among this data's", "keep its test split whole")
        numbers = found_again(labels[train[:, 0]], train[:, 1], dataset, "train")
        self.present = np.flatnonzero(numbers != ABSENT)
        others = np.setdiff1d(np.arange(len(dataset.train)), numbers)
        # Other images fill the numbers that the earlier run left unused, and then further ones, in their own order.
        free = np.concatenate([np.flatnonzero(train[:, 0] == UNUSED), len(train) + np.arange(len(others))])[
            : len(others)
        ]
        numbers = np.concatenate([numbers, np.full(np.count_nonzero(free >= len(train)), ABSENT)])
        numbers[free] = others
        split = dataset.train.take(numbers.clip(0))
        return replace(dataset, train=replace(split, labels=np.where(numbers == ABSENT, UNUSED, split.labels)))

    def take_over(self, folder: RunFolder, experiment: Experiment) -> RunState:
        """The state to go on from. The earlier tasks' models and predictions are copied into `folder`."""
        state, weights = RunState.of(self.content["state"]), read_model_file(self.folder.last_model)[0]
        assert state.start
        state.start.tensors |= {path: weights[name] for path, name in self.content["in_model"].items()}
        if isinstance(evaluator := experiment.evaluator, RepresentationEvaluator):  # whose probes span all classes
            tables, recipe = [], for_saved_models(self.recipe, self.recipe.code_digest)
            for index, earlier in enumerate(state.results):
                method = load_method(self.folder, index, recipe, features_only=True, device=experiment.hardware.device)
                result, table = evaluator.analyse(method, index)
                state.results[index] = {"classes": earlier["classes"], "seconds": earlier["seconds"], **result}
                tables.append(table)
            state.kept_for_evaluation, predictions = evaluator.kept, pa.concat_tables(tables)
        else:
            predictions = self.folder.predictions_before(state.task)
            samples = pa.array(self.test_numbers[predictions["sample"].to_numpy()])
            predictions = predictions.set_column(predictions.column_names.index("sample"), "sample", samples)
        ranks.on_first(partial(self.copy_models, folder, state.task))
        ranks.on_first(partial(folder.write_predictions, 0, predictions))
        return state

    def copy_models(self, folder: RunFolder, tasks: int) -> None:
        for index in range(tasks):
            for suffix in ".pt", ".safetensors":
                if (earlier := self.folder.model_path(index).with_suffix(suffix)).exists():
                    with replacing(folder.model_path(index).with_suffix(suffix)) as file:
                        file.write(earlier.read_bytes())


def found_again(labels: np.ndarray, hashes: np.ndarray, dataset: Dataset, name: str) -> np.ndarray:
    """The number that each of these images has in the split now, or `ABSENT`. Copies are paired in their order."""
    split = dataset.splits[name]
    numbers: dict[tuple[int, int], deque[int]] = defaultdict(deque)
    now = zip(split.labels.tolist(), split.hashes(np.arange(len(split))).view(np.int64).tolist(), strict=True)
    for number, image in enumerate(now):
        numbers[image].append(number)
    queues = (numbers.get(image) for image in zip(labels.tolist(), hashes.tolist(), strict=True))
    return np.array([queue.popleft() if queue else ABSENT for queue in queues], np.int64)
