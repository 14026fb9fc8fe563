"""`onward sweep`: train a grid of recipes, overrides and seeds."""

import argparse
import os
import re
from collections.abc import Sequence
from pathlib import Path

from ...errors import UserError

EXAMPLES = """examples:
  onward sweep c100_podnet c100_podnet_ours --seeds 0 1 2 --grid scenario.increment=[10,5] --out runs/podnet
  onward sweep murata_cifar100 --dry-run
  onward sweep my-sweep.yaml train.epochs=10 --slurm --sbatch partition=gpu"""


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number above 0")
    return int(text)


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="onward sweep",
        description="Train a grid of recipes, overrides and seeds. The same command goes on with what is unfinished.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("words", nargs="*", metavar="RECIPE|SWEEP|key=value", help="recipes or one sweep, and overrides for all runs")
    add("--seeds", nargs="+", default=[], metavar="SEED", help="default: the sweep's, else each recipe's own")
    add("--grid", action="append", default=[], metavar="key=[a,b]", help="train each of these values; repeatable")
    add("--out", help="the sweep's folder (default: runs/<the sweep's name>, or runs/sweep)")
    add("--dry-run", action="store_true", help="check and list the runs, and train nothing")
    add("--per-device", type=positive, metavar="N", help="runs at once on each GPU, or on the CPU if there is none")
    add("--no-sharing", action="store_true", help="let each run train its own first task")
    add("--slurm", action="store_true", help="submit the runs to Slurm, and return")
    add("--sbatch", action="append", default=[], metavar="option=value", help="such as partition=gpu; repeatable")
    args = parser.parse_intermixed_args(argv)
    if args.sbatch and not args.slurm:
        raise UserError("--sbatch sets options for --slurm: give that too")
    strays = [word for word in args.seeds[1:] if re.search("[a-zA-Z]", word)]  # `--seeds` takes all that follows it
    args.words += strays
    args.seeds = [seed for word in args.seeds if word not in strays for seed in re.findall(r"[^\s,\[\]]+", word)]
    args.names = [word for word in args.words if "=" not in word or Path(word).is_file()]
    args.overrides = [word for word in args.words if word not in args.names]
    return args


def main(argv: Sequence[str]) -> None:
    args = parse(argv)
    # Runs are forks of this process, and CUDA does not survive a fork: so no import may start it.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    from ...runtime.signals import StopSignals

    with StopSignals().handled():
        from .command import sweep  # late, so that `--help` does not wait for torch

        sweep(args)
