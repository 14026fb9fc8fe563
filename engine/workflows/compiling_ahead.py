"""Compiling the graphs of later phases into PyTorch's cache, in a process of its own, while the first task trains.

That process runs none of them. So it takes next to no time or memory on a GPU, and its failure costs a run nothing.
"""

import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

import psutil
import torch
from torch.fx import GraphModule

from .. import ranks
from ..data.parallel import cores
from ..data.scenario import open_datasets, plan_tasks
from ..loading.validation import validate
from ..recipe import Recipe
from ..runtime.turns import is_taking_turns
from ..training.forward import compiled, inductor_options, micro_batches, weight_tensors
from ..training.step import in_phase
from .experiment import Experiment
from .rehearsal import rehearsed_phases

PATIENCE_S = 300  # after the first task


class Compiled(Exception):
    """Nothing is to be run."""


@contextmanager
def compiling_ahead(experiment: Experiment, is_new: bool) -> Iterator[Callable[[], None]]:
    """Yields what to call before the second task, so that its graph is not compiled twice."""
    recipe, hardware = experiment.recipe, experiment.hardware
    has_spare_core = cores() > 1 and ranks.count() == 1 and not is_taking_turns()
    has_later_graphs = is_new and hardware.compiler == "inductor" and len(experiment.tasks.stages) > 1
    if recipe.has_foreign_code or not (has_spare_core and has_later_graphs):
        yield lambda: None
        return
    keys = recipe.model_dump(mode="json")
    keys["train"]["candidates"] = hardware.candidates
    command = [sys.executable, "-m", __name__, str(torch.get_num_threads())]
    helper = psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def end(patience_s: float = PATIENCE_S) -> None:
        with suppress(psutil.TimeoutExpired):
            helper.wait(patience_s)
        with suppress(psutil.NoSuchProcess):
            helper.kill()
            helper.wait()

    try:
        with suppress(BrokenPipeError), helper.stdin as pipe:
            pipe.write(json.dumps(keys).encode())
        yield end
    finally:
        end(0)


def compile_later_phases(recipe: Recipe) -> None:
    from torch._dynamo.exc import BackendCompilerFailed  # both are slow to import
    from torch._inductor.compile_fx import compile_fx

    def compile_only(graph: GraphModule, inputs: Any) -> Any:
        compile_fx(graph, inputs, config_patches=inductor_options())
        raise Compiled

    for trial, phase, feed in islice(rehearsed_phases(recipe, plan_tasks(recipe, open_datasets(recipe))), 1, None):
        whole = next(feed.epoch(phase, trial.method.remembered(), [0]))
        batch = next(micro_batches(*whole, phase.optimization.micro_batches))
        for loss in filter(None, (phase.loss, phase.second_loss)):
            with in_phase(trial.method, phase), trial.hardware.autocast(), suppress(BackendCompilerFailed):
                compiled(compile_only)(loss, weight_tensors(phase, feed.device), *batch)


if __name__ == "__main__":
    torch.set_num_threads(int(sys.argv[1]))  # on a CPU, their number is part of the generated code
    compile_later_phases(validate(json.load(sys.stdin)))
