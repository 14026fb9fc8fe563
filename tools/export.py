"""`onward export RUN`: write a run's model for use without Onward."""

import argparse
from collections.abc import Sequence


def vouched_digest(typed: str) -> str:
    if not typed.startswith("code_digest="):
        raise argparse.ArgumentTypeError(f"an export takes one run, and no override such as '{typed}'")
    return typed.removeprefix("code_digest=")


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="onward export",
        description="Write a run's backbone as safetensors, and its whole model for torch.export and ONNX.",
    )
    parser.add_argument("run", help="a run folder")
    parser.add_argument("--out", metavar="FOLDER", help="where to write (default: RUN/export)")
    parser.add_argument("--task", type=int, metavar="N", help="the model after task N, from 1 (default: the last)")
    parser.add_argument(
        "digest",
        nargs="?",
        type=vouched_digest,
        metavar="code_digest=DIGEST",
        help="the run's own digest, to export with code that you have edited since in a way that changes no result",
    )
    args = parser.parse_intermixed_args(argv)
    from ..workflows.export import export

    export(args.run, args.out, args.task, args.digest)
