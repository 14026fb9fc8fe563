"""`onward check [RECIPE]`: what this machine can do, and what a recipe would."""

import argparse
from collections.abc import Sequence
from pathlib import Path


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="onward check",
        description="Show what is installed and usable. With a recipe, also its keys, its tasks and its views.",
    )
    parser.add_argument("recipe", nargs="?", help="a YAML file or a shipped recipe's name; without one they are listed")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="as for `onward run`")
    parser.add_argument("--picture", type=Path, metavar="PNG", help="where to draw the views (default: NAME-views.png)")
    args = parser.parse_intermixed_args(argv)
    from . import machine, preview

    machine.show()
    if args.recipe is None:
        preview.list_recipes()
    else:
        preview.show(args.recipe, args.overrides, args.picture or Path(f"{Path(args.recipe).stem}-views.png"))
