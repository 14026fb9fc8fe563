"""The representation analyses, on the models that a run has saved."""

import json
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file

from .. import ranks
from ..data.scenario import open_datasets, plan_tasks
from ..errors import UserError
from ..files import replacing
from ..hardware import Hardware
from ..methods.base import Method, Plan
from ..models.resnet import ResNet
from ..progress import log, show_messages
from ..recipe import Recipe
from ..recipe_loader import Overrides, load_recipe
from ..run_folder import RunFolder, differences_between
from .evaluator import Result, curves, describe
from .representation import RepresentationEvaluator, first_task_effects


class SavedBackbone(Method):
    def __init__(self, recipe: Recipe, plan: Plan) -> None:
        super().__init__(recipe, plan)
        self.backbone = ResNet(recipe.model)

    def load(self, path: Path) -> None:
        try:
            self.load_state_dict({name: w for name, w in load_file(path).items() if name.startswith("backbone.")})
        except (OSError, SafetensorError) as error:
            raise UserError(f"cannot read the saved model {path}: {error}") from None


def evaluate(run: str | Path, overrides: Overrides = (), without_first: str | Path | None = None) -> Result:
    """Probe each saved model of a finished run. The result is also written to `evaluation.json` in its folder.

    `without_first` is the same run with `scenario.skip=1`.
    """
    folder, recipe = open_run(run, overrides)
    if without_first is not None:
        other, other_recipe = open_run(without_first, overrides)
        differences = [key for key in differences_between(other_recipe, recipe) if not key.startswith("evaluation.")]
        if differences != ["scenario.skip is 1 there and 0 here"]:
            found = "; ".join(differences) or "the recipes are equal"
            raise UserError(f"{without_first} must differ from {run} in scenario.skip=1 alone, but {found}")
    result = probe_saved_models(folder, recipe)
    if without_first is not None:
        reference = probe_saved_models(other, other_recipe)
        result |= first_task_effects(result["accuracy_matrix"], reference["accuracy_matrix"])
    for name in "forgetting", "forward_transfer", "task_exclusion_difference":
        if name in result:
            log.info("%s: %.2f", name.replace("_", " ").capitalize(), result[name])

    def write() -> None:
        with replacing(folder.path / "evaluation.json") as file:
            file.write(json.dumps(result, indent=2).encode())

    ranks.on_first(write)
    log.info("Results are in %s", folder.path / "evaluation.json")
    return result


def open_run(run: str | Path, overrides: Overrides) -> tuple[RunFolder, Recipe]:
    folder = RunFolder(run)
    if not folder.summary()["finished"]:
        raise UserError(f"the run in {run} has not finished: run its command again first")
    recipe = load_recipe(folder.path / "recipe.yaml", overrides)
    for difference in differences_between(folder.recipe(), recipe):
        if difference.startswith("evaluation.online_every"):
            raise UserError("evaluation.online_every probes during training: give it to `onward run`")
        if not difference.startswith(("evaluation.", "views.probe.", "train.precision")):
            raise UserError(f"{run} was trained otherwise ({difference}): only the `evaluation` keys may change")
    return folder, recipe


def probe_saved_models(folder: RunFolder, recipe: Recipe) -> Result:
    hardware = Hardware(recipe.train)
    show_messages()
    tasks = plan_tasks(recipe, open_datasets(recipe))
    if tasks.provenance["fingerprint"] != folder.summary()["provenance"]["data"]["fingerprint"]:
        raise UserError(f"{recipe.data.root} is not the data that {folder.path} was trained on: set data.root to that")
    saved = SavedBackbone(recipe, Plan(len(tasks.class_names), len(tasks.stages)))
    hardware.place(saved)
    results = []
    with RepresentationEvaluator(saved, tasks, hardware) as evaluator:
        for index in range(len(tasks.stages)):
            saved.load(folder.model_path(index))
            results.append(evaluator.analyse(index)[0])
            log.info("Task %d/%d: %s", index + 1, len(tasks.stages), describe(results[-1]))
    return {**curves(results), **evaluator.overall(results), "tasks": results}
