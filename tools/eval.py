"""`onward eval RUN`: probe a run's saved models, or score its classifier on other data."""

import argparse
from collections.abc import Sequence

from .saved_model import add_task, split_off_digest

ONLY_WITH_ON = "task", "test_split", "class_level", "bit_depth"


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="onward eval",
        description="Probe the backbone that a run saved after each task, or score its classifier on other data.",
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
    add = parser.add_argument
    add("--on", metavar="DATA", help="score the run's classifier on this data set, matching its classes by name")
    add_task(parser)
    add("--test-split", metavar="NAME", help="which split of DATA to score (default: as for data.root)")
    add("--class-level", type=int, metavar="N", help="which level of DATA's nested folders names the classes, from 1")
    add("--bit-depth", type=int, metavar="N", help="how many bits of 16-bit images hold data (default: the run's)")
    args = parser.parse_intermixed_args(argv)
    if args.on is None:
        if stray := [option for option in ONLY_WITH_ON if getattr(args, option) is not None]:
            parser.error(f"--{stray[0].replace('_', '-')} goes with --on DATA")
        from ..workflows.evaluate import evaluate

        evaluate(args.run, args.overrides, args.without_first, args.out)
        return
    overrides, digest = split_off_digest(args.overrides)
    if overrides or args.without_first:
        parser.error(
            f"--on scores the classifier as it is: leave out {overrides[0] if overrides else '--without-first'}"
        )
    from ..data.dataset import Reading
    from ..workflows.evaluate_on import evaluate_on

    reading = Reading(class_level=args.class_level, bit_depth=args.bit_depth, test_split=args.test_split)
    evaluate_on(args.run, args.on, reading, args.task, digest, args.out)
