"""The methods, by the name that `method.name` gives them."""

from ..errors import UserError
from ..recipe import Recipe
from .base import Method, Plan
from .incremental.baseline import Baseline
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


def build_method(recipe: Recipe, plan: Plan) -> Method:
    method = METHODS[recipe.method.name](recipe, plan)
    if recipe.framework:
        if not isinstance(method, Baseline):
            raise UserError(f"the framework wraps class-incremental methods, and {recipe.method.name} is not one")
        return WithFramework(method, recipe.framework)
    if isinstance(method, Objective) and method.options.strategy in STRATEGIES:
        return STRATEGIES[method.options.strategy](method)
    return method
