"""With its collectives merged and its gradients averaged in the graph, a step computes what DDP's does."""

import json
import os

import pytest
import torch
from launching import EXHAUSTIVE, launched
from safetensors.torch import load_file, save_file
from test_ranks import activation, first_update, keys_of
from torch.fx.experimental.proxy_tensor import make_fx

import tiny
from onward import ranks
from onward.models.resnet import BLOCKS
from onward.runtime.candidates import JOINT, InUse
from onward.tools.bench.counting import collectives_of
from onward.training import collectives
from onward.training.cuda_graph import WARM_UP_STEPS, Graphed

OVERLAPPED = {"train.compile": True, "train.candidates": [JOINT]}


def test_independent_collectives_meet_and_random_draws_keep_their_order(monkeypatch):
    def step(x):
        student = ranks.mean(ranks.mean(x) + torch.rand(2))
        teacher = ranks.mean(ranks.mean(2 * x).sin() + torch.randn(2))
        return student, teacher, ranks.whole_batch(x), ranks.whole_batch(x.long())

    monkeypatch.setattr(ranks, "count", lambda: 2)
    graph = make_fx(step, tracing_mode="fake")(torch.ones(2)).graph
    sets = collectives.bring_together(graph)
    graph.lint()
    assert [len(peers) for peers in sets] == [2, 1, 1, 2]
    assert all(source < peers[0] for peers in sets for peer in peers for source in peer.all_input_nodes)
    assert [node.name for node in graph.nodes if "rand" in node.name] == ["rand", "randn"]


def test_simclr_with_cassle_waits_for_39_collectives(image_root):
    run = tiny.experiment("c100_simclr", image_root, {"method.strategy": "cassle"})
    _, phase, images, labels = tiny.second_task(run)
    run.method.to("meta")
    sets = collectives_of(phase, images.to("meta"), labels.to("meta"))
    # Each way, 17 layers of the backbone and one of the predictor in a row. Three kinds of rows are gathered.
    assert (sum(map(len, sets)), len(sets)) == (66, 2 * (17 + 1) + 3)


def update_of(case, root, folder, blocks, more):
    """Saves the first update of the second task, and how it was compiled."""
    from torch._dynamo.utils import counters

    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "cache")
    BLOCKS["resnet18"], collectives.BUCKET_BYTES = blocks, 2**12
    name, keys = keys_of(case)
    with activation("smooth"):
        save_file(first_update(name, root, keys | more), folder / f"{ranks.count()}-{ranks.index()}.safetensors")
    facts = InUse.overlapped_collectives, counters["aot_autograd"]["autograd_cache_hit"]
    (folder / f"facts{ranks.index()}").write_text(json.dumps(facts))


FULL = [(case, count, BLOCKS["resnet18"]) for case in ("podnet", "simclr") for count in (1, 2, 4)]


@pytest.mark.parametrize(("case", "count", "blocks"), FULL if EXHAUSTIVE else [("simclr", 2, (1,))])
def test_ranks_agree_with_one_eager_process_from_a_cold_and_a_warm_cache(image_root, tmp_path, case, count, blocks):
    launched(tmp_path, "ddp", 1, update_of, case, image_root, tmp_path, blocks, {})
    expected = load_file((tmp_path / "1-0.safetensors").rename(tmp_path / "eager"))
    for is_warm in False, True:
        launched(tmp_path, "ddp", count, update_of, case, image_root, tmp_path, blocks, OVERLAPPED)
        error = max(tiny.distance(load_file(tmp_path / f"{count}-{i}.safetensors"), expected) for i in range(count))
        overlapped, hits = json.loads((tmp_path / "facts0").read_text())
        print(f"{case} on {count} rank(s), {'warm' if is_warm else 'cold'}: gradient {error:.1e}")
        assert error < 1e-4 and overlapped == (count > 1) and (hits or not is_warm)


def compare_own_rows_with_gathered_ones(root):
    updates = []
    for ranks.OWN_ROWS_FROM in 0, 10**6:
        name, keys = keys_of("co2l")
        updates.append([first_update(name, root, keys), first_update("c100_simclr", root, keys_of("simclr")[1])])
    assert all(tiny.distance(own, gathered) < 1e-4 for own, gathered in zip(*updates, strict=True))


def test_a_large_batch_shares_out_the_rows_of_pairwise_losses(image_root, tmp_path):
    launched(tmp_path, "ddp", 2, compare_own_rows_with_gathered_ones, image_root)


def capture_on_one_card():
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    weight = torch.ones(4, device="cuda", requires_grad=True)
    options = {"post_grad_custom_post_pass": collectives.OverlapCollectives.of_ranks()}
    operators, total = torch.ops.onward, torch.zeros(4, device="cuda")

    @torch.compile(fullgraph=True, options=options)
    def loss(x):
        return operators.all_gather_rows(operators.all_reduce_mean(weight * x, 1) + operators.all_reduce_mean(x, 1), 1)

    step = Graphed(lambda x: total.add_(*torch.autograd.grad(loss(x).sum(), weight)))
    for value in range(WARM_UP_STEPS + 3):
        step(torch.full_like(total, value))
    assert total.tolist() == [sum(range(WARM_UP_STEPS + 3))] * 4


@pytest.mark.gpu
def test_nccl_collectives_are_captured(tmp_path):
    launched(tmp_path, "ddp", 1, capture_on_one_card)
