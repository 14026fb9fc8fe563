"""`onward export RUN`: write a run's model for use without Onward."""

import argparse
from collections.abc import Sequence

from .saved_model import add_task, split_off_digest


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="onward export",
        description="Write a run's backbone as safetensors, and its whole model for torch.export and ONNX.",
    )
    parser.add_argument("run", help="a run folder")
    parser.add_argument("--out", metavar="FOLDER", help="where to write (default: RUN/export)")
    add_task(parser)
    parser.add_argument(
        "digest",
        nargs="*",
        metavar="code_digest=DIGEST",
        help="the run's own digest, to export with code that you have edited since in a way that changes no result",
    )
    args = parser.parse_intermixed_args(argv)
    others, digest = split_off_digest(args.digest)
    if others:
        parser.error(f"an export takes one run, and no override such as '{others[0]}'")
    from ..workflows.export import export

    export(args.run, args.out, args.task, digest)
