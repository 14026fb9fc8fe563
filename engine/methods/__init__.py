"""The methods, by the name that `method.name` gives them."""

from .base import Losses, Method, Phase, Plan, Task
from .incremental.baseline import Baseline, Pass
from .incremental.co2l import Co2L
from .incremental.icarl import ICaRL
from .incremental.il import BSCE, ILBaseline
from .incremental.podnet import PODNet
from .incremental.references import FineTuning, Joint, Replay
from .incremental.ucir import UCIR
from .representation.contrastive import SimCLR, SupCon
from .representation.objective import Objective
from .representation.predictive import BYOL, SimSiam
from .representation.redundancy import BarlowTwins, VICReg
from .representation.supervised import SL, SLMLP, TReX

__all__ = ["METHODS", "Baseline", "Losses", "Method", "Objective", "Pass", "Phase", "Plan", "Task"]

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
