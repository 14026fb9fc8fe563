"""The arguments that choose one of a run's saved models."""

import argparse

DIGEST = "code_digest="


def add_task(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--task", type=int, metavar="N", help="the model after task N, from 1 (default: the last)")


def split_off_digest(words: list[str]) -> tuple[list[str], str | None]:
    """The other words, and the digest with which the user vouches for code that was edited since the run."""
    digests = [word.removeprefix(DIGEST) for word in words if word.startswith(DIGEST)]
    return [word for word in words if not word.startswith(DIGEST)], digests[-1] if digests else None
