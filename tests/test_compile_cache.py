"""A launch that finds Inductor's cache warm computes what the launch that filled it did."""

import os

import torch
from launching import launched

import tiny
from onward import ranks
from onward.models.randomness import uniform_like
from onward.models.resnet import BLOCKS
from onward.workflows.compiling_ahead import compile_later_phases


def loss(x):
    weights = torch.arange(1.0, 9).view(4, 2)
    return (ranks.whole_batch(x * uniform_like(x)) * weights).square().sum() + ranks.mean(x.square()).sum()


def compare_with_eager(cache):
    from torch._dynamo.utils import counters

    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)
    is_warm = cache.exists()
    torch.distributed.init_process_group("gloo")
    x = (torch.arange(4.0).view(2, 2) + 10 * ranks.index()).requires_grad_()
    gradients = []
    for function in loss, torch.compile(loss, fullgraph=True, options={"fallback_random": True}):
        torch.manual_seed(0)
        gradients.append(torch.autograd.grad(function(x), x))
    torch.testing.assert_close(*gradients)
    assert not is_warm or counters["aot_autograd"]["autograd_cache_hit"]
    ranks.leave()


def test_each_rank_gets_its_own_gradient_from_a_cold_and_a_warm_cache(tmp_path):
    for _ in "cold", "warm":
        launched(tmp_path, "ddp", 2, compare_with_eager, tmp_path / "cache")


def compile_ahead_or_take_a_step(root, cache, ahead):
    from torch._dynamo.utils import counters

    os.environ["TORCHINDUCTOR_CACHE_DIR"], BLOCKS["resnet18"] = str(cache), (1,)
    run = tiny.experiment("c100_il", root, {"train.compile": True})
    if ahead:
        compile_later_phases(run.recipe)
        return
    for index in 0, 1:
        with run.task(index) as (task, feed):
            for phase in run.trainer.phases(task, feed):
                if index:
                    next(run.trainer.steps(phase, feed))
                    assert counters["aot_autograd"]["autograd_cache_hit"] == 1
                    assert not counters["inductor"]["fxgraph_cache_miss"]


def test_the_second_task_finds_the_graph_that_was_compiled_ahead(image_root, tmp_path):
    for ahead in True, False:
        launched(tmp_path, "ddp", 1, compile_ahead_or_take_a_step, image_root, tmp_path / "cache", ahead)
