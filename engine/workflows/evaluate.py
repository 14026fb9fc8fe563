"""The representation analyses, on the models that a run has saved."""

from pathlib import Path
from typing import Any

from .. import ranks
from ..data.scenario import open_datasets, plan_tasks
from ..errors import UserError
from ..evaluation.evaluator import Result, curves, describe
from ..evaluation.representation import RepresentationEvaluator, first_task_effects
from ..loading.differences import differing_keys
from ..loading.recipes import Overrides, load_recipe
from ..recipe import Evaluation, Recipe
from ..runtime.busy_cores import sharing_busy_cores
from ..runtime.files import replacing, require_writable, typed_path
from ..runtime.hardware import Hardware
from ..runtime.progress import log, show_messages
from ..storage.evaluations import add_evaluation
from ..storage.models import load_method
from ..storage.probes import without_task_probes, write_task_probes
from ..storage.provenance import Data, data_differences, images_of
from ..storage.run_folder import RunFolder, for_saved_models
from .continuation import begun_by
from .train import data_of, names_code_digest

# Keys that may change after training, in the form of pydantic's `exclude`.
PROBING_KEYS: dict[str, Any] = {"evaluation": True, "views": {"probe"}, "train": {"precision"}}


def evaluate(
    run: str | Path, overrides: Overrides = (), without_first: str | Path | None = None, out: str | Path | None = None
) -> Result:
    """Probe each saved model of a finished run, and add the result to `evaluation.json` in `out` or the run's folder.

    `without_first` is the same run with `scenario.skip=1`. Returns what the file then holds.
    """
    folder, recipe = open_run(run, overrides)
    path = (typed_path(out) if out else folder.path) / "evaluation.json"
    hardware = Hardware(recipe.train)
    show_messages()
    ranks.on_first(lambda: require_writable(path.parent))
    if without_first is not None:
        other, other_recipe = open_run(without_first, overrides)
        differences = differences_beyond({"evaluation": True, "scenario": {"skip"}}, other_recipe, recipe)
        if (other_recipe.scenario.skip, recipe.scenario.skip) != (1, 0):
            differences.append(f"scenario.skip is {other_recipe.scenario.skip} there and {recipe.scenario.skip} here")
        if changed := data_differences(trained_on(other) | {"transfer": {}}, trained_on(folder)):
            differences.append("its data differs" if "data" in changed else f"it has other {changed[0]}")
        if differences:
            found = "; ".join(differences)
            raise UserError(f"{without_first} must differ from {run} in scenario.skip=1 alone, but {found}")
        unprobed = other_recipe.model_copy(update={"evaluation": Evaluation()})
        reference = probe_saved_models(other, unprobed, hardware, first=1)
    result = probe_saved_models(folder, recipe, hardware)
    if without_first is not None:
        result |= first_task_effects(result["accuracy_matrix"], reference["accuracy_matrix"])
    for name in "forgetting", "forward_transfer", "task_exclusion_difference":
        if name in result:
            log.info("%s: %.2f", name.replace("_", " ").capitalize(), result[name])
    probed, result["tasks"] = result["tasks"], without_task_probes(result["tasks"])
    # Outside the run's folder, an earlier file may be another run's.
    result, kept = ranks.on_first(lambda: add_evaluation(path, result, path.parent.resolve() == folder.path.resolve()))
    ranks.on_first(lambda: replace_probes(path, kept, probed))
    log.info("Results are in %s%s", path, f". The earlier ones are kept in {kept}" if kept else "")
    return result


def replace_probes(path: Path, kept: Path | None, results: list[Result]) -> None:
    """The earlier table stays beside the earlier evaluation, if that was kept."""
    table = path.with_name(f"{path.stem}-probes.parquet")
    if kept and table.exists():
        with replacing(kept.with_name(f"{kept.stem}-probes.parquet")) as file:
            file.write(table.read_bytes())
    write_task_probes(table, results)


def open_run(run: str | Path, overrides: Overrides) -> tuple[RunFolder, Recipe]:
    folder = RunFolder(run)
    if not folder.summary()["finished"]:
        raise UserError(f"the run in {run} has not finished: run its command again first")
    trained = folder.recipe()
    recipe = load_recipe(trained.model_dump(mode="json"), overrides)
    if recipe.evaluation.online_every != trained.evaluation.online_every:
        raise UserError("evaluation.online_every probes during training: give it to `onward run`")
    if differences := differences_beyond(PROBING_KEYS, trained, recipe):
        raise UserError(
            f"{run} was trained otherwise ({'; '.join(differences)}): only the `evaluation` keys may change"
        )
    return folder, for_saved_models(recipe, recipe.code_digest if names_code_digest(overrides) else None)


def trained_on(folder: RunFolder) -> Data:
    return folder.summary()["provenance"]["data"]


def differences_beyond(allowed: dict[str, Any], there: Recipe, here: Recipe) -> list[str]:
    return list(differing_keys(*(recipe.model_dump(mode="json", exclude=allowed) for recipe in (there, here))))


def probe_saved_models(folder: RunFolder, recipe: Recipe, hardware: Hardware, first: int | None = None) -> Result:
    """All of them, or the first so many."""
    tasks = plan_tasks(recipe, open_datasets(recipe), begun_by(folder.summary()) if recipe.continue_from else None)
    if data_differences(images_of(trained_on(folder)), data_of(tasks)):
        raise UserError(f"{recipe.data.root} is not the data that {folder.path} was trained on: set data.root to that")
    results = []
    with sharing_busy_cores(), RepresentationEvaluator(recipe, tasks, hardware) as evaluator:
        for index in range(len(tasks.stages))[:first]:
            method = load_method(folder, index, recipe, features_only=True, device=hardware.device)
            results.append(evaluator.analyse(method, index)[0])
            log.info("%s, task %d/%d: %s", folder.path, index + 1, len(tasks.stages), describe(results[-1]))
    return {**curves(results), **evaluator.overall(results), "tasks": results}
