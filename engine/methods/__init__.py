"""The methods, by the name that `method.name` gives them."""

from ..recipe import Recipe
from .base import Method
from .baseline import Baseline
from .co2l import Co2L
from .framework import WithFramework
from .icarl import ICaRL
from .il import BSCE, ILBaseline
from .podnet import PODNet
from .references import FineTuning, Joint, Replay
from .ucir import UCIR

METHODS: dict[str, type[Baseline]] = {
    "finetune": FineTuning,
    "replay": Replay,
    "joint": Joint,
    "icarl": ICaRL,
    "il": ILBaseline,
    "bsce": BSCE,
    "ucir": UCIR,
    "podnet": PODNet,
    "co2l": Co2L,
}


def build_method(recipe: Recipe, classes: int) -> Method:
    method = METHODS[recipe.method.name](recipe, classes)
    return WithFramework(method, recipe.framework) if recipe.framework else method
