"""`onward convert`: turn a data set into FFCV shards."""

import argparse
import logging
from collections.abc import Sequence

from ..data.protocols import CLASS_LISTS
from ..data.shards.layout import INDEX, Encoding


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="onward convert", description="Turn a data set into FFCV shards.")
    add = parser.add_argument
    add("source", help="an image folder, a Parquet folder, a CSV manifest, or digits, cifar10, cifar100 or svhn")
    add("out", help="the folder to make; train on it with data.root=OUT")
    add("--classes", help=f"a count, a file with one class a line, or one of {', '.join(CLASS_LISTS)} (default: all)")
    for option, default, purpose in (
        ("--max-side", Encoding.max_side, "shrink an image whose longer side is over N pixels"),
        ("--jpeg-quality", Encoding.jpeg_quality, "quality of large images, from 1 to 100"),
        ("--lossless-side", Encoding.lossless_side, "store an image of up to N x N pixels without JPEG"),
    ):
        add(option, type=int, default=default, metavar="N", help=f"{purpose} (default: {default})")
    add("--skip-bad", action="store_true", help="leave out unreadable images, and record them in the index")
    add("--overwrite", action="store_true", help="replace the shards that OUT holds")
    return parser


def main(argv: Sequence[str]) -> None:
    args = parser().parse_args(argv)
    encoding = Encoding(args.max_side, args.jpeg_quality, args.lossless_side)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("onward").setLevel(logging.INFO)

    from ..data import convert  # loads torch, which --help should not wait for

    shards = convert(
        args.source, args.out, classes=args.classes, encoding=encoding, skip_bad=args.skip_bad, overwrite=args.overwrite
    )
    print(
        f"{args.out}: {len(shards.class_names):,} classes, {len(shards.train):,} training and "
        f"{len(shards.test):,} test images. Train on it with data.root={args.out}"
    )
    if skipped := shards.provenance["skipped"]:
        print(f"Left out {skipped:,} bad images. The column `skipped` of {INDEX} gives the reason for each.")
