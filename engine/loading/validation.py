"""From merged keys to a `Recipe` whose `method` and `model` have the keys of the classes that they name."""

from functools import lru_cache

from pydantic import ValidationError, create_model

from ..errors import UserError
from ..methods.incremental.gates import GatedOptions
from ..recipe import MethodOptions, Model, Recipe
from .classes import backbone_options, method_class
from .code_digests import code_digest
from .layers import CODE_KEYS, Tree, merge, value_at
from .mistakes import explain_all, explain_missing_method
from .user_code import options_class


def validate(tree: Tree) -> Recipe:
    name, backbone = (value_at(tree, *key) for key in CODE_KEYS)
    if name is None:
        raise UserError(explain_missing_method(tree))
    method = options_class(method_class(str(name)), MethodOptions)
    model = Model if backbone is None else backbone_options(str(backbone))
    if model is Model and value_at(tree, "model", "gates") not in (None, "none"):
        model = GatedOptions
    if tree.get("code_digest") is None:
        tree = tree | {"code_digest": code_digest(name, backbone)}
    views = tree.get("views")
    if isinstance(views, dict) and all(isinstance(views.get(view), dict) for view in ("first", "second")):
        tree = merge(tree, {"views": {"second": views["first"] | views["second"]}})
    schema = recipe_class(method, model)
    try:
        return schema.model_validate(tree)
    except ValidationError as error:
        raise UserError(explain_all(error, tree, schema)) from None


@lru_cache(maxsize=64)
def recipe_class(method: type[MethodOptions], model: type[Model]) -> type[Recipe]:
    return create_model("Recipe", __base__=Recipe, method=(method, ...), model=(model, Model()))
