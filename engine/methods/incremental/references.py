"""The yardsticks of every comparison."""

import sys

from ...recipe import Memory, Recipe
from ..task import Plan
from .baseline import Baseline


class Replay(Baseline):
    """Cross-entropy on the task and the exemplars."""

    takes_mixed_labels = True
    revisits_classes = True


class FineTuning(Baseline):
    """The lower bound: nothing is remembered."""

    begins_as = "replay"
    takes_mixed_labels = True
    revisits_classes = True

    def __init__(self, recipe: Recipe, plan: Plan) -> None:
        super().__init__(recipe.model_copy(update={"memory": Memory()}), plan)


class Joint(Baseline):
    """The upper bound: everything is remembered."""

    begins_as = "replay"
    takes_mixed_labels = True
    revisits_classes = True

    def __init__(self, recipe: Recipe, plan: Plan) -> None:
        everything = Memory(per_class=sys.maxsize, selection="random")
        super().__init__(recipe.model_copy(update={"memory": everything}), plan)
