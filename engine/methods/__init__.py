"""The methods, by the name that `method.name` gives them."""

from ..errors import UserError, suggestion
from ..models.adapted import adopt_batch_norms
from ..models.backbones import Backbone
from ..recipe import Recipe
from ..user_code import imported_class, is_import_path
from .base import Losses, Method, Phase, Plan, Task
from .incremental.baseline import Baseline, Pass
from .incremental.co2l import Co2L
from .incremental.framework import WithFramework
from .incremental.icarl import ICaRL
from .incremental.il import BSCE, ILBaseline
from .incremental.podnet import PODNet
from .incremental.references import FineTuning, Joint, Replay
from .incremental.ucir import UCIR
from .representation.contrastive import SimCLR, SupCon
from .representation.objective import Objective
from .representation.predictive import BYOL, SimSiam
from .representation.redundancy import BarlowTwins, VICReg
from .representation.strategies import STRATEGIES
from .representation.supervised import SL, SLMLP, TReX

__all__ = ["METHODS", "Baseline", "Losses", "Method", "Objective", "Pass", "Phase", "Plan", "Task", "build_method"]

METHODS: dict[str, type[Method]] = {
    "finetune": FineTuning,
    "replay": Replay,
    "joint": Joint,
    "icarl": ICaRL,
    "il": ILBaseline,
    "bsce": BSCE,
    "ucir": UCIR,
    "podnet": PODNet,
    "co2l": Co2L,
    "sl": SL,
    "slmlp": SLMLP,
    "trex": TReX,
    "supcon": SupCon,
    "simclr": SimCLR,
    "barlow": BarlowTwins,
    "simsiam": SimSiam,
    "byol": BYOL,
    "vicreg": VICReg,
}


def method_class(name: str) -> type[Method]:
    if name in METHODS:
        return METHODS[name]
    if not is_import_path(name):
        raise UserError(
            f"method.name must be one of {', '.join(METHODS)}, or your own as file.py:Class. "
            f"{suggestion(name, METHODS)}"
        )
    kind = imported_class("method.name", name, Method)
    if kind.phases is Method.phases:
        raise UserError(f"{name} must define phases(self, task), which yields each Phase to train")
    if kind.classifies and kind.classifiers is Method.classifiers:
        raise UserError(f"{name} sets `classifies`, so it must define classifiers(self)")
    return kind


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
