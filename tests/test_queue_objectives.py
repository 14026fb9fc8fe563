"""MoCo, SwAV and multi-crop against formulas that are written apart from them."""

import math

import pytest
import torch
import torch.nn.functional as F

import tiny
from onward.errors import UserError
from onward.kernels import moco, queue_contrast
from onward.models.resnet import BLOCKS
from onward.training.engines import prepared_step
from onward.training.optimizer import set_learning_rate

CASSLE = {"method.strategy": "cassle"}


@pytest.fixture(autouse=True)
def shallow(monkeypatch):
    monkeypatch.setitem(BLOCKS, "resnet18", (1, 1))


def info_nce(q, k, queue, temperature):
    q, k = F.normalize(q, dim=1), F.normalize(k, dim=1)
    logits = torch.cat([(q * k).sum(1, keepdim=True), q @ queue.T], 1)
    return F.cross_entropy(logits / temperature, torch.zeros(len(q), dtype=torch.int64, device=q.device))


def assert_same_loss(ours, theirs, parameters):
    torch.testing.assert_close(ours, theirs)
    found, expected = (torch.autograd.grad(3 * one, parameters, retain_graph=True) for one in (ours, theirs))
    assert tiny.distance(dict(enumerate(found)), dict(enumerate(expected))) < 1e-4


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("temperature", [0.2, 0.005])
def test_the_tiled_loss_is_info_nce_and_saves_nothing_of_the_queues_size(monkeypatch, device, temperature):
    monkeypatch.setitem(moco.SCORES_PER_TILE, device, 7 * 100)
    q, k, queue = torch.randn(1015, 9, generator=torch.Generator().manual_seed(0)).to(device).split([7, 7, 1001])
    q, queue, saved = q.clone().requires_grad_(), F.normalize(queue, dim=1), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
        ours = queue_contrast(q, k, queue, temperature=temperature)
    assert max(saved) == q.numel()
    assert_same_loss(ours, info_nce(q, k, queue, temperature), [q])


def test_moco_contrasts_each_view_with_the_others_queue_and_then_replaces_the_oldest_keys(image_root):
    run = tiny.experiment("c100_moco", image_root, CASSLE | {"method.queue": 20})
    method, (_, phase, images, labels) = run.method, tiny.second_task(run)
    method.queue.position.fill_(16)
    queue, terms = method.queue.rows.clone(), phase.loss(images, labels)
    q = [method.projector(method.backbone(view).features) for view in images.chunk(2)]
    k = [method.teacher_projector(method.teacher_backbone(view).features) for view in images.chunk(2)]
    expected = (info_nce(q[0], k[1], queue[1], 0.2) + info_nce(q[1], k[0], queue[0], 0.2)) / 2
    assert_same_loss(terms["moco"], expected, [*method.projector.parameters(), *method.backbone.parameters()])
    queue[:, [16, 17, 18, 19, 0, 1, 2, 3]] = F.normalize(torch.stack(k), dim=2)
    torch.testing.assert_close(method.queue.rows, queue)

    old = method.wrapper
    p = torch.cat([old.distillation_predictor(F.normalize(view, dim=1)) for view in q])
    z_bar = torch.cat([old.teacher_projector(old.teacher_backbone(view).features) for view in images.chunk(2)])
    s, diagonal = F.normalize(p, dim=1) @ F.normalize(z_bar, dim=1).T / 0.2, torch.arange(16)
    torch.testing.assert_close(
        terms["distillation"], (F.cross_entropy(s, diagonal) + F.cross_entropy(s.T, diagonal)) / 2
    )


def test_mocos_momentum_rises_by_a_cosine_to_its_final_value(image_root):
    method = tiny.experiment("c100_moco", image_root).method
    method.steps.fill_(4)
    weight, target = method.backbone.conv1.weight, method.teacher_backbone.conv1.weight
    for step in range(5):
        target.zero_()
        method.follow()
        momentum = 0.999 - 0.009 * (1 + math.cos(math.pi * step / 4)) / 2
        torch.testing.assert_close(target, (1 - momentum) * weight, rtol=1e-4, atol=0)


def scores(prototypes, z):
    return (
        F.normalize(z, dim=1) @ (prototypes.gain * prototypes.direction / prototypes.direction.norm(dim=1)[:, None]).T
    )


def codes(s):
    q = (s.detach().double() / 0.05).exp()
    for _ in range(3):
        q = q / q.sum(0)
        q = q / q.sum(1, keepdim=True)
    return q[:8].float()


@pytest.mark.parametrize(("epoch", "small_crops"), [(0, None), (1, None), (1, 3)])
def test_swav_predicts_the_large_views_codes_from_all_other_views(image_root, epoch, small_crops):
    keys = {"method.queue_from_epoch": 1, "train.epochs": 2, "method.small_crops": small_crops}
    run = tiny.experiment("c100_swav", image_root, CASSLE | keys)
    for task, phase, feed in tiny.phases_of(run):
        if task.index == 1:
            images, labels = next(feed.epoch(phase, run.method.remembered(), [0]))
            break
    tiny.stay_in_phase(method := run.method, phase)
    method.step += epoch * phase.steps_per_epoch
    queue, terms = method.queue.rows.normal_().clone(), phase.loss(images, labels)
    views = [*images[0].chunk(2), *images[1].chunk(3)] if small_crops else images.chunk(2)
    assert [view.shape[-1] for view in views] == [16, 16, *[7] * (small_crops or 0)]
    z = [method.projector(method.backbone(view).features) for view in views]
    s = [scores(method.prototypes, one) for one in z]
    q = [codes(torch.cat([s[v], scores(method.prototypes, queue[v])]) if epoch else s[v]) for v in (0, 1)]
    pairs = [F.cross_entropy(s[w] / 0.1, q[v]) for v in (0, 1) for w in range(len(s)) if w != v]
    trained = [*method.prototypes.parameters(), *method.backbone.parameters()]
    assert_same_loss(terms["swav"], torch.stack(pairs).mean(), trained)
    torch.testing.assert_close(method.queue.rows[:, :8], torch.stack(z[:2]))

    old, distances = method.wrapper, []
    for view, own in zip(views[:2], z, strict=False):
        target = scores(old.teacher_prototypes, old.teacher_projector(old.teacher_backbone(view).features)) / 0.1
        predicted = scores(old.distillation_prototypes, old.distillation_predictor(own)) / 0.1
        distances.append(F.cross_entropy(predicted, target.softmax(1)))
    assert_same_loss(terms["distillation"], sum(distances) / 2, [*old.distillation_prototypes.parameters()])
    assert {*old.distillation_prototypes.parameters()} <= {*phase.trained}


def test_frozen_prototypes_stand_still_and_lars_may_scale_vectors(image_root):
    keys = {"method.frozen_epochs": 1, "train.epochs": 2, "train.weight_decay": 0.1}
    run = tiny.experiment("c100_swav", image_root, keys)
    method, (_, phase, images, labels) = run.method, tiny.second_task(run)
    start, scale = method.prototypes.weight().detach(), method.backbone.bn1.weight.detach().clone()
    with prepared_step(method, phase, run.hardware) as step:
        set_learning_rate(step.optimizer, 100)
        step(images, labels)
        assert float((method.backbone.bn1.weight.detach() - scale).norm() / scale.norm()) == pytest.approx(
            0.018, abs=0.0021
        )
        for _ in range(phase.steps_per_epoch - 1):
            step(images, labels)
        assert torch.equal(method.prototypes.weight(), start)
        step(images, labels)
        assert not torch.equal(method.prototypes.weight(), start)


def test_trex_classifies_its_small_views_too(image_root):
    run = tiny.experiment("c100_trex", image_root, {"method.small_crops": 2, "method.small_size": 8})
    _, phase, feed = next(phases := tiny.phases_of(run))
    (large, small), labels = next(feed.epoch(phase, run.method.remembered(), [0]))
    tiny.stay_in_phase(method := run.method, phase)
    outputs = [method.head(method.projector(method.backbone(v).features)) for v in (*large.chunk(2), *small.chunk(2))]
    expected = sum(F.cross_entropy(one[:, :2], labels) for one in outputs) / 4
    torch.testing.assert_close(phase.loss((large, small), labels)["classification"], expected)
    assert (phase.views[2].min_area, phase.views[2].max_area, phase.views[2].jitter) == (0.05, 0.14, 0.8)
    phases.close()


@pytest.mark.parametrize(("name", "more"), [("c100_moco", {}), ("c100_swav", {"method.small_crops": 1})])
def test_resumes_bit_for_bit_with_its_queue(train, tmp_path, name, more):
    keys = CASSLE | more | {"train.epochs": 2, "scenario.tasks": 2}
    train(name, keys, "unbroken")
    assert tiny.stopped_every(3, lambda: train(name, keys)) >= 2
    assert (tmp_path / "run/model.safetensors").read_bytes() == (tmp_path / "unbroken/model.safetensors").read_bytes()
    assert not [name for name in tiny.weights(tmp_path / "run") if "queue" in name or "teacher" in name]


@pytest.mark.parametrize(("name", "more"), [("c100_moco", {}), ("c100_swav", {"method.small_crops": 1})])
def test_a_compiled_step_reads_the_queue_before_it_writes_to_it(train, tmp_path, name, more):
    keys = more | {"scenario.tasks": 1, "train.epochs": 2, "train.lr": 1e-3, "train.warmup_epochs": 0}
    for out, backend in ("eager", False), ("traced", "aot_eager"):
        train(name, keys | {"train.compile": backend}, out)
    eager, traced = ([row["loss"] for row in tiny.metrics(tmp_path / out)] for out in ("eager", "traced"))
    assert traced == pytest.approx(eager, rel=1e-3)


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"method.queue": 7}, "at least one batch"), ({"method.small_crops": 1, "method.small_size": 16}, "less than")],
)
def test_sizes_that_cannot_work_are_refused(train, keys, message):
    with pytest.raises(UserError, match=message):
        train("c100_swav", keys)
