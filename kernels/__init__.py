"""Fused losses, usable in any PyTorch code: Triton on a GPU, blocked torch and numba on a CPU."""

from .barlow_twins import barlow
from .moco import queue_contrast
from .pairwise import contrastive_distill, relation_distill, supcon
from .pod import pod_spatial

__all__ = ["barlow", "contrastive_distill", "pod_spatial", "queue_contrast", "relation_distill", "supcon"]
