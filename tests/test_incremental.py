"""Class-incremental methods against naive versions of their formulas, and against their official code's values."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tiny
from onward.errors import UserError
from onward.methods.incremental.memory import herd
from onward.methods.incremental.podnet import nca
from onward.storage.checkpoint import Checkpoints
from onward.training.engines import prepared_step
from onward.training.forward import weighed
from onward.training.optimizer import set_learning_rate

OLD, SEEN = 2, 4  # at the second task, of 6 classes


def second_task(root, name, more=None):
    run = tiny.experiment(name, root, {"model.width": 8, **(more or {})})
    task, phase, images, labels = tiny.second_task(run)
    return run.method, task, phase, images, labels


def total(phase, images, labels):
    return weighed(phase.loss, phase.loss_weights, images, labels)[0]


def distance(a, b):
    return (1 - F.cosine_similarity(a, b)).mean()


def pooled(maps):
    return F.normalize(torch.cat([maps.square().sum(3).flatten(1), maps.square().sum(2).flatten(1)], 1))


def test_nca_matches_the_official_code(golden):
    scores = torch.tensor(golden["nca/x"], requires_grad=True)
    loss = nca(float(golden["nca/scale"]) * scores, torch.tensor(golden["nca/labels"]))
    loss.backward()
    assert loss.item() == pytest.approx(golden["nca/loss"], rel=1e-5)
    np.testing.assert_allclose(scores.grad, golden["nca/grad"], rtol=1e-4, atol=1e-7)


def test_herding_matches_the_official_code(golden):
    assert herd(golden["herding/features"], 20).tolist() == golden["herding/picks"].tolist()


def test_herding_fills_up_when_it_keeps_picking_the_same_images():
    assert herd(np.ones((5, 3), np.float32), 4).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("width", [4, 64])
def test_herding_of_a_large_quota_does_not_follow_the_files_order(width):
    features = np.random.default_rng(0).normal(1, 1, (1500, width)).astype(np.float32)
    picks = herd(features, 1200)
    assert len(set(picks)) == 1200
    assert (1499 - herd(features[::-1].copy(), 1200)).tolist() == picks.tolist()


@pytest.mark.parametrize("name", ["c100_il", "c100_bsce"])
def test_il_and_bsce(image_root, name):
    method, _, phase, images, labels = second_task(image_root, name)
    new, old = (one.outputs for one in method.passes(images))
    counts = torch.tensor([3.0, 3, 9, 9]) if name == "c100_bsce" else torch.ones(SEEN)
    weighted = counts * new[:, :SEEN].exp()
    classification = -(weighted[range(8), labels] / weighted.sum(1)).log().mean()
    distillation = -((old[:, :OLD] / 2).softmax(1) * (new[:, :OLD] / 2).log_softmax(1)).sum(1).mean()
    torch.testing.assert_close(total(phase, images, labels), 0.5 * classification + 0.5 * distillation)


def test_il_shifts_weight_to_distillation_as_classes_accumulate(image_root):
    weights = [phase.loss_weights for _, phase, *_ in tiny.untrained_phases(tiny.experiment("c100_il", image_root))]
    assert [w["classification"] for w in weights] == pytest.approx([1, 1 / 2, 1 / 3])
    assert [w["logits"] for w in weights] == pytest.approx([0, 1 / 2, 2 / 3])


@pytest.mark.parametrize(("outputs", "sigmoids"), [(100, 100), (3, SEEN)])
def test_icarl(image_root, outputs, sigmoids):
    method, _, phase, images, labels = second_task(image_root, "c100_icarl", {"method.outputs": outputs})
    new, old = (one.outputs for one in method.passes(images))
    targets = torch.cat([old[:, :OLD].sigmoid(), F.one_hot(labels, sigmoids)[:, OLD:]], 1)
    expected = F.binary_cross_entropy(new[:, :sigmoids].sigmoid(), targets)
    torch.testing.assert_close(total(phase, images, labels), expected)


def test_ucir(image_root):
    method, _, phase, images, _ = second_task(image_root, "c100_ucir", {"scenario.increment": 3})
    labels = torch.tensor([0, 1, 1, 2, 3, 4, 4, 2])
    f, f_bar = (one.encoding.features for one in method.passes(images))
    cos = F.cosine_similarity(f[:, None], method.head.weight()[None, :5], dim=2)
    ranking = [
        sum(max(0, 0.7 - row[y] + rival) for rival in sorted(row[OLD:])[-2:])
        for row, y in zip(cos, labels, strict=True)
        if y < OLD
    ]
    flat = math.sqrt(5 / 3) * 7.5 * distance(f, f_bar)
    expected = F.cross_entropy(method.head.scale * cos, labels) + flat + 2 * sum(ranking) / len(ranking)
    torch.testing.assert_close(total(phase, images, labels), expected)
    assert phase.loss(images, labels.clamp_min(OLD))["ranking"] == 0


@pytest.mark.parametrize("loss", ["released", "printed"])
def test_podnet(image_root, loss):
    method, _, phase, images, labels = second_task(image_root, "c100_podnet", {"method.loss": loss})
    student, teacher = method.passes(images)
    eta, terms = method.head.scale[0], []
    for o, y in zip(eta * student.outputs[:, :SEEN], labels, strict=True):
        others = o.exp().sum() - o[y].exp()
        released, printed = -o[y] + (o.max().exp() + others).log(), -((o[y] - eta * 0.6).exp() / others).log()
        terms.append(released if loss == "released" else printed.relu())
    stages = zip(student.encoding.maps, teacher.encoding.maps, strict=True)
    spatial = sum((pooled(a) - pooled(b)).norm(dim=1).mean() for a, b in stages) / 4
    flat = distance(student.encoding.features, teacher.encoding.features)
    torch.testing.assert_close(total(phase, images, labels), sum(terms) / 8 + math.sqrt(2) * (2.5 * flat + 2 * spatial))


def test_co2l(image_root):
    method, _, phase, images, labels = second_task(image_root, "c10_co2l")
    assert len(images) == 16 and method.teacher_backbone.training

    def log_p(backbone, head, temperature):
        z = F.normalize(head(backbone(images).features))
        return (z @ z.T / temperature - 1e9 * torch.eye(16)).log_softmax(1)

    y = labels.repeat(2)
    positives = (y[:, None] == y) & ~torch.eye(16, dtype=torch.bool)
    contrastive = (y >= OLD) * -(log_p(method.backbone, method.head, 0.5) * positives).sum(1) / positives.sum(1)
    p_bar = log_p(method.teacher_backbone, method.teacher_head, 0.01).exp()
    relations = -(p_bar * log_p(method.backbone, method.head, 0.2)).sum(1)
    expected = 0.5 / 0.07 * contrastive.mean() + relations.mean()
    torch.testing.assert_close(total(phase, images, labels), expected, rtol=1e-4, atol=1e-4)


def test_framework_in_value_and_gradient(image_root):
    method, _, phase, images, labels = second_task(image_root, "c100_bsce_ours", {"model.width": 16})
    weak, branch = images[:8], method.wrapper.simsiam
    student, teacher = method.passes(weak)
    own = method.terms(student, teacher, labels)
    p = [branch.projector(h) for h in method.backbone(images, ssl_rows=16).ssl_features.chunk(2)]
    q = [branch.predictor(one) for one in p]
    simsiam = -(F.cosine_similarity(q[0], p[1].detach()) + F.cosine_similarity(q[1], p[0].detach())).mean() / 2
    blocks = method.backbone.gates, method.teacher_backbone.gates, student.encoding.sources, teacher.encoding.sources
    attention = sum(
        4 * distance(z, z_bar)
        + 2.5 * distance(a(z.detach()), a_bar(z.detach()))
        + 1.5 * distance(a(z_bar), a_bar(z_bar))
        for a, a_bar, z, z_bar in zip(*blocks, strict=True)
    )
    expected = 0.5 * (0.3 * simsiam + 0.7 * own["classification"]) + 0.5 * (own["logits"] + attention / 8)
    actual = total(phase, images, labels)
    torch.testing.assert_close(actual, expected)
    gradients = [dict(enumerate(torch.autograd.grad(loss, phase.parameters))) for loss in (actual, expected)]
    assert tiny.distance(*gradients) < 1e-3


def test_update_is_clamp_then_one_over_alpha_for_gates_and_classifier_then_decay(image_root):
    more = {"method.gradient_limit": 0.01, "train.weight_decay": 0.1}
    run = tiny.experiment("c100_podnet_ours", image_root, more)
    _, phase, images, labels = tiny.second_task(run)
    trained = {name: p for name, p in run.method.named_parameters() if p in {*phase.trained}}
    gradients = torch.autograd.grad(total(phase, images, labels), list(trained.values()))
    expected = {}
    for (name, parameter), gradient in zip(trained.items(), gradients, strict=True):
        boost = 1 / 0.7 if ".gate." in name or name.startswith("head.") else 1
        expected[name] = parameter.detach() - 0.5 * (boost * gradient.clamp(-0.01, 0.01) + 0.1 * parameter.detach())
    with prepared_step(run.method, phase, run.hardware) as step:
        set_learning_rate(step.optimizer, 0.5)
        step(images, labels)
    assert any("head.scale" in name for name in trained) and any("simsiam" in name for name in trained)
    torch.testing.assert_close({name: p.detach() for name, p in trained.items()}, expected)


def test_ablation_without_simsiam_has_no_strong_views(image_root):
    _, _, phase, images, labels = second_task(image_root, "c100_bsce_ours", {"framework.alpha": 1})
    assert len(images) == len(labels)
    assert set(phase.loss(images, labels)) == {"classification", "logits", *ATTENTION}


def test_framework_gives_a_teacher_to_a_baseline_that_has_none(image_root):
    _, _, phase, images, labels = second_task(image_root, "c100_bsce_ours", {"method.name": "replay"})
    assert set(phase.loss(images, labels)) == {"classification", "simsiam", *ATTENTION}


ATTENTION = "attention_source", "attention_new", "attention_old"


def snapshots(root, name, more=None):
    """The method's tensors after each task."""
    run = tiny.experiment(name, root, more)
    return [{k: v.clone() for k, v in run.method.state_dict().items()} for _ in run.run(Checkpoints())]


@pytest.mark.parametrize(
    ("name", "more", "moving"),
    [
        ("c100_ucir", {}, [0, 0, 1, 1, 0, 0]),
        ("c100_podnet", {"method.balance_epochs": 0}, [0, 0, 1, 1, 0, 0]),
        ("c100_podnet", {}, [1, 1, 1, 1, 0, 0]),
        ("c100_bsce", {}, [1, 1, 1, 1, 0, 0]),
    ],
)
def test_frozen_and_unseen_rows_do_not_move(image_root, name, more, moving):
    first, second, _ = (tensors["head.weight.values"].flatten(1) for tensors in snapshots(image_root, name, more))
    assert (first != second).any(1).int().tolist() == moving + [0] * 6


@pytest.mark.parametrize("name", ["c100_podnet", "c10_co2l"])
def test_teacher_is_the_previous_model_and_does_not_move(image_root, name):
    _, second, third = snapshots(image_root, name)
    teachers = [key for key in third if key.startswith("teacher_")]
    assert teachers and all(torch.equal(third[key], second[key.removeprefix("teacher_")]) for key in teachers)


def test_balanced_fine_tuning_moves_only_proxies_and_statistics(image_root):
    more = {"scenario.tasks": 2}
    with_it = snapshots(image_root, "c100_podnet", more)[1]
    without = snapshots(image_root, "c100_podnet", more | {"method.balance_epochs": 0})[1]
    moved = {key for key in with_it if not torch.equal(with_it[key], without[key])}
    assert {key for key in moved if "running" not in key} == {"head.weight.values"}
    assert "backbone.bn1.running_mean" in moved


@pytest.mark.parametrize("name", ["c100_ucir", "c100_podnet"])
def test_new_classes_are_imprinted_at_the_old_norm(image_root, name):
    run = tiny.experiment(name, image_root, {"method.proxies": 1} if "podnet" in name else {})
    with run.task(0) as (task, _):
        list(run.method.wrapped_phases(task))
    with run.task(1) as (task, _):
        next(run.method.wrapped_phases(task))
        weight = run.method.head.weight.values.detach().flatten(1)
        mean = F.normalize(task.features(task.samples_of(3), run.recipe.test_view)).mean(0)
    direction = mean if "podnet" in name else F.normalize(mean, dim=0)
    torch.testing.assert_close(weight[3], direction * weight[:OLD].norm(dim=1).mean(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "memory", "counts"),
    [
        ("c100_finetune", {}, [0, 0, 0, 0]),
        ("c100_joint", {}, [9, 9, 9, 9]),
        ("c100_replay", {}, [3, 3, 3, 3]),
        ("c100_replay", {"memory.per_class": 20}, [9, 9, 9, 9]),
        ("c100_podnet", {"memory.total": 10}, [3, 3, 2, 2]),
        ("c10_co2l", {"memory.total": 10}, [3, 3, 2, 2]),
    ],
)
def test_a_task_sees_its_own_images_and_the_exemplars_alone(image_root, name, memory, counts):
    run = tiny.experiment(name, image_root, memory)
    seen_before = set()
    for task, phase, *_ in tiny.untrained_phases(run):
        assert set(phase.samples) <= seen_before | set(task.samples)
        seen_before = set(phase.samples) | (seen_before if phase.name != "train" else set())
        if task.index == 1:
            with pytest.raises(UserError, match="neither of the task nor remembered"):
                task.features(run.tasks.stages[2].samples, run.recipe.test_view)
        if task.index == 2 and phase.name == "train":
            assert np.bincount(task.labels[phase.samples]).tolist() == [*counts, 9, 9]


def test_nme_uses_exemplars_and_their_mirror_images(image_root):
    run = tiny.experiment("c100_replay", image_root)
    with run.task(0) as (task, _):
        list(run.method.wrapped_phases(task))
        scorer, exemplars = run.method.scorers(task)["nme"], run.method.exemplars.of_class[1]
        both = torch.cat([task.features(exemplars, type(run.recipe.test_view)(flip=flip)) for flip in (0, 1)])
    query = torch.randn(1, both.shape[1])
    torch.testing.assert_close(scorer(query)[:, 1], F.cosine_similarity(query, F.normalize(both).mean(0)[None]))


def test_co2l_keeps_its_momentum_between_tasks(image_root):
    kept, restarted = (snapshots(image_root, "c10_co2l", {"train.keep_momentum": keep}) for keep in (True, False))
    assert tiny.distance(kept[0], restarted[0]) == 0 < tiny.distance(kept[1], restarted[1])


@pytest.mark.parametrize("backbone", ["resnet34", "resnet50", "resnet32"])
def test_other_backbones_train_under_the_framework(train, backbone):
    assert len(train("c100_podnet_ours", {"model.backbone": backbone, "scenario.tasks": 2})["accuracy"]) == 2


@pytest.mark.parametrize(
    ("name", "more", "message"),
    [
        ("c100_icarl", {"memory.per_class": 0}, "classifies by its exemplars"),
        ("c100_replay", {"memory.total": 5}, "less than one exemplar"),
        ("c100_podnet", {"train.first_lr": 1e6}, "training diverged"),
        ("c100_sl", {"method.projector.depth": 2}, "choose one with method.projector.kind"),
        ("c100_ucir", {"scenario.kind": "data"}, "expects new classes in each task"),
        ("c100_sl", {"framework": {"view": "first"}, "model.gates": "se"}, "wraps class-incremental methods"),
    ],
)
def test_impossible_combinations_are_refused(train, name, more, message):
    with pytest.raises(UserError, match=message):
        train(name, more)
