"""`onward bench knn`: the 42 k-NN probes on random features."""

import argparse
from collections.abc import Sequence

import torch

from ...evaluation.knn import knn
from .loss_timing import peak_bytes
from .timing import median_seconds


def measure(bank_rows: int, query_rows: int, width: int, device: str) -> str:
    bank, queries = torch.randn(bank_rows, width, device=device), torch.randn(query_rows, width, device=device)
    labels = torch.randint(100, (bank_rows,), device=device)
    seconds = median_seconds({"knn": lambda: knn(bank, labels, queries)}, device, 1)["knn"]
    megabytes = peak_bytes(lambda: [knn(bank, labels, queries)], device) / 1e6
    return (
        f"{bank_rows:,} x {query_rows:,} x {width} on {device}: {seconds:.3f} s, {megabytes:.0f} MB beyond the features"
    )


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="onward bench knn", description="Time the 42 k-NN probes.")
    parser.add_argument("--bank", type=int, nargs="+", default=[50_000], help="one or more bank sizes")
    parser.add_argument("--queries", type=int, default=10_000)
    parser.add_argument("--width", type=int, default=512)
    args = parser.parse_args(argv)
    if min(*args.bank, args.queries, args.width) < 1:
        parser.error("--bank, --queries and --width must be at least 1")
    for rows in args.bank:
        print(measure(rows, args.queries, args.width, "cuda" if torch.cuda.is_available() else "cpu"), flush=True)
