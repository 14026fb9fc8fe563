"""`onward bench RECIPE`: training steps of a later task, timed beside stock PyTorch.

Several recipes, each followed by its own overrides, are prepared at the same time and timed one after another.
"""

import argparse
import math
import os
import statistics
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock

from ...data.parallel import cores
from ...errors import UserError
from ...loading.recipes import load_recipe
from ...recipe import Recipe
from .lanes import Entry, Lane
from .profiling import profile_lines
from .report import Figures, Table, add_json_option, one_line, write_json
from .workload import describe

UNTIMED = {"ewc", "bic", "der", "memo", "foster", "fetril", "er", "derpp", "erace", "agem"}
BASELINES = ("usual", "tuned", "compiled")
RIVALS = (*BASELINES, "backbone")
NO_ROOM = ("out of memory", "ALLOC_FAILED", "unable to find an engine")  # as PyTorch, cuBLAS and cuDNN put it
TABLE = Table(
    9,
    {
        "images_per_s": ("images/s", 0),
        "spread_percent": ("spread %", 1),
        "onward_ratio": ("onward x", 2),
        "images_per_s_without_loading": ("no loader", 0),
        "views_per_s": ("views/s", 0),
        "step_ms": ("step ms", 2),
        "peak_percent": ("% peak", 1),
        "peak_gb": ("peak GB", 2),
        "start_up_s": ("start s", 1),
        "compile_s": ("compile s", 1),
        "recipe_minutes": ("run min", 1),
    },
)


@dataclass
class Race:
    """One recipe's contenders, and what has been measured of them."""

    recipe: str
    overrides: list[str] = field(default_factory=list)
    workload: Figures = field(default_factory=dict)
    machine: Figures = field(default_factory=dict)
    measured: dict[str, Figures] = field(default_factory=dict)
    profile: Figures | None = None

    def figures(self) -> Figures:
        contenders = {name: found | self.derived(found) for name, found in self.measured.items()}
        for name, found in contenders.items():
            if name != "onward" and "step_ms" in found and "step_ms" in contenders["onward"]:
                found["onward_ratio"] = found["step_ms"] / contenders["onward"]["step_ms"]
        setting = {"recipe": self.recipe, "overrides": self.overrides, **self.workload, "machine": self.machine}
        return {**setting, "contenders": contenders, "profile": self.profile}

    def derived(self, found: Figures) -> Figures:
        if not (laps := found.get("laps_s")):
            return {}
        seconds, batch = statistics.median(laps), self.workload["batch_size"]
        figures = {
            "images_per_s": batch / seconds,
            "views_per_s": self.workload["views"] * batch / seconds,
            "step_ms": 1e3 * seconds,
            "spread_percent": 100 * (max(laps) - min(laps)) / seconds,
        }
        if found["name"] != "backbone":  # which does other work
            figures["recipe_minutes"] = self.workload["steps_in_recipe"] * seconds / 60
            if self.machine:
                peak_gflops = 1e3 * self.machine["peak_tflops"] * self.machine["ranks"]
                figures["peak_percent"] = 100 * self.workload["gflop_per_step"] / seconds / peak_gflops
        return figures

    def lines(self) -> list[str]:
        contenders = self.figures()["contenders"]
        lines = ["", " ".join([self.recipe, *self.overrides]), one_line(self.workload), one_line(self.machine)]
        lines += [TABLE.header(), *(TABLE.row(name, found) for name, found in contenders.items())]
        for name, found in contenders.items():
            notes = {**found.get("setup", {}), "timed alone": found.get("alone"), "FAILED": found.get("error")}
            lines.append(f"  {name}: {one_line(notes)}")
        return lines


def contender_names(text: str) -> list[str]:
    names = [] if text == "none" else list(dict.fromkeys(text.split(",")))
    if unknown := [name for name in names if name not in RIVALS]:
        raise argparse.ArgumentTypeError(f"'{unknown[0]}' is not one of {', '.join(RIVALS)}")
    return names


def parse(argv: Sequence[str]) -> tuple[argparse.Namespace, list[Race]]:
    parser = argparse.ArgumentParser(prog="onward bench", description=__doc__)
    add = parser.add_argument
    add("words", nargs="+", metavar="RECIPE [key=value ...]")
    add(
        "--against",
        type=contender_names,
        default=list(BASELINES),
        metavar="NAMES",
        help=f"`none`, or any of {','.join(RIVALS)} (default: {','.join(BASELINES)})",
    )
    add("--seconds", type=float, default=6, help="spent timing each contender (default: 6)")
    add("--rounds", type=int, default=3, help="turns that share those seconds; the median counts (default: 3)")
    add(
        "--compile-mode",
        choices=["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"],
        help="of the compiled baseline (default: reduce-overhead on one GPU)",
    )
    add("--timeout", type=float, metavar="SECONDS", help="give up on contenders that take longer to get ready")
    add("--lock", type=Path, metavar="FILE", help="get ready at once, but time only while holding this file lock")
    add("--profile", type=Path, nargs="?", const=Path(), metavar="FOLDER", help="trace Onward's steps into this folder")
    add("--count", action="store_true", help="time nothing: count a GPU step's bytes and launches, with no GPU needed")
    add_json_option(parser)
    args = parser.parse_intermixed_args(argv)
    if args.rounds < 1 or not all(0 <= seconds < math.inf for seconds in (args.seconds, args.timeout or 0)):
        parser.error("--rounds must be at least 1, and --seconds and --timeout at least 0")
    for folder in args.profile, args.lock and args.lock.parent:
        if folder and not folder.is_dir():
            parser.error(f"the folder {folder} does not exist")
    races: list[Race] = []
    for word in args.words:
        if "=" not in word:
            races.append(Race(word))
        elif races:
            races[-1].overrides.append(word)
        else:
            raise UserError(f"name a recipe before the override '{word}'")
    return args, races


class Benchmark:
    def __init__(self, args: argparse.Namespace, races: list[Race], held: ExitStack) -> None:
        self.args, self.races, self.held = args, races, held
        self.rank = int(os.environ.get("RANK", "0"))
        self.opened = 0

    def run(self) -> None:
        recipes = [load_recipe(race.recipe, race.overrides) for race in self.races]
        if any(recipe.has_foreign_code for recipe in recipes):
            raise UserError(
                "the baselines are stock versions of Onward's own methods and ResNets, so no others can be timed "
                "beside them. `onward run` shows any recipe's images/s, and keeps them in metrics.parquet."
            )
        untimed = {recipe.method.name for recipe in recipes} & UNTIMED
        untimed |= {"multi-crop" for recipe in recipes if getattr(recipe.method, "small_crops", None)}
        untimed |= {"mixing" for recipe in recipes if any(view.mixes for view in recipe.views.values())}
        if untimed:
            raise UserError(
                f"the benchmark has no stock version of {min(untimed)}'s steps. `onward run` shows any recipe's "
                "images/s, and keeps them in metrics.parquet."
            )
        if self.args.count:
            self.count(recipes)
            return
        lanes = [[self.open(race, name) for name in ("onward", *self.args.against)] for race in self.races]
        deadline = self.deadline()
        self.show(f"Preparing {self.opened} contender(s). Compiling can take minutes.")
        for race, recipe in zip(self.races, recipes, strict=True):
            race.workload = describe(recipe)
        for race, its_lanes in zip(self.races, lanes, strict=True):
            self.wait_for(race, its_lanes, deadline)
        with FileLock(self.args.lock) if self.args.lock and self.rank == 0 else nullcontext():
            for race, its_lanes in zip(self.races, lanes, strict=True):
                self.time(race, its_lanes)
            for race in self.races:
                self.retry_alone(race)

    def count(self, recipes: list[Recipe]) -> None:
        from . import counting  # which loads all of Inductor

        results = []
        for race, recipe in zip(self.races, recipes, strict=True):
            figures = counting.count(recipe, with_baseline="compiled" in self.args.against)
            self.show("", " ".join([race.recipe, *race.overrides]), *counting.lines(figures))
            results.append({"recipe": race.recipe, "overrides": race.overrides, **figures})
            write_json(self.args.json, {"results": results})

    def open(self, race: Race, contender: str) -> Lane:
        self.opened += 1
        compiling = len(self.races) * (1 + len({"compiled", "backbone"} & set(self.args.against)))
        threads = os.environ.get("TORCHINDUCTOR_COMPILE_THREADS", str(min(cores(), math.ceil(2 * cores() / compiling))))
        environment = {"TORCHINDUCTOR_COMPILE_THREADS": threads}
        if "MASTER_PORT" in os.environ:  # a contender's processes on all ranks form a group of their own
            port = int(os.environ["MASTER_PORT"]) + self.opened
            environment |= {"MASTER_PORT": str(port), "TORCHELASTIC_USE_AGENT_STORE": "False"}
        entry = Entry(race.recipe, tuple(race.overrides), contender, self.args.compile_mode)
        return self.held.enter_context(closing(Lane(entry, environment)))

    def deadline(self) -> float | None:
        return None if self.args.timeout is None else time.monotonic() + self.args.timeout

    def wait_for(self, race: Race, lanes: list[Lane], deadline: float | None) -> None:
        for lane in lanes:
            ready = lane.answer(None if deadline is None else max(0, deadline - time.monotonic()))
            race.measured[lane.entry.contender] = {"name": lane.entry.contender, "laps_s": [], **(ready or {})}

    def time(self, race: Race, lanes: list[Lane]) -> None:
        seconds = self.args.seconds / self.args.rounds
        by_name = {lane.entry.contender: lane for lane in lanes}
        for _ in range(self.args.rounds):
            for name, lane in by_name.items():
                if lap := lane.ask("lap", seconds, seconds=seconds):
                    race.measured[name]["laps_s"].append(lap["step_seconds"])
                    race.measured[name]["peak_gb"] = lap["peak_gb"]
        for name, lane in by_name.items():
            if name in BASELINES and (step_seconds := lane.ask("lap_without_loading", seconds / 2, seconds=seconds)):
                race.measured[name]["images_per_s_without_loading"] = race.workload["batch_size"] / step_seconds
        for name, lane in by_name.items():
            race.machine = race.machine or lane.ask("machine") or {}
            if name == "onward" and self.args.profile:
                race.profile = lane.ask("profile", self.trace_path(race))
            if lane.error:
                race.measured[name]["error"] = lane.error
            lane.close()
        self.show(*race.lines(), *(profile_lines(race.profile) if race.profile and "onward" in by_name else ()))
        if self.rank == 0:  # after every recipe, so that an interrupted run keeps what it measured
            write_json(self.args.json, {"results": [race.figures() for race in self.races]})

    def retry_alone(self, race: Race) -> None:
        """A contender that found no room beside the others may fit on an empty device."""
        for name, found in list(race.measured.items()):
            if self.opened > 1 and any(sign in found.get("error", "") for sign in NO_ROOM):
                lanes = [self.open(race, name)]
                self.wait_for(race, lanes, self.deadline())
                race.measured[name]["alone"] = True
                self.time(race, lanes)

    def trace_path(self, race: Race) -> Path:
        number = next(number for number, other in enumerate(self.races, 1) if other is race)
        return self.args.profile / f"{number}-{Path(race.recipe).stem}-rank{self.rank}.trace.json.gz"

    def show(self, *lines: str) -> None:
        if self.rank == 0:
            print(*lines, sep="\n", flush=True)


def main(argv: Sequence[str]) -> None:
    args, races = parse(argv)
    with ExitStack() as held:
        Benchmark(args, races, held).run()
    if any("error" in found for race in races for found in race.measured.values()):
        raise SystemExit(1)
