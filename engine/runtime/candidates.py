"""Faster paths that must prove themselves on the user's GPU before a run takes them, and each card's verdicts."""

import hashlib
import json
from collections.abc import Collection
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple, get_args

import torch

from .. import ranks
from ..recipe import Candidate
from .files import cache_folder, replacing

CANDIDATES: tuple[Candidate, ...] = get_args(Candidate)
JOINT: Candidate = "overlapped_collectives"  # all ranks hold its trial together
INTERLEAVED: Candidate = "interleaved_runs"


class InUse:
    """For the whole process. Compiled code is guarded on these."""

    fused_norm = False  # BatchNorm, its ReLU and a gate as one multiply-add, with Triton's reductions
    gathered_pooling = False  # the stem's max-pooling with a backward pass that fuses
    merged_launches = False  # small kernels that do not depend on each other share a launch
    views_ahead = False  # the next batch's views are made on a side stream
    overlapped_collectives = False  # merged collectives, and gradients averaged during the backward pass
    interleaved_runs = False  # a sweep's runs share a GPU from one process


class Card(NamedTuple):
    """A device, the precision that it computes in, and how many work together."""

    device: torch.device
    dtype: torch.dtype
    ranks: int = 1


@dataclass(frozen=True)
class Verdict:
    accepted: bool
    reason: str


def use(candidates: Collection[str]) -> None:
    for name in CANDIDATES:
        setattr(InUse, name, name in candidates)
    if InUse.fused_norm or InUse.gathered_pooling:  # or every run would trace their backward passes anew
        torch._functorch.config.autograd_cache_allow_custom_autograd_functions = True


def verdict_path(name: str, card: Card) -> Path:
    """Another card, or another version of anything that makes its kernels, needs a trial of its own."""
    model = torch.cuda.get_device_name(card.device) if card.device.type == "cuda" else card.device.type
    together = card.ranks if name == JOINT else 1
    setting = json.dumps([model, together, str(card.dtype), torch.__version__, version("triton"), version("onward")])
    return cache_folder() / "candidates" / f"{name}-{hashlib.sha256(setting.encode()).hexdigest()[:12]}.json"


def stored_verdict(name: str, card: Card) -> Verdict | None:
    try:
        return Verdict(**json.loads(verdict_path(name, card).read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


def store_verdict(name: str, card: Card, verdict: Verdict) -> None:
    with replacing(verdict_path(name, card)) as file:
        file.write(json.dumps(asdict(verdict)).encode())


def accepted_on(card: Card) -> list[str]:
    return [name for name in CANDIDATES if (verdict := stored_verdict(name, card)) and verdict.accepted]


def accepted_everywhere(card: Card) -> list[str]:
    """All ranks must compile the same graph, so they take only what every card has accepted."""
    first, *others = ranks.from_each(accepted_on(card))
    return [name for name in first if all(name in accepted for accepted in others)]
