"""Work through the checks that need a GPU, for one slice of time. The same command goes on with what is left."""

import argparse
import json
import os
import shutil
import time
from pathlib import Path

import torch
from items import Item, queue

from onward.errors import UserError, exit_on_user_error
from onward.runtime.signals import StopSignals
from onward.tools.bench.report import Figures, machine, one_line, write_json
from onward.tools.gpu_check import Stage

CHECKPOINT_SECONDS = 25  # for a long run to stop in, at the end of a slice
SHOWN_CHARACTERS = 1500  # of a failure's output
UNFINISHED = "waiting", "paused"
SUMMARY_KEYS = "accuracy", "aia", "last"


class Queue:
    def __init__(self, items: list[Item], work: Path, seconds: float, beside: int) -> None:
        self.items, self.work, self.beside = items, work, beside
        self.path, self.seconds, self.deadline = work / "queue.json", seconds, time.monotonic() + seconds
        earlier = json.loads(self.path.read_text())["items"] if self.path.exists() else {}
        self.records: dict[str, Figures] = {item.name: {"status": "waiting", "seconds": 0} for item in items} | earlier
        self.running: dict[str, tuple[Item, Stage]] = {}
        self.machine = machine()
        (work / "logs").mkdir(parents=True, exist_ok=True)

    def run_slice(self) -> None:
        try:
            while self.seconds_left > CHECKPOINT_SECONDS:
                for item, stage in [*self.running.values()]:
                    if stage.process.poll() is not None:
                        self.record(item, stage.finish(0))
                while item := self.next_item():
                    self.start(item)
                if not self.running:
                    break
                time.sleep(0.2)
        finally:
            self.pause()

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def next_item(self) -> Item | None:
        """Long and timed items take turns, in order. The others run beside a long one, and before a timed one."""
        running = [item for item, _ in self.running.values()]
        if any(item.alone for item in running):
            return None
        ready = [
            item
            for item in self.items
            if self.records[item.name]["status"] in UNFINISHED and item not in running and self.has_input(item)
        ]
        short = [item for item in ready if not (item.is_long or item.alone)]
        in_turn = next((item for item in ready if item not in short), None)
        if in_turn and self.fits(in_turn):
            in_the_way = [*short, *running] if in_turn.alone else [item for item in running if item.is_long]
            if not in_the_way:
                return in_turn
        has_room = sum(not item.is_long for item in running) < self.beside
        return next(filter(self.fits, short), None) if has_room else None

    def has_input(self, item: Item) -> bool:
        is_being_made = any(str(item.needs) in other.arguments for other, _ in self.running.values())
        return item.needs is None or (item.needs.exists() and not is_being_made)

    def fits(self, item: Item) -> bool:
        """One that is longer than a whole slice gets the start of one."""
        return item.is_long or self.seconds_left >= min(60 * item.minutes + CHECKPOINT_SECONDS, 0.9 * self.seconds)

    def start(self, item: Item) -> None:
        print(f"Starting {item.name}, expected to take {item.minutes} min", flush=True)
        if item.alone:  # Triton's choices of block sizes, timed while the card was shared
            for choice in (self.work / "inductor").rglob("*.best_config"):
                choice.unlink()
        stage = Stage(item.name, item.arguments, item.result, self.work / "logs" / f"{item.name}.log")
        self.running[item.name] = item, stage

    def pause(self) -> None:
        for item, stage in self.running.values():
            if item.is_long:
                stage.process.terminate()  # it writes a checkpoint
        by = min(self.deadline, time.monotonic() + CHECKPOINT_SECONDS)
        for item, stage in [*self.running.values()]:
            outcome = stage.finish(by)
            is_cut = outcome["status"] == "out of time" or stage.process.returncode in (-15, 143)
            # A short item has one more try, with the compiler's cache as far as it got.
            may_go_on = item.is_long or self.records[item.name]["status"] == "waiting"
            self.record(item, outcome | ({"status": "paused"} if is_cut and may_go_on else {}))

    def record(self, item: Item, outcome: Figures) -> None:
        stage = self.running.pop(item.name)[1]
        if item.result.name == "summary.json":
            figures = SUMMARY_KEYS if outcome.get("finished") else ()  # the mean of a few tasks is not the run's
            outcome = {key: outcome[key] for key in ("status", "seconds", *figures)}
        seconds = outcome["seconds"] + self.records[item.name]["seconds"]
        about = {"paper": item.paper, "alone": item.alone, "command": stage.command}
        self.records[item.name] = outcome | about | {"seconds": seconds}
        write_json(self.path, {"machine": self.machine, "items": self.records})
        output = stage.output.read_text(errors="replace")
        with (self.work / "queue.log").open("a") as log:
            print(f"\n=== {item.name}: {outcome['status']}\n{output}", file=log)
        print(self.line(item), flush=True)
        if outcome["status"] not in ("passed", "paused") or (item.alone and not item.is_long):
            print(output[-SHOWN_CHARACTERS:], flush=True)

    def line(self, item: Item) -> str:
        record = self.records[item.name]
        shown = {key: record.get(key) for key in ("seconds", "aia", "last", "paper", "passed", "skipped", "failed")}
        if record["status"] == "waiting":
            shown = {"minutes": item.minutes, "lacks": None if self.has_input(item) else item.needs.name}
        return f"{item.name:28}{record['status']:13}{one_line(shown)}"


def main() -> None:
    parser = argparse.ArgumentParser(prog=".ci/gpu/run", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="ITEM", help="run only these, also if they have failed or passed before")
    add("--work", type=Path, required=True, help="the carried data, the runs and the queue's state")
    add("--out", type=Path, help="copy queue.json and queue.log into this folder")
    add("--minutes", type=float, default=9, help="the length of this slice (default: 9)")
    add("--beside", type=int, default=4, help="short items that run at once (default: 4)")
    add("--rehearse", action="store_true", help="run the items at a tiny size, which needs no GPU")
    add("--list", action="store_true", help="show the items and their state, and run nothing")
    args = parser.parse_args()
    if not (args.rehearse or args.list or torch.cuda.is_available()):
        raise UserError("PyTorch finds no GPU here. To try the queue without one, add --rehearse.")
    state = args.work / ("rehearsal" if args.rehearse else "gpu")
    items = queue(args.work / "data", state, args.rehearse)
    items = [item for item in items if item.name in args.names or not args.names]
    if unknown := set(args.names) - {item.name for item in items}:
        raise UserError(f"there is no item '{min(unknown)}': see --list")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(state / "inductor")
    work = Queue(items, state, 60 * args.minutes, args.beside)
    for name in args.names:
        if work.records[name]["status"] not in UNFINISHED:
            work.records[name] = {"status": "waiting", "seconds": 0}
    print(one_line(work.machine), flush=True)
    try:
        if not args.list:
            with StopSignals().handled():
                work.run_slice()
    finally:
        print("", *map(work.line, items), sep="\n")
        for file in state.glob("queue.*") if args.out else ():
            args.out.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, args.out)
    if any(work.records[item.name]["status"] not in ("passed", *UNFINISHED) for item in items):
        raise SystemExit(1)


if __name__ == "__main__":
    with exit_on_user_error():
        main()
