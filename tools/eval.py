"""`onward eval RUN`: probe a run's saved models, whichever method trained them."""

import argparse
from collections.abc import Sequence


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="onward eval", description="Probe the backbone that a run saved after each task, into evaluation.json."
    )
    parser.add_argument("run", help="a run folder")
    parser.add_argument(
        "overrides", nargs="*", metavar="key=value", help="`evaluation` keys, such as evaluation.transfer=[cifar10]"
    )
    parser.add_argument(
        "--without-first",
        metavar="RUN",
        help="the same run with scenario.skip=1, for forward transfer and the task exclusion difference",
    )
    parser.add_argument("--out", metavar="FOLDER", help="where evaluation.json goes (default: the run's folder)")
    args = parser.parse_intermixed_args(argv)
    from ..workflows.evaluate import evaluate

    evaluate(args.run, args.overrides, args.without_first, args.out)
