"""`onward tune RECIPE`: search a method's hyperparameters, and write the best as a recipe."""

import argparse
from collections.abc import Sequence
from importlib.util import find_spec

from ..errors import UserError
from ..runtime.files import typed_path


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="onward tune",
        description="Search hyperparameters on a hold-out from the training data. "
        "Run the same command again to go on, or several times at once to share the work.",
    )
    parser.add_argument("recipe", help="a YAML file, or a shipped recipe's name")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--trials", type=int, default=50, help="in the whole study (default: 50)")
    parser.add_argument("--study", help="its folder (default: the recipe's `out`, ending in -study)")
    parser.add_argument(
        "--space", action="append", default=[], metavar="key=[a,b]", help="search these and not the paper's; repeatable"
    )
    args = parser.parse_intermixed_args(argv)
    if args.trials < 1:
        raise UserError("--trials must be at least 1")
    if find_spec("optuna") is None:
        raise UserError("tuning needs Optuna: pip install optuna")
    from ..loading.recipes import load_recipe, parse_override
    from ..workflows.tune import Tuner

    recipe = load_recipe(args.recipe, args.overrides)
    space = dict(map(parse_override, args.space))
    for key, values in space.items():
        if not isinstance(values, list) or not values:
            raise UserError(f"--space {key} takes a list of values, such as {key}=[1,2,4]")
    best = Tuner(recipe, typed_path(args.study or f"{recipe.out}-study"), space).search(args.trials)
    print(f"Train it with: onward run {best}")
