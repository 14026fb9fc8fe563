"""`onward keys`, which writes docs/keys.md."""

import argparse
from collections.abc import Sequence


def main(argv: Sequence[str]) -> None:
    argparse.ArgumentParser(prog="onward keys", description="List every recipe key, as Markdown.").parse_args(argv)
    from .page import page  # late, so that `--help` does not wait for torch

    print(page())
