"""A pretrained backbone sees images normalised as they were when it was trained."""

from pathlib import Path

from ..models.foreign import TimmOptions
from ..recipe import Recipe
from ..runtime.files import typed_path
from .layers import Layer, Tree, stacked, value_at
from .yaml_files import read_yaml

STATISTICS = "mean", "std"


def own_normalisation(recipe: Recipe, layers: list[Layer]) -> Tree:
    """The keys of `data` that the backbone's weights bring, in place of values that were merely inherited."""
    inherited = [key for key in STATISTICS if not is_chosen(f"data.{key}", layers)]
    own = statistics_of_weights(recipe) if inherited else {}
    return {key: own[key] for key in inherited if key in own}


def is_chosen(key: str, layers: list[Layer]) -> bool:
    """Whether its value is the user's, or comes from a recipe that already had these weights."""
    last = max((index for index, layer in enumerate(layers) if key in layer.keys), default=None)
    if last is None:
        return False
    return key in layers[last].chosen or weights_named(layers[: last + 1]) == weights_named(layers)


def weights_named(layers: list[Layer]) -> list[object]:
    return [value_at(stacked(layers), "model", key) or None for key in ("backbone", "pretrained", "weights")]


def statistics_of_weights(recipe: Recipe) -> Tree:
    model = recipe.model
    if model.weights and (run := run_holding(typed_path(model.weights))):
        saved = read_yaml(run / "recipe.yaml")
        return {key: value for key in STATISTICS if isinstance(saved, dict) and (value := value_at(saved, "data", key))}
    return model.normalisation() if isinstance(model, TimmOptions) and model.loads_weights else {}


def run_holding(weights: Path) -> Path | None:
    """The run folder that `model.weights` names, or whose saved model it names."""
    folder = weights.parent if weights.name == "model.safetensors" else weights
    folder = weights.parent.parent if weights.match("tasks/*.safetensors") else folder
    return folder if (folder / "recipe.yaml").is_file() else None
