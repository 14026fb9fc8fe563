"""The folder that a run leaves. It never replaces another run's files, and only rank 0 writes to it."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock, Timeout

from ..errors import UserError
from ..loading.differences import differing_keys, flatten
from ..loading.recipes import load_recipe, override, write_recipe
from ..loading.yaml_files import read_yaml
from ..recipe import Recipe
from ..runtime.files import replacing, typed_path
from .migrations import migrated_recipe
from .provenance import LAST_RECIPE_KEY, Data, data_differences
from .summary import FORMAT, Summary, as_json, has_results, read_summary, without_summary


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = typed_path(path)
        self.checkpoints, self.last_model = self.path / "checkpoints", self.path / "model.safetensors"
        self.lock = FileLock(self.path / ".lock", timeout=0)

    def claim(self, recipe: Recipe, data: Data) -> Summary | None:
        """Lock the folder for this recipe and data. Returns what an earlier run of them has left there."""
        self.refuse_strangers()  # before a lock file is left among them
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self.lock.acquire()
        except Timeout:
            raise UserError(
                f"another process is running in {self.path}: wait for it, or choose another `out`. If both are meant "
                "to be ranks of one run, start them with `accelerate launch` or `torchrun`."
            ) from None
        except OSError as error:
            if (earlier := self.earlier_run(recipe, data)) and earlier["finished"]:  # which is only read
                return earlier
            raise UserError(f"cannot write to {self.path}: {error.strerror}. Choose another `out`.") from None
        return self.earlier_run(recipe, data)

    def refuse_strangers(self) -> None:
        try:
            has_no_summary = any(self.path.glob("[!.]*")) and not (self.path / "summary.json").exists()
        except OSError as error:
            raise UserError(f"cannot read {self.path}: {error.strerror}. Choose another `out`.") from None
        if has_no_summary and has_results(self.path):
            raise UserError(without_summary(self.path))
        if has_no_summary:
            raise UserError(f"{self.path} holds something that is not a run: choose another `out`")

    def earlier_run(self, recipe: Recipe, data: Data) -> Summary | None:
        """The summary of this recipe's run on this data, if the folder has one. Any other content is refused."""
        self.refuse_strangers()
        if not (self.path / "summary.json").exists():
            return None
        earlier, fix = self.summary(), "choose another `out`, or move that run away"
        if not earlier["tasks"] and len([*self.path.glob("[!.]*")]) == 1:  # killed within `begin`
            return None
        trained = self.recipe()
        if differences := [*differing_keys(trained.model_dump(mode="json"), recipe.model_dump(mode="json"))]:
            if len(differences) == 1 and trained.code_digest != recipe.code_digest:
                fix += f". {overruling_an_edit(trained)}"
            raise UserError(f"{self.path} holds another run ({'; '.join(differences)}): {fix}")
        if differences := data_differences(earlier["provenance"]["data"], data):
            raise UserError(f"{self.path} holds a run on other {' and '.join(differences)} than there is now: {fix}")
        if not earlier["finished"] and earlier["tasks"] and any(self.checkpoints.glob("*.pt")):
            self.predictions_before(len(earlier["tasks"]))  # the next task adds to them, perhaps hours from now
        return earlier

    def recipe(self) -> Recipe:
        path, fix = self.path / "recipe.yaml", "put that back, or move the run away"
        if not path.exists():
            raise UserError(f"the run in {self.path} has lost its recipe.yaml: {fix}")
        tree = read_yaml(path)
        if not (isinstance(tree, dict) and isinstance(dict(flatten(tree)).get(LAST_RECIPE_KEY), list)):
            raise UserError(f"the run in {self.path} has lost the end of its recipe.yaml: {fix}")
        return migrated_recipe(load_recipe(path), tree)

    def as_begun(self, recipe: Recipe) -> Recipe:
        """With the values that the folder's run has for keys that did not exist when it began."""
        path = self.path / "recipe.yaml"
        with suppress(OSError, UserError):  # `claim` explains a damaged folder
            return migrated_recipe(recipe, read_yaml(path)) if path.exists() else recipe
        return recipe

    def lost_files(self) -> list[str]:
        """Of a finished run, those that are missing, and the tables that cannot be opened."""
        models = [self.last_model, *map(self.model_path, range(len(self.summary()["tasks"])))]
        lost = [str(path.relative_to(self.path)) for path in models if not path.exists()]
        for name in "metrics.parquet", "predictions.parquet":
            try:
                with (self.path / name).open("rb") as file:
                    pq.read_metadata(file)
            except (OSError, pa.ArrowException):
                lost.append(name)
        return lost

    def predictions_before(self, task: int) -> pa.Table:
        path = self.path / "predictions.parquet"
        try:
            with path.open("rb") as file:  # pyarrow would take a path such as run-12:30 for a URI
                table = pq.ParquetFile(file).read(use_threads=False)
            return table.filter(table["task"].to_numpy() < task)
        except (OSError, KeyError, pa.ArrowException):
            raise UserError(
                f"{path} is {'damaged' if path.exists() else 'missing'}, and it held the finished tasks' predictions: "
                f"put it back, or delete {self.checkpoints} to train from the start"
            ) from None

    def summary(self) -> Summary:
        return read_summary(self.path)

    def chosen_task(self, task: int | None) -> int:
        """Counted from 1, and by default the last. It has a saved model."""
        summary = self.summary()
        done = len(summary["tasks"])
        if task is None and not summary["finished"]:
            raise UserError(f"the run in {self.path} has not finished: run its command again first, or give --task")
        if task is not None and not 1 <= task <= done:
            raise UserError(
                f"there is no model for --task {task}: {self.path} has finished {done} tasks, counted from 1"
            )
        if "classes" not in summary["tasks"][(task or done) - 1]:
            raise UserError(f"{self.path / 'summary.json'} is damaged (a task lacks its number of classes)")
        return task or done

    def model_path(self, task: int) -> Path:
        return self.path / "tasks" / f"{task + 1:02}.safetensors"

    def begin(self, recipe: Recipe, summary: Summary) -> None:
        self.write_summary(summary)  # first, because it marks the folder as a run
        write_recipe(self.path / "recipe.yaml", recipe)

    def write_summary(self, summary: Summary) -> None:
        with replacing(self.path / "summary.json") as file:
            file.write(as_json({**summary, "onward_run_format": FORMAT}))

    def write_predictions(self, task: int, predictions: pa.Table) -> None:
        earlier = [self.predictions_before(task)] if task else []
        with replacing(self.path / "predictions.parquet") as file:
            pq.write_table(pa.concat_tables([*earlier, predictions]), file)

    def write_metrics(self, rows: list[dict[str, Any]]) -> None:
        columns = dict.fromkeys(name for row in rows for name in row)
        with replacing(self.path / "metrics.parquet") as file:
            pq.write_table(pa.table({name: [row.get(name) for row in rows] for name in columns}), file)

    def finish(self, summary: Summary) -> None:
        self.write_summary(summary)
        shutil.rmtree(self.checkpoints, ignore_errors=True)


def for_saved_models(trained: Recipe, vouched_digest: str | None = None) -> Recipe:
    """The recipe that builds a model to load saved weights into. It needs no pretrained ones.

    Code that was edited since is refused, unless the user vouches for it by naming the run's own digest.
    """
    untrained = {"model.pretrained": False} if hasattr(trained.model, "pretrained") else {}
    recipe = override(trained, {"model.weights": None, **untrained})
    if trained.code_digest not in (None, recipe.code_digest, vouched_digest):
        raise UserError(
            "the code of this run's method or backbone has been edited since it trained, so its weights may compute "
            f"something else now: restore that code. {overruling_an_edit(trained)}"
        )
    return recipe


def overruling_an_edit(trained: Recipe) -> str:
    return f"If the edit changes no result, add code_digest={trained.code_digest} to the command."
