"""A run that begins on crowded cores takes fewer threads, and keeps that number when it is resumed."""

import itertools
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import tiny
from onward.runtime import busy_cores
from onward.training.step import Step


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def machine_with(patch, runnable, share):
    """Clocks by which a thread gets that share of a core."""
    wall, used = itertools.count(), itertools.count(step=share)
    clocks = SimpleNamespace(monotonic=lambda: next(wall), thread_time=lambda: next(used))
    patch.setattr(busy_cores, "time", clocks)
    patch.setattr(Path, "read_text", lambda _: f"0 0 0 {runnable}/99 1")
    patch.setattr(os, "sched_getaffinity", lambda _: {0, 1})


@pytest.mark.parametrize(("runnable", "share", "threads"), [(5, 0.4, 1), (3, 0.5, None), (99, 1, None)])
def test_only_processes_that_take_our_cores_count(two_threads, monkeypatch, runnable, share, threads):
    with monkeypatch.context() as patch:
        machine_with(patch, runnable, share)
        assert busy_cores.threads_for_crowded_cores() == threads
        patch.setenv("OMP_DYNAMIC", "false")
        assert busy_cores.threads_for_crowded_cores() is None


def test_a_resume_keeps_the_threads_that_the_run_began_with(two_threads, train, monkeypatch):
    used, update, found = set(), Step.update, iter([1, None])
    monkeypatch.setattr(Step, "update", lambda *arguments: used.add(torch.get_num_threads()) or update(*arguments))
    monkeypatch.setattr("onward.workflows.train.threads_for_crowded_cores", lambda: next(found))
    tiny.stopped_at(1, lambda: train("c100_finetune", {"scenario.tasks": 1}))
    assert train("c100_finetune", {"scenario.tasks": 1})["provenance"]["hardware"]["threads_cut_to"] == 1
    assert used == {1} and torch.get_num_threads() == 2
