"""The methods, by the name that `method.name` gives them."""

from .base import Method, frozen_copy, teacher_copy
from .incremental.baseline import Baseline, Pass
from .incremental.co2l import Co2L
from .incremental.icarl import ICaRL
from .incremental.il import BSCE, ILBaseline
from .incremental.podnet import PODNet
from .incremental.references import FineTuning, Joint, Replay
from .incremental.ucir import UCIR
from .phase import Group, Losses, Phase
from .representation.contrastive import SimCLR, SupCon
from .representation.objective import Objective, ObjectiveOptions
from .representation.predictive import BYOL, SimSiam
from .representation.redundancy import BarlowTwins, VICReg
from .representation.supervised import SL, SLMLP, TReX
from .task import Plan, Task

__all__ = [
    "METHODS",
    "Baseline",
    "Group",
    "Losses",
    "Method",
    "Objective",
    "ObjectiveOptions",
    "Pass",
    "Phase",
    "Plan",
    "Task",
    "frozen_copy",
    "teacher_copy",
]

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
