"""The method that a recipe describes, with its wrapper."""

from ..errors import UserError
from ..methods import Baseline, Method, Objective, Plan
from ..methods.incremental.framework import WithFramework
from ..methods.representation.strategies import STRATEGIES
from ..models.adapted import adopt_batch_norms
from ..models.backbones import Backbone
from ..recipe import Recipe
from .classes import method_class


def build_method(recipe: Recipe, plan: Plan) -> Method:
    name, kind = recipe.method.name, method_class(recipe.method.name)
    if kind.needs_maps and recipe.model.is_foreign:
        raise UserError(
            f"{name} needs feature maps, and {recipe.model.backbone} gives only features: choose one of Onward's "
            "ResNets, or a method such as ucir"
        )
    method = kind(recipe, plan)
    if not isinstance(getattr(method, "backbone", None), Backbone):
        raise UserError(f"{name} must set self.backbone = build_backbone(recipe), from onward.models.backbones")
    adopt_batch_norms(method)
    if recipe.framework:
        if not isinstance(method, Baseline):
            raise UserError(f"the framework wraps class-incremental methods, and {name} is not one")
        return WithFramework(method, recipe.framework)
    if isinstance(method, Objective) and method.options.strategy in STRATEGIES:
        return STRATEGIES[method.options.strategy](method)
    return method
