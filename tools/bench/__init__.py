"""`onward bench`: Onward's parts, timed beside what they replace."""

from collections.abc import Sequence

from ..cli import dispatch

BENCHMARKS = {
    "augment": ("onward.tools.bench.augment", "fused views beside torchvision on PIL images"),
    "data": ("onward.tools.bench.data", "conversion and loading beside ImageFolder and DataLoader"),
    "kernels": ("onward.tools.bench.kernels", "fused losses beside eager and compiled PyTorch"),
}


def main(argv: Sequence[str]) -> None:
    dispatch("onward bench", BENCHMARKS, argv)
