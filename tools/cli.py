"""The `onward` command. A subcommand's module is imported only when it is called, so that `--help` is instant."""

import argparse
import importlib
from collections.abc import Mapping, Sequence

from ..errors import exit_on_user_error
from ..runtime.encoding import restart_in_utf8

COMMANDS = {
    "run": ("onward.run", "train a recipe"),
    "sweep": ("onward.tools.sweep", "train a grid of recipes, overrides and seeds"),
    "report": ("onward.tools.report", "turn runs into a table and plots"),
    "check": ("onward.tools.check", "show what this machine can do, and what a recipe would"),
    "export": ("onward.tools.export", "write a run's model for use elsewhere"),
    "predict": ("onward.tools.predict", "classify new images with a run's model"),
    "eval": ("onward.tools.eval", "probe a run's models, or score it on other data"),
    "tune": ("onward.tools.tune", "search a recipe's hyperparameters"),
    "convert": ("onward.tools.convert", "turn a data set into FFCV shards"),
    "keys": ("onward.tools.keys", "list every recipe key"),
    "bench": ("onward.tools.bench", "time Onward beside stock PyTorch"),
}


def dispatch(program: str, commands: Mapping[str, tuple[str, str]], argv: Sequence[str] | None) -> None:
    """Call `main(arguments)` in the module that `commands` gives for the first argument."""
    parser = argparse.ArgumentParser(
        prog=program,
        epilog="commands:\n" + "\n".join(f"  {name:10}{purpose}" for name, (_, purpose) in commands.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", nargs="?", choices=commands)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help=f"see `{program} COMMAND --help`")
    args = parser.parse_args(argv)
    if args.command is None:
        parser.exit(2, parser.format_help())
    importlib.import_module(commands[args.command][0]).main(args.arguments)


def main(argv: Sequence[str] | None = None) -> None:
    if argv is None:
        restart_in_utf8()
    with exit_on_user_error():
        dispatch("onward", COMMANDS, argv)
