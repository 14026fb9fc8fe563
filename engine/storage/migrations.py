"""From what release 0.1 wrote, checkpoints and run folders of format 1, to today's."""

import sys
from typing import Any

from torch import Tensor

from ..recipe import Recipe


def migrated_recipe(recipe: Recipe, written: Any) -> Recipe:
    """So that a run goes on as it began. `written` is its recipe.yaml, where iCaRL had only its classes' outputs."""
    match written:
        case {"method": {"name": "icarl"} as keys} if recipe.method.name == "icarl":
            if "outputs" not in {*keys, *recipe.method.model_fields_set}:
                return recipe.model_copy(update={"method": recipe.method.model_copy(update={"outputs": 1})})
    return recipe


def migrated_checkpoint(content: dict[str, Any]) -> dict[str, Any]:
    """Format 1 has no state from the task's start, only all tensors from the moment of saving.

    They stand in for it while the method's code runs again, and are put back at the interrupted phase.
    """
    phase = content["phase"]
    tensors = renamed(phase["tensors"])
    finished = {"steps": sys.maxsize, "changed": {}}
    interrupted = {
        **{key: phase[key] for key in ("steps", "totals", "scaler", "samples", "remembered")},
        "changed": tensors,
        "optimizer": by_position(phase["momentum"]),
    }
    return {
        **{key: content[key] for key in ("task", "metrics", "results", "kept_for_evaluation")},
        "kept_optimizer": by_position(content["kept_momentum"]),
        "start": {"tensors": tensors},
        "phases": [*[finished] * phase["index"], interrupted],
    }


def renamed(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """A wrapper used to hold its method, where now the method holds it."""
    inner = "baseline.", "learner."
    if not any(name.startswith(inner) for name in tensors):
        return tensors

    def new_name(name: str) -> str:
        if name.startswith(inner):
            return name.partition(".")[2]
        return f"wrapper.distillation_{name}" if name.startswith("predictor.") else f"wrapper.{name}"

    return {new_name(name): tensor for name, tensor in tensors.items()}


def by_position(momentum: list[Tensor]) -> dict[int, dict[str, Tensor]]:
    return {position: {"momentum_buffer": buffer} for position, buffer in enumerate(momentum)}
