"""`onward sweep --slurm` against scripts that stand in for Slurm's commands."""

import os
import re
import signal
import subprocess
from pathlib import Path

import launching
import pytest
from test_resume import outcome
from test_sweep import GRID, LAST, alone, signal_the_sweep_at_step, sweep  # noqa: F401

from onward.errors import UserError
from onward.storage.checkpoint import Checkpoints
from onward.tools.sweep.slurm import Cluster

submission = pytest.importorskip("submitit.core.submission")

COMMANDS = {
    "sbatch": 'grep -q nowhere "$1" && { echo "invalid partition" >&2; exit 1; }\n'
    'id=$(($(ls "$QUEUE" | wc -l) + 1)); cp "$1" "$QUEUE/$id"; echo "Submitted batch job $id"',
    "squeue": 'ls "$QUEUE"',
    "scontrol": 'echo "$@" >> "$QUEUE/../scontrol.log"',
    "srun": 'echo "$SRUN_CPUS_PER_TASK" > "$QUEUE/../cores"; shift 3; exec "$@"',
}


@pytest.fixture
def slurm(tmp_path):
    """The environment of a login node."""
    for folder in "bin", "queue":
        (tmp_path / folder).mkdir()
    for name, body in COMMANDS.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    return {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}", "QUEUE": str(tmp_path / "queue")}


def enter(environment):
    os.environ.update(environment)


def be_job(environment, folder, preempted_at=None):
    enter(environment)
    if preempted_at:
        signal_the_sweep_at_step(preempted_at, signal.SIGUSR2)
    submission.process_job(folder)


def test_jobs_wait_for_their_first_task_and_requeue_when_preempted(sweep, alone, slurm, tmp_path):  # noqa: F811
    def submit(*more, status=0):
        return sweep(*GRID, "--slurm", *more, prepare=[(enter, slurm)], status=status)

    assert "Slurm refused a job" in submit("--sbatch", "partition=nowhere", status=2)
    submit("--sbatch", "gres=gpu:a100:1", "--sbatch", "time=90", "--sbatch", "comment=$(a b)")
    first, runs = (set(re.findall("#SBATCH --(.*)", path.read_text())) for path in sorted(tmp_path.glob("queue/*")))
    assert runs - first == {"dependency=afterany:1", "cpus-per-task=8", "mem=32G"}
    assert {"requeue", "time=90", "gres=gpu:a100:1", "comment='$(a b)'", "signal=USR2@120"} <= first
    assert "gpus-per-node=1" not in first
    assert "still has 2 job(s)" in submit(status=2)

    folder, node = tmp_path / "sweep", slurm | {"SUBMITIT_EXECUTOR": "slurm"}
    launching.launched(tmp_path, "ddp", 1, be_job, node | {"SLURM_JOB_ID": "1"}, folder / ".slurm")
    launching.launched(tmp_path, "ddp", 1, be_job, node | {"SLURM_JOB_ID": "2"}, folder / ".slurm", 9, status=255)
    assert (tmp_path / "scontrol.log").read_text() == "requeue 2\n"
    assert Checkpoints(folder / LAST / "checkpoints").load().task == 2
    environment = os.environ | slurm | {"SLURM_JOB_ID": "2", "SLURM_CPUS_PER_TASK": "8", "OMP_NUM_THREADS": "1"}
    subprocess.run(["bash", tmp_path / "queue/2"], env=environment, check=True)
    assert outcome(folder / LAST) == alone and (tmp_path / "cores").read_text() == "8\n"
    assert "All runs have finished" in submit()


@pytest.mark.parametrize(
    ("folder", "option", "message"),
    [
        ("sweep", "time=1:00:00", "number of minutes"),
        ("sweep", "comment=a\nb", "on one line"),
        ("sweep", "array=1-3", "sets sbatch's --array itself"),
        ("100%j", "qos=high", "choose another --out"),
        ("sweep", "qos=high", "there is no `sbatch` here"),
    ],
)
def test_mistakes_are_named(tmp_path, monkeypatch, folder, option, message):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match=message):
        Cluster(tmp_path / folder, [option], None)


def test_script_for_one_run_passes_on_its_cores_and_its_time_to_save(slurm, tmp_path):
    (tmp_path / "bin/srun").write_text('#!/bin/sh\necho "$SRUN_CPUS_PER_TASK $TORCH_ELASTIC_SHUTDOWN_TIMEOUT"\n')
    script = Path(__file__).parents[1] / "launch/slurm.sbatch"
    job = slurm | {"SLURM_JOB_NODELIST": "node1", "SLURM_CPUS_PER_TASK": "32"}
    cores, grace_s = map(int, subprocess.check_output(["bash", script, "digits"], env=job).split())
    assert cores == 32 and 30 < grace_s < int(re.search(r"--signal=TERM@(\d+)", script.read_text())[1])
