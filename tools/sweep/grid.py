"""From a sweep file or from arguments to named runs."""

import itertools
import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, ValidationError, field_validator

from ...data.dataset import digest
from ...errors import UserError, suggestion
from ...loading.in_vain import Verdict, refuse
from ...loading.layers import override_layer, parse_override
from ...loading.limits import require_path
from ...loading.recipes import load_and_judge, present_code
from ...loading.yaml_files import SHIPPED, locate, read_yaml, recipes_near
from ...recipe import Recipe, Section, Seed, Text
from ...runtime.files import typed_path

MAX_RUNS = 10_000
NAME_BYTES = 200
SHIPPED_SWEEPS = SHIPPED / "sweeps"
Keys = dict[str, Any]


class Group(Section):
    recipes: list[Text] = Field(default_factory=list)
    seeds: list[Seed] = Field(default_factory=list)
    set: Keys = Field(default_factory=dict)
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(default_factory=dict)

    @field_validator("set", "grid", mode="before")
    @classmethod
    def dotted(cls, tree: Any) -> Any:
        """So that a key is the same key, whether it is written with dots or in sections."""
        if not isinstance(tree, dict):
            return tree
        keys: Keys = {}
        for key, value in tree.items():
            is_section = isinstance(value, dict) and value
            keys |= {f"{key}.{inner}": v for inner, v in cls.dotted(value).items()} if is_section else {key: value}
        return keys


class Sweep(Group):
    """A group's `recipes` and `seeds` replace the sweep's. Its `set` and `grid` add to them."""

    out: Text | None = None
    groups: list[Group] = Field(default_factory=list)

    @classmethod
    def of(cls, tree: Keys, source: str) -> Self:
        try:
            return cls.model_validate(tree)
        except ValidationError as error:
            problem = error.errors()[0]
        key, last = ".".join(map(str, problem["loc"])), str(problem["loc"][-1])
        if problem["type"] == "extra_forbidden":
            hint = suggestion(last, (cls if last == key else Group).model_fields)
            raise UserError(f"{source}: a sweep has no key '{key}'. {hint} A recipe's keys go under `set` or `grid`.")
        example = ", such as [a, b]" if problem["type"] == "list_type" else ""
        raise UserError(f"{source}: {key} is impossible: {problem['msg'].replace('Input', 'it', 1)}{example}")


@dataclass(frozen=True)
class Run:
    variant: str  # what runs that differ only in their seed are called
    recipe: Recipe
    code: str | None  # the digest of the user's code when the sweep began
    verdict: Verdict  # on the keys that the user set

    @property
    def name(self) -> str:
        return f"{self.variant}/seed{self.recipe.seed}"


def shipped_sweeps() -> list[str]:
    return sorted(path.stem for path in SHIPPED_SWEEPS.glob("*.yaml"))


def find_sweep(name: str) -> tuple[Path, Sweep] | None:
    """The sweep that `name` is, or None if it is a recipe."""
    require_path("recipe", name)
    try:
        path = locate(name, Path())
    except UserError:
        path = SHIPPED_SWEEPS / f"{name.removesuffix('.yaml')}.yaml"
        if not path.is_file():
            hint = suggestion(Path(name).stem, [*recipes_near(Path()), *shipped_sweeps()])
            raise UserError(f"'{name}' is not a file, a shipped recipe or a shipped sweep. {hint}") from None
    tree = read_yaml(path)
    is_sweep = isinstance(tree, dict) and tree.keys() & (Sweep.model_fields.keys() - {"out"})
    return (path, Sweep.of(tree, str(path))) if is_sweep else None


def read_runs(
    names: Sequence[str],
    overrides: Sequence[str] = (),
    grid: Sequence[str] = (),
    seeds: Sequence[str] = (),
    out: str | None = None,
) -> tuple[Path, list[Run]]:
    """The sweep's folder and its runs. Where the arguments and a file both set a key, the arguments win."""
    if not names:
        raise UserError(f"name recipes, a sweep file, or one of the shipped sweeps: {', '.join(shipped_sweeps())}")
    varied = dict(map(parse_override, grid))  # first, as the end of a list with spaces would pass for a recipe
    if len(varied) < len(grid):
        raise UserError("--grid names a key twice: give all its values in one list")
    files = [found for name in names if (found := find_sweep(name))]
    if files and len(names) > 1:
        raise UserError(f"{files[0][0]} is a sweep, which names its own recipes: give it alone")
    path, sweep = files[0] if files else (Path("sweep"), Sweep(recipes=list(names)))
    keys = dict(map(parse_override, overrides))
    typed_out, typed_seeds = keys.pop("out", None), [keys.pop("seed")] if "seed" in keys else []
    if typed_out is not None and out not in (None, typed_out):
        raise UserError(f"out={typed_out} can have no effect, as --out replaces it: give only one of them")
    tree = {"set": keys, "grid": varied, "seeds": [*seeds, *typed_seeds]}
    typed = Sweep.of(tree | {"out": typed_out if out is None else out}, "the arguments")
    folder = typed_path(typed.out or sweep.out or f"runs/{path.stem}")
    require_path("out", str(folder))
    for part in typed, sweep, *sweep.groups:
        for key in sorted(part.set.keys() & part.grid.keys()):
            raise UserError(f"{key} has both one value and a list in the grid, so one can have no effect: give it once")
    runs = all_runs(sweep, typed, path, folder)
    mistakes = in_vain(runs)
    if files and (of_file := mistakes.keys() - typed.set.keys() - typed.grid.keys()) and (typed.set or typed.grid):
        # What only the arguments made idle is no mistake of the file's.
        with_arguments_only = of_file - in_vain_alone(sweep, path, folder).keys()
        mistakes = {key: message for key, message in mistakes.items() if key not in with_arguments_only}
    refuse(mistakes)
    return folder, distinct(runs)


def all_runs(sweep: Sweep, typed: Group, file: Path, folder: Path) -> list[Run]:
    groups = [combined(sweep, group, typed) for group in sweep.groups or [Group()]]
    count = sum(len(g.recipes) * max(1, len(g.seeds)) * math.prod(map(len, g.grid.values())) for g in groups)
    if count > MAX_RUNS:
        raise UserError(f"this sweep has {count:,} runs, and the limit is {MAX_RUNS:,}: cut it into several")
    return [run for group in groups for run in runs_of(group, file, folder)]


def in_vain(runs: list[Run]) -> dict[str, str]:
    """A key need act in only some of a sweep's runs."""
    acting = {key for run in runs for key in run.verdict.acting}
    return {key: why for run in runs for key, why in run.verdict.in_vain.items() if key not in acting}


def in_vain_alone(sweep: Sweep, file: Path, folder: Path) -> dict[str, str]:
    try:
        return in_vain(all_runs(sweep, Group(), file, folder))
    except UserError:  # the file needs its arguments
        return {}


def combined(sweep: Sweep, group: Group, typed: Group) -> Group:
    """In the result, `grid` holds the keys that tell runs apart and so name them, and `set` those that do not."""
    grid = sweep.grid | {key: [value] for key, value in group.set.items()} | group.grid | typed.grid
    grid |= {key: [value] for key, value in typed.set.items() if key in grid}
    fixed = sweep.set | typed.set
    for key, instead in {"seed": "give `seeds` or --seeds", "out": "give the sweep's own `out` or --out"}.items():
        if key in grid | fixed:
            raise UserError(f"the sweep sets each run's `{key}`: {instead}")
    if not (recipes := group.recipes or sweep.recipes):
        raise UserError("the sweep names no recipes: add a line such as `recipes: [digits]`")
    return Group(recipes=recipes, seeds=typed.seeds or group.seeds or sweep.seeds, set=fixed, grid=grid)


def runs_of(group: Group, file: Path, folder: Path) -> Iterator[Run]:
    for name, *values in itertools.product(group.recipes, *group.grid.values()):
        path = locate(name, file.parent, excluding=file)
        varied = dict(zip(group.grid, values, strict=True))
        try:
            recipe, verdict = load_and_judge(path, group.set | varied)
        except UserError as error:
            raise UserError(f"{name}: {error}") from None
        lost = discarded(group.set, varied)
        verdict = replace(
            verdict, acting=verdict.acting - (lost.keys() - varied.keys()), in_vain=verdict.in_vain | lost
        )
        variant, code = variant_name(path.stem, varied), present_code(recipe)
        for seed in group.seeds or [recipe.seed]:
            run = Run(variant, recipe.model_copy(update={"seed": seed}), code, verdict)
            yield replace(run, recipe=run.recipe.model_copy(update={"out": str(folder / run.name)}))


def discarded(fixed: Keys, varied: Keys) -> dict[str, str]:
    """The keys for all runs that this run's values replace, as `memory.total` does `memory.per_class`."""
    before, after = override_layer(fixed).keys, override_layer(fixed | varied).keys
    return {
        key: f"{key} can have no effect: the grid replaces it in every run. Take it out of the grid, or leave it out."
        for key, value in before.items()
        if key not in varied and (key not in after or after[key] != value) and (value is not None or key not in after)
    }


def variant_name(recipe: str, varied: Keys) -> str:
    """It depends on no other run, so a sweep can grow. A digest stands in for what a folder's name cannot hold."""
    whole = ",".join([recipe, *(f"{key}={spelled(varied[key])}" for key in sorted(varied))])
    safe = re.sub(r"^\.|[^\w.,=+-]", "_", whole).encode()[:NAME_BYTES].decode(errors="ignore")
    return safe if safe == whole else f"{safe}-{digest(whole)[:6]}"


def spelled(value: Any) -> str:
    if isinstance(value, dict):
        value = [f"{key}={spelled(inner)}" for key, inner in value.items()]
    if isinstance(value, list):
        return "+".join(map(spelled, value))
    return value if isinstance(value, str) else json.dumps(value, default=str)


def distinct(runs: list[Run]) -> list[Run]:
    """A run that the grid reaches twice keeps its first name. Trained twice, it would count as two seeds."""
    by_keys: dict[str, Run] = {}
    for run in runs:
        by_keys.setdefault(run.recipe.model_dump_json(exclude={"out"}), run)
    by_name: dict[str, Run] = {}
    for run in by_keys.values():
        if by_name.setdefault(run.name, run) is not run:
            raise UserError(f"two different runs would both be {run.name}: give their recipe files different names")
    return list(by_name.values())
