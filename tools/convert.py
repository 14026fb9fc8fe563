"""`onward convert`: turn a data set into FFCV shards."""

import argparse
import logging
import sys
from collections.abc import Sequence
from dataclasses import fields

from ..data.protocols import CLASS_LISTS
from ..data.shards.layout import INDEX, Encoding


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="onward convert", description="Turn a data set into FFCV shards.")
    add = parser.add_argument
    add("source", help="a data set's folder, a manifest, or a name such as cifar100 or hf:OWNER/NAME")
    add("out", help="the folder to make; train on it with data.root=OUT")
    add("--classes", help=f"a count, a file with one class a line, or one of {', '.join(CLASS_LISTS)} (default: all)")
    add("--class-level", type=int, metavar="N", help="which level of nested folders names the classes, from 1")
    add("--bit-depth", type=int, metavar="N", help="how many bits of 16-bit images hold data (default: as they use)")
    add("--test-split", metavar="NAME", help="which of the source's splits to test on (default: val, or else test)")
    add("--allow-test-copies", action="store_true", help="accept many test images that are copies of training images")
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
    logging.basicConfig(format="%(message)s")
    logging.getLogger("onward").setLevel(logging.INFO)
    try:
        from ..data import convert  # loads torch, which --help should not wait for

        options = dict(vars(args))
        encoding = Encoding(**{field.name: options.pop(field.name) for field in fields(Encoding)})
        shards = convert(encoding=encoding, **options)
    except KeyboardInterrupt:
        print(
            f"onward: interrupted, with nothing half-written in {args.out}. Run it again to convert.", file=sys.stderr
        )
        raise SystemExit(130) from None
    print(
        f"{args.out}: {len(shards.class_names):,} classes, {len(shards.train):,} training and "
        f"{len(shards.test):,} test images. Train on it with data.root={args.out}"
        + (" data.allow_test_copies=true" if args.allow_test_copies else "")
    )
    if skipped := shards.provenance["skipped"]:
        print(f"Left out {skipped:,} bad images. The column `skipped` of {INDEX} gives the reason for each.")
