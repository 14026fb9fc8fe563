"""`onward predict RUN IMAGES`: classify new images with a run's model."""

import argparse
from collections.abc import Sequence

from .saved_model import add_task, split_off_digest


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="onward predict", description="Classify images with a run's model, and write the best classes as CSV."
    )
    add = parser.add_argument
    add("run", help="a run folder")
    add("images", nargs="+", metavar="IMAGES", help="image files, or folders that are searched at any depth")
    add("--out", default="predictions.csv", metavar="FILE.csv", help="where to write (default: predictions.csv)")
    add("--top", type=int, default=5, metavar="K", help="how many classes to give for each image (default: 5)")
    add_task(parser)
    add("--bit-depth", type=int, metavar="N", help="how many bits of 16-bit images hold data (default: the run's)")
    args = parser.parse_intermixed_args(argv)
    images, digest = split_off_digest(args.images)
    if not images:
        parser.error("give image files, or a folder that holds some")
    from ..workflows.predict import predict

    predict(args.run, images, args.out, args.top, args.task, digest, args.bit_depth)
