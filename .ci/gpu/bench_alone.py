"""`onward bench`, but each contender warms up and autotunes before the next one starts."""

from onward.errors import exit_on_user_error
from onward.tools.bench import training
from onward.tools.bench.lanes import Lane


class OneAtATime(training.Benchmark):
    def open(self, race: training.Race, contender: str) -> Lane:
        lane = super().open(race, contender)
        lane.pipe.poll(None)  # until it is ready, or has died
        return lane


if __name__ == "__main__":
    training.Benchmark = OneAtATime
    with exit_on_user_error():
        training.main(None)
