"""The method that a recipe describes, with its wrapper and its starting weights."""

from typing import Any

from ..errors import UserError
from ..methods import Baseline, Method, Objective, Plan
from ..methods.incremental.framework import MurataFramework
from ..methods.representation.strategies import STRATEGIES
from ..models.adapted import Adapted, adopt_batch_norms
from ..models.backbones import Backbone, started
from ..models.norm import normalise_per_rank
from ..models.randomness import adopt_dropouts
from ..recipe import Recipe
from ..runtime.seeding import seeded
from .classes import method_class


def build_method(recipe: Recipe, plan: Plan) -> Method:
    """On the CPU, so that its initial weights are the same for every device."""
    name, kind = recipe.method.name, method_class(recipe.method.name)
    with seeded(recipe.seed):
        method = kind(recipe, plan)
        if not isinstance(getattr(method, "backbone", None), Backbone):
            raise UserError(f"{name} must set self.backbone = build_backbone(recipe), from onward.models.backbones")
        if not any(vars(module).get("is_started") for module in method.backbone.modules()):  # the method's own
            started(method.backbone, recipe.model)
        if kind.needs_maps and isinstance(method.backbone, Adapted):
            raise UserError(
                f"{name} needs feature maps, and {recipe.model.backbone} gives only features: choose one of Onward's "
                "ResNets, or a method such as ucir"
            )
        if recipe.framework:
            if not isinstance(method, Baseline):
                raise UserError(f"the framework wraps class-incremental methods, and {name} is not one")
            method.wrapper = MurataFramework(method, recipe.framework)
        elif isinstance(method, Objective) and method.options.strategy in STRATEGIES:
            strategies: dict[str, Any] = {**STRATEGIES, **method.own_strategies}
            method.wrapper = strategies[method.options.strategy](method)
    adopt_layers(method)
    return method.eval()


def adopt_layers(method: Method) -> None:
    """Make PyTorch's BatchNorm and dropout layers give the same results on any number of ranks."""
    adopt_batch_norms(method)
    adopt_dropouts(method)
    if method.recipe.train.batch_norm == "per_rank":
        normalise_per_rank(method)
