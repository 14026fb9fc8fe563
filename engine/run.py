"""Train a recipe: `onward run`, `accelerate launch engine/run.py` and `accelerate launch -m onward.run`."""

import argparse
from collections.abc import Sequence

# Absolute, because this file also runs as a script.
import onward
from onward.errors import exit_on_user_error
from onward.runtime.encoding import restart_in_utf8


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="onward run", description="Train a recipe, or resume its unfinished run.")
    parser.add_argument("recipe", help="a YAML file, or a shipped recipe's name such as `digits`")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="for example train.epochs=10")
    args = parser.parse_args(argv)
    with exit_on_user_error():
        onward.train(args.recipe, args.overrides)
    from onward import ranks  # late, so that `--help` does not wait for torch

    ranks.leave()


if __name__ == "__main__":
    restart_in_utf8()
    main()
