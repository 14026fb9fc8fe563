"""The folder that a run leaves. It never replaces another run's files, and only rank 0 writes to it."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.torch
from filelock import FileLock, Timeout
from torch import Tensor

from ..errors import UserError
from ..loading.differences import differing_keys
from ..loading.recipes import load_recipe, override, write_recipe
from ..recipe import Recipe
from ..runtime.files import replacing, typed_path
from ..runtime.progress import log
from .summary import FORMAT, Summary, read_summary


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = typed_path(path)
        self.checkpoints = self.path / "checkpoints"
        self.lock = FileLock(self.path / ".lock", timeout=0)

    def claim(self, recipe: Recipe, fingerprint: str) -> Summary | None:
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
            raise UserError(f"cannot write to {self.path}: {error.strerror}. Choose another `out`.") from None
        return self.earlier_run(recipe, fingerprint)

    def refuse_strangers(self) -> None:
        if any(self.path.glob("[!.]*")) and not (self.path / "summary.json").exists():
            raise UserError(f"{self.path} holds something that is not a run: choose another `out`")

    def earlier_run(self, recipe: Recipe, fingerprint: str) -> Summary | None:
        """The summary of this recipe's run on this data, if the folder has one. Any other content is refused."""
        self.refuse_strangers()
        if not (self.path / "summary.json").exists():
            return None
        earlier, fix = self.summary(), "choose another `out`, or move that run away"
        if not earlier["tasks"] and len([*self.path.glob("[!.]*")]) == 1:  # killed within `begin`
            return None
        if differences := [*differing_keys(self.recipe().model_dump(mode="json"), recipe.model_dump(mode="json"))]:
            raise UserError(f"{self.path} holds another run ({'; '.join(differences)}): {fix}")
        if earlier["provenance"]["data"]["fingerprint"] != fingerprint:
            raise UserError(f"{self.path} holds a run on other data than {recipe.data.root}: {fix}")
        return earlier

    def recipe(self) -> Recipe:
        if not (self.path / "recipe.yaml").exists():
            raise UserError(f"the run in {self.path} has lost its recipe.yaml: put that back, or move the run away")
        return load_recipe(self.path / "recipe.yaml")

    def summary(self) -> Summary:
        return read_summary(self.path)

    def model_path(self, task: int) -> Path:
        return self.path / "tasks" / f"{task + 1:02}.safetensors"

    def begin(self, recipe: Recipe, summary: Summary) -> None:
        self.write_summary(summary)  # first, because it marks the folder as a run
        write_recipe(self.path / "recipe.yaml", recipe)

    def write_summary(self, summary: Summary) -> None:
        with replacing(self.path / "summary.json") as file:
            file.write(json.dumps({"onward_run_format": FORMAT, **summary}, indent=2).encode())

    def write_task(self, task: int, weights: Mapping[str, Tensor], predictions: pa.Table) -> None:
        with replacing(self.model_path(task)) as file:
            file.write(safetensors.torch.save({name: tensor.cpu().contiguous() for name, tensor in weights.items()}))
        path = self.path / "predictions.parquet"
        earlier = [pq.read_table(path, filters=[("task", "<", task)])] if path.exists() else []
        with replacing(path) as file:
            pq.write_table(pa.concat_tables([*earlier, predictions]), file)

    def write_metrics(self, rows: list[dict[str, Any]]) -> None:
        columns = dict.fromkeys(name for row in rows for name in row)
        with replacing(self.path / "metrics.parquet") as file:
            pq.write_table(pa.table({name: [row.get(name) for row in rows] for name in columns}), file)

    def finish(self, summary: Summary) -> None:
        with replacing(self.path / "model.safetensors") as file:
            file.write(self.model_path(len(summary["tasks"]) - 1).read_bytes())
        self.write_summary(summary)
        shutil.rmtree(self.checkpoints, ignore_errors=True)


def for_saved_models(trained: Recipe) -> Recipe:
    """The recipe that builds a model to load saved weights into. It needs no pretrained ones."""
    recipe = override(trained, {"model.pretrained": False} if hasattr(trained.model, "pretrained") else {})
    if recipe.code_digest != trained.code_digest:
        log.warning("The code of the method or backbone has been edited since this run. Using today's.")
    return recipe
