"""`onward bench`: Onward and its parts, timed beside what they replace."""

from collections.abc import Sequence

from ..cli import dispatch

BENCHMARKS = {
    "RECIPE": ("onward.tools.bench.training", "training steps beside stock PyTorch; see `onward bench digits --help`"),
    "augment": ("onward.tools.bench.augment", "fused views beside torchvision on PIL images"),
    "data": ("onward.tools.bench.data", "conversion and loading beside ImageFolder and DataLoader"),
    "kernels": ("onward.tools.bench.kernels", "fused losses beside eager and compiled PyTorch"),
    "knn": ("onward.tools.bench.knn", "the 42 k-NN probes"),
}


def main(argv: Sequence[str]) -> None:
    names_recipe = argv and argv[0] not in (*BENCHMARKS, "-h", "--help")
    dispatch("onward bench", BENCHMARKS, ["RECIPE", *argv] if names_recipe else argv)
