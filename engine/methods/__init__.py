"""The methods, by the name that `method.name` gives them."""

from .base import Method, frozen_copy, teacher_copy
from .incremental.agem import AGEM
from .incremental.baseline import Baseline, Pass
from .incremental.bic import BiC
from .incremental.co2l import Co2L
from .incremental.der import DER, MEMO
from .incremental.er import ER, ERACE, DERpp
from .incremental.ewc import EWC
from .incremental.fetril import FeTrIL
from .incremental.foster import FOSTER
from .incremental.icarl import ICaRL
from .incremental.il import BSCE, ILBaseline
from .incremental.lwf import LwF
from .incremental.podnet import PODNet
from .incremental.references import FineTuning, Joint, Replay
from .incremental.ucir import UCIR
from .incremental.wa import WA
from .phase import Group, Losses, Phase
from .pretrained.aper import APER
from .pretrained.coda import CODAPrompt
from .pretrained.dualprompt import DualPrompt
from .pretrained.ease import EASE
from .pretrained.fecam import FeCAM
from .pretrained.inflora import InfLoRA
from .pretrained.l2p import L2P
from .pretrained.ranpac import RanPAC
from .pretrained.simplecil import SimpleCIL
from .pretrained.slca import SLCA
from .representation.contrastive import SimCLR, SupCon
from .representation.moco import MoCo
from .representation.objective import Objective, ObjectiveOptions
from .representation.predictive import BYOL, SimSiam
from .representation.redundancy import BarlowTwins, VICReg
from .representation.supervised import SL, SLMLP, TReX
from .representation.swav import SwAV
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
    "lwf": LwF,
    "ewc": EWC,
    "bic": BiC,
    "wa": WA,
    "der": DER,
    "memo": MEMO,
    "foster": FOSTER,
    "fetril": FeTrIL,
    "er": ER,
    "derpp": DERpp,
    "erace": ERACE,
    "agem": AGEM,
    "simplecil": SimpleCIL,
    "aper": APER,
    "ranpac": RanPAC,
    "fecam": FeCAM,
    "l2p": L2P,
    "dualprompt": DualPrompt,
    "coda": CODAPrompt,
    "slca": SLCA,
    "ease": EASE,
    "inflora": InfLoRA,
    "sl": SL,
    "slmlp": SLMLP,
    "trex": TReX,
    "supcon": SupCon,
    "simclr": SimCLR,
    "barlow": BarlowTwins,
    "simsiam": SimSiam,
    "byol": BYOL,
    "vicreg": VICReg,
    "moco": MoCo,
    "swav": SwAV,
}
