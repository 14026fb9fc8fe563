"""`onward sweep` on one machine. Each command runs in a process of its own, as it forks its runs."""

import fcntl
import itertools
import os
import re
import signal
import subprocess
import sys
import threading
import time

import launching
import pytest
import torch
from test_resume import outcome

import tiny
from onward.storage.checkpoint import Checkpoints
from onward.storage.run_folder import RunFolder
from onward.tools.cli import main
from onward.tools.sweep import command, devices, scheduler, work
from onward.training.step import Step

NAME, SHORT = "c100_il", {"scenario.order": [3, 1, 0, 2], "scenario.tasks": None, "train.epochs": 2}
GRID = "--grid", "scenario.increment=[2,1]"
LAST = "c100_il,scenario.increment=1/seed0"


def arguments(root, out, *more):
    keys = tiny.overrides(NAME, root, out, SHORT)
    del keys["scenario.increment"]
    return ["sweep", NAME, *tiny.arguments(keys), *more]


def prepared_main(prepare, argv):
    for function, *values in prepare:
        function(*values)
    main(argv)


@pytest.fixture
def sweep(image_root, tmp_path):
    def run(*more, prepare=(), status=0):
        argv = arguments(image_root, tmp_path / "sweep", *more)
        return launching.launched(tmp_path, "ddp", 1, prepared_main, prepare, argv, status=status)[0]

    return run


@pytest.fixture(scope="session")
def alone(image_root, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    keys = SHORT | {"scenario.increment": 1}
    launching.launched(folder, "ddp", 1, launching.train, NAME, image_root, folder / "run", keys)
    return outcome(folder / "run")


def signal_the_sweep_at_step(step, number):
    """From a job, which then waits to be told to stop. Only the job with the most steps gets that far."""
    due, steps = Checkpoints.due, itertools.count()

    def signalling(self, done):
        if next(steps) == step:
            os.kill(os.getppid(), number)
            while not self.signals.received:
                time.sleep(0.01)
        return due(self, done)

    Checkpoints.due = signalling


def wait_for_jobs_to_end(folder):
    for path in (folder / "logs").iterdir():
        with path.open("ab") as log:
            fcntl.flock(log, fcntl.LOCK_EX)


def test_sweep_shares_a_first_task_and_then_skips_what_is_finished(sweep, tmp_path, alone):
    folder = tmp_path / "sweep"
    listed = sweep(*GRID, "--dry-run")
    assert re.search(rf"new +{LAST} +\(first task \w+\)", listed) and not folder.exists()
    assert "2 new. 2 of them start from 1 shared first task" in sweep(*GRID)
    assert outcome(folder / LAST) == alone
    logs = {path.name: path.read_bytes().decode() for path in (folder / "logs").iterdir()}
    assert [name[:10] for name, log in logs.items() if "task 1 train: 100%" in log] == ["first-task"]
    assert all(line and line.isprintable() for log in logs.values() for line in log[:-1].split("\n"))
    assert not any((folder / ".first-tasks").iterdir())
    grown = sweep("--grid", "scenario.increment=[2,1,3]")
    assert re.findall(r"Started (\S+)", grown) == ["c100_il,scenario.increment=3/seed0"]
    assert "holds another run (train.epochs is 2 there and 1 here)" in sweep(*GRID, "train.epochs=1", status=2)


@pytest.mark.parametrize(
    ("number", "step", "stopped", "saved_at"),
    [(signal.SIGINT, 2, ".first-tasks/*", (0, 2)), (signal.SIGKILL, 9, f"{LAST}/checkpoints", (2, 5))],
)
def test_stopped_sweep_saves_its_runs_and_ends_the_same(sweep, tmp_path, alone, number, step, stopped, saved_at):
    folder, status = tmp_path / "sweep", -number if number == signal.SIGKILL else 128 + number
    output = sweep(*GRID, prepare=[(signal_the_sweep_at_step, step, number)], status=status)
    assert "FAILED" not in output and "Traceback" not in output
    wait_for_jobs_to_end(folder)
    state = Checkpoints(next(folder.glob(stopped))).load()
    assert (state.task, state.phases[-1].steps) == saved_at
    sweep(*GRID)
    assert outcome(folder / LAST) == alone


IN_TURNS = "scenario.increment=1", "train.candidates=[interleaved_runs]", "--no-sharing", "--per-device", "8"


def outcome_in_turns(folder):
    found = outcome(folder)
    found["summary"]["provenance"]["hardware"]["candidates"].remove("interleaved_runs")
    return found


def note_steps(path):
    def noting(self, *batch):
        with path.open("a") as file:
            print(os.getpid(), threading.get_ident(), file=file)
        step(self, *batch)

    step, Step.__call__ = Step.__call__, noting


def test_runs_that_take_turns_end_as_they_would_alone_and_fail_alone(sweep, tmp_path, alone):
    folder, prepare = tmp_path / "sweep", [(note_steps, tmp_path / "steps")]
    output = sweep(*IN_TURNS, "--grid", "train.lr=[1e30,0.02]", "--seeds", "1", "0", prepare=prepare, status=1)
    processes, threads = zip(*map(str.split, (tmp_path / "steps").read_text().splitlines()), strict=True)
    assert len(set(processes)) == 1 and len(set(threads[:4])) == 4 and threads[:4] == threads[4:8]
    assert output.count("training diverged in task 2") == 2 and "2 of 4 run(s) failed" in output
    assert outcome_in_turns(folder / "c100_il,train.lr=0.02/seed0") == alone
    log = (folder / "logs/c100_il,train.lr=0.02,seed0.log").read_text()
    assert log.count("Task 3/3") == 1 and "diverged" not in log and "seed1" not in log


def test_runs_that_take_turns_are_saved_at_a_signal_and_outlive_a_fault(sweep, tmp_path, alone):
    words, folder = (*IN_TURNS, "--seeds", "1", "0"), tmp_path / "sweep"
    sweep(*words, prepare=[(signal_the_sweep_at_step, 5, signal.SIGTERM)], status=143)
    wait_for_jobs_to_end(folder)
    assert [Checkpoints(path).load().phases[-1].steps for path in sorted(folder.glob("*/*/checkpoints"))] == [2, 3]
    output = sweep(*words, prepare=[(fail_once, tmp_path / "marker", RuntimeError("an illegal memory access"))])
    assert re.findall(r"(\S+) was cut short", output) == ["c100_il/seed1"]
    assert outcome_in_turns(folder / "c100_il/seed0") == alone


def test_failure_is_named_and_stops_no_other_run(sweep, tmp_path):
    output = sweep("scenario.increment=2", "--grid", "train.lr=[1e30,0.1]", "--per-device", "1", status=1)
    assert re.search(r"FAILED c100_il,train.lr=1e\+30/seed0: training diverged in task 2", output)
    assert "1 of 2 run(s) failed" in output
    assert "diverged" in (tmp_path / "sweep/logs/c100_il,train.lr=1e+30,seed0.log").read_text()
    assert RunFolder(tmp_path / "sweep/c100_il,train.lr=0.1/seed0").summary()["finished"]


def test_mistake_in_the_last_run_is_found_before_any_trains(sweep, tmp_path):
    output = sweep("scenario.increment=2", "--grid", "scenario.skip=[0,1]", status=2)
    assert "onward: c100_il,scenario.skip=1/seed0: il needs one data.root" in output and "Traceback" not in output
    assert not (tmp_path / "sweep").exists()


def edit_after_the_check(file):
    check = command.check
    command.check = lambda runs: (check(runs), file.write_text(file.read_text() + "\nedited = True"))[0]


def test_code_that_is_edited_during_a_sweep_does_not_train_under_the_old_digest(sweep, tmp_path):
    (file := tmp_path / "mine.py").write_text("from onward.methods import Baseline as Mine")
    output = sweep(f"method.name={file}:Mine", prepare=[(edit_after_the_check, file)], status=1)
    assert "was edited after the sweep began" in output and not (tmp_path / "sweep" / NAME).exists()


def test_fault_in_a_users_code_shows_its_own_traceback_alone(sweep, tmp_path):
    (file := tmp_path / "mine.py").write_text(
        "from onward.methods import Baseline\nclass Mine(Baseline):\n    def make_head(self, *_): 1 / 0"
    )
    output = sweep(f"method.name={file}:Mine", status=1)
    assert "ZeroDivisionError" in output and output.count("Traceback") == 1


CUDA_AFTER_A_DRY_RUN = """
import sys
from onward.tools.cli import main
main(sys.argv[1:])
import torch
from onward.tools.sweep.devices import visible_gpus
from onward.tools.sweep.forks import in_a_fork
visible_gpus()
print(in_a_fork(torch.cuda._is_in_bad_fork), end=" ")
torch._C._cuda_getDeviceCount()
print(in_a_fork(torch.cuda._is_in_bad_fork))
"""


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a build of torch with CUDA, but no GPU")
def test_sweep_leaves_cuda_usable_for_its_forks(image_root, tmp_path):
    command = [sys.executable, "-c", CUDA_AFTER_A_DRY_RUN, *arguments(image_root, tmp_path, "--dry-run")]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.endswith("False True\n")


def pretend_gpus(listed):
    os.environ["CUDA_VISIBLE_DEVICES"] = listed
    torch.cuda.device_count, torch.cuda.is_available = lambda: len(listed.split(",")), lambda: False


def pretend_to_train():
    def train(recipe, *_):
        print("sees", os.environ.get("CUDA_VISIBLE_DEVICES"), "with", torch.get_num_threads(), flush=True)
        print("compiles on", torch._inductor.config.compile_threads, flush=True)

    work.train_resolved, scheduler.scores_of = train, lambda job: ""


def first_wave(output):
    return re.findall(r"Started \S+ on (.+)", output.partition("Finished")[0])


@pytest.mark.parametrize(("size", "at_once"), [(16, 3), (72, 1)])
def test_small_runs_share_the_visible_gpus(sweep, tmp_path, size, at_once):
    prepare = [(pretend_gpus, "5,GPU-ab"), (pretend_to_train,)]
    output = sweep(f"data.image_size={size}", "--seeds", *"0123456", prepare=prepare)
    assert first_wave(output) == ["GPU 5", "GPU GPU-ab"] * at_once
    assert "sees GPU-ab with 1" in (tmp_path / "sweep/logs/c100_il,seed1.log").read_text()


def pretend_cores(count):
    del os.environ["OMP_NUM_THREADS"]
    devices.joblib.cpu_count, devices.HOST_BYTES_PER_RUN = lambda: count, 1
    torch.cuda.device_count = lambda: 0


@pytest.mark.parametrize(("seeds", "at_once", "threads"), [("01", 2, 2), ("01234", 4, 1)])
def test_runs_divide_the_cores(sweep, tmp_path, seeds, at_once, threads):
    assert len(first_wave(sweep("--seeds", *seeds, prepare=[(pretend_cores, 4), (pretend_to_train,)]))) == at_once
    assert f"with {threads}\ncompiles on {threads}" in (tmp_path / "sweep/logs/c100_il,seed1.log").read_text()


def pretend_to_train_first_tasks():
    work.FirstTask.train = lambda *_: None


def test_other_runs_go_ahead_of_those_that_wait_for_a_first_task(sweep, tmp_path):
    (tmp_path / "study.yaml").write_text(
        "{recipes: [c100_il], groups: [{grid: {train.lr: [1, 2]}}, {set: {train.first_lr: 3}}]}"
    )
    argv = ["sweep", str(tmp_path / "study.yaml"), "data.root=digits", "scenario.order=0", "scenario.base=2"]
    argv += ["model.width=4", "--per-device", "3", "--out", str(tmp_path / "sweep")]
    prepare = [(pretend_to_train,), (pretend_to_train_first_tasks,)]
    (output,) = launching.launched(tmp_path, "ddp", 1, prepared_main, prepare, argv)
    started = re.findall(r"Started (first task|\S+)", output.partition("Finished")[0])
    assert started == ["first task", "c100_il,train.first_lr=3/seed0"]


def fail_once(marker, error):
    def update(*_):
        Step.update = original
        if marker.exists():
            return original(*_)
        marker.touch()
        raise error

    original, Step.update = Step.update, update


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "CUDA error: CUDA-capable device(s) is/are busy or unavailable",
    ],
)
def test_run_that_finds_no_room_on_a_shared_gpu_gets_one_to_itself(sweep, tmp_path, message):
    prepare = [(pretend_gpus, "5"), (fail_once, tmp_path / "marker", RuntimeError(message))]
    assert re.search(r"a GPU to itself\.\nStarted .*\n\[1/1\] Finished", sweep(prepare=prepare))


def test_run_that_another_process_has_is_left_for_later(image_root, tmp_path):
    (tmp_path / "sweep/logs").mkdir(parents=True)
    argv = arguments(image_root, tmp_path / "sweep", "--seeds", "0", "1")
    with launching.started(tmp_path, "ddp", 1, hold_first_run, tmp_path / "sweep", argv) as launch:
        assert launch.wait() == [0]
    events = re.findall(r"(Another|Started) .*?(seed\d)", launch.outputs()[0])
    assert events == [("Another", "seed0"), ("Started", "seed1"), ("Started", "seed0")]


def hold_first_run(folder, argv):
    held = (folder / "logs/c100_il,seed0.log").open("ab")
    fcntl.flock(held, fcntl.LOCK_EX)
    pretend_to_train()
    scheduler.scores_of = lambda job: fcntl.flock(held, fcntl.LOCK_UN) or ""
    prepared_main([], argv)
