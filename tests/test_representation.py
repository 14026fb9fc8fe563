"""Objectives and strategies against naive versions of their formulas."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F

import tiny
from onward.loading.recipes import load_recipe
from onward.storage.checkpoint import Checkpoints
from onward.storage.models import whole_weights
from onward.training.engines import prepared_step
from onward.training.forward import weighed
from onward.training.optimizer import set_learning_rate


def second_task(root, name, more=None):
    run = tiny.experiment(name, root, {"model.width": 8, **(more or {})})
    return run.method, *tiny.second_task(run)[1:]


def view_by_view(images, backbone, projector=None):
    """As the official code does it: a call for each view, so that BatchNorm sees one at a time."""
    h = [backbone(view).features for view in images.chunk(2)]
    return [projector(one) for one in h] if projector else h


def contrastive(z, labels):
    z, y = F.normalize(torch.cat(z)), labels.repeat(2)
    s, others = z @ z.T / 0.2, ~torch.eye(len(z), dtype=torch.bool)
    return sum(s[i, others[i]].logsumexp(0) - s[i, others[i] & (y == y[i])].mean() for i in range(len(z))) / len(z)


def barlow(a, b):
    a, b = ((x - x.mean(0)) / (x.var(0, unbiased=False) + 1e-5).sqrt() for x in (a, b))
    c = a.T @ b / len(a)
    return 0.1 * ((c.diag() - 1).square().sum() + 0.005 * (c - c.diag().diag()).square().sum())


def vicreg(a, b):
    variance = sum((1 - (x.var(0) + 1e-4).sqrt()).relu().mean() for x in (a, b))
    covariance = sum((x.T.cov() - x.var(0).diag()).square().sum() / x.shape[1] for x in (a, b))
    return 25 * (a - b).square().mean() + 25 * variance + covariance


def cos(a, b):
    return F.cosine_similarity(a, b).mean()


def naive_objective(name, method, images, labels):
    z = view_by_view(images, method.backbone, method.projector)
    if name in ("sl", "slmlp"):
        return sum(F.cross_entropy(method.head(one)[:, 2:4], labels - 2) for one in z) / 2
    if name == "trex":
        w = F.normalize(method.head.weight.values[2:4])
        return sum(F.cross_entropy(F.normalize(one) @ w.T / 0.1, labels - 2) for one in z) / 2
    if name in ("supcon", "simclr"):
        return contrastive(z, labels if name == "supcon" else torch.arange(len(labels)))
    if name in ("barlow", "vicreg"):
        return {"barlow": barlow, "vicreg": vicreg}[name](*z)
    q = [method.predictor(one) for one in z]
    if name == "simsiam":
        return -(cos(q[0], z[1].detach()) + cos(q[1], z[0].detach())) / 2
    target = view_by_view(images, method.teacher_backbone.train(), method.teacher_projector.train())
    return 4 - 2 * cos(q[0], target[1]) - 2 * cos(q[1], target[0])


def assert_same_loss(phase, images, labels, expected):
    actual = weighed(phase.loss, phase.loss_weights, images, labels)[0]
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)
    gradients = [dict(enumerate(torch.autograd.grad(loss, phase.parameters))) for loss in (actual, expected)]
    assert tiny.distance(*gradients) < 5e-3


@pytest.mark.parametrize("name", ["sl", "slmlp", "trex", "supcon", "simclr", "barlow", "vicreg", "simsiam", "byol"])
def test_objective(image_root, name):
    method, phase, images, labels = second_task(image_root, f"c100_{name}")
    assert_same_loss(phase, images, labels, naive_objective(name, method, images, labels))


def test_pfr_with_a_teacher_on_batch_statistics(image_root):
    method, phase, images, labels = second_task(image_root, "c100_sl", {"method.strategy": "pfr"})
    h, h_bar = (
        view_by_view(images, method.backbone),
        view_by_view(images, copy.deepcopy(method.wrapper.teacher_backbone).train()),
    )
    distillation = -sum(cos(method.wrapper.distillation_predictor(a), b) for a, b in zip(h, h_bar, strict=True)) / 2
    assert_same_loss(phase, images, labels, naive_objective("sl", method, images, labels) + 10 * distillation)


@pytest.mark.parametrize("name", ["barlow", "simclr", "byol", "vicreg", "simsiam"])
def test_cassle(image_root, name):
    method, phase, images, labels = second_task(image_root, f"c100_{name}", {"method.strategy": "cassle"})
    p = [method.wrapper.distillation_predictor(z) for z in view_by_view(images, method.backbone, method.projector)]
    teacher = (
        copy.deepcopy(method.wrapper.teacher_backbone).train(),
        copy.deepcopy(method.wrapper.teacher_projector).train(),
    )
    z_bar = view_by_view(images, *teacher)
    all_p, all_z_bar = torch.cat(p), torch.cat(z_bar)
    s, diagonal = F.normalize(all_p) @ F.normalize(all_z_bar).T / 0.2, torch.arange(16)
    distillation = {
        "barlow": (barlow(p[0], z_bar[0]) + barlow(p[1], z_bar[1])) / 2,
        "simclr": (F.cross_entropy(s, diagonal) + F.cross_entropy(s.T, diagonal)) / 2,
        "byol": 2 - 2 * cos(all_p, all_z_bar),
        "vicreg": 25 * (all_p - all_z_bar).square().mean(),
        "simsiam": -cos(all_p, all_z_bar),
    }[name]
    assert_same_loss(phase, images, labels, naive_objective(name, method, images, labels) + distillation)


def test_lwf_passes_features_through_every_old_projector_and_head(image_root):
    run = tiny.experiment("c100_slmlp", image_root, {"model.width": 8, "method.strategy": "lwf"})
    learner, past = run.method, []
    for task, phase, images, labels in tiny.untrained_phases(run):
        if task.index == 2:
            actual = phase.loss(images, labels)["distillation"]
            break
        past.append(copy.deepcopy((learner.backbone, learner.projector, learner.head)))

    def old_logits(h):
        return torch.cat([head(projector(h))[:, 2 * t : 2 * t + 2] for t, (_, projector, head) in enumerate(past)], 1)

    views = zip(view_by_view(images, learner.backbone), view_by_view(images, past[-1][0]), strict=True)
    expected = sum(F.cross_entropy(old_logits(h) / 2, (old_logits(h_bar) / 2).softmax(1)) for h, h_bar in views) / 2
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("name", "more", "fresh"),
    [
        ("c100_slmlp", {}, {"projector", "head"}),
        ("c100_slmlp", {"method.projector.reset": False}, {"head"}),
        ("c100_simclr", {}, set()),
        ("c100_barlow", {"method.projector.reset": True}, {"projector"}),
        ("c100_simsiam", {"method.strategy": "cassle"}, set()),
        ("c100_trex", {"method.strategy": "pfr"}, {"projector", "head"}),
    ],
)
def test_which_heads_are_fresh_in_a_new_task(image_root, name, more, fresh):
    run = tiny.experiment(name, image_root, more)
    with run.task(0) as (task, _):
        list(run.method.wrapped_phases(task))
    before = copy.deepcopy(whole_weights(run.method))
    with run.task(1) as (task, _):
        next(run.method.wrapped_phases(task))
    assert {k.split(".")[0] for k, now in whole_weights(run.method).items() if not torch.equal(now, before[k])} == fresh


def test_byols_target_follows_a_reset_projector(image_root):
    run = tiny.experiment("c100_byol", image_root, {"method.projector.reset": True})
    with run.task(1) as (task, _):
        next(run.method.wrapped_phases(task))
    assert tiny.distance(run.method.teacher_projector.state_dict(), run.method.projector.state_dict()) == 0


def test_teacher_is_the_previous_model_and_does_not_move(image_root):
    run = tiny.experiment("c100_barlow", image_root, {"method.strategy": "cassle"})
    next(run.run(Checkpoints()))
    previous = copy.deepcopy(run.method.backbone.state_dict())
    with run.task(1) as (task, feed):
        phase = next(run.method.wrapped_phases(task))
        with prepared_step(run.method, phase, run.hardware) as step:
            set_learning_rate(step.optimizer, 0.1)
            step(*next(feed.batches(task.samples[None, :8], phase.views, [0])))
    assert tiny.distance(run.method.wrapper.teacher_backbone.state_dict(), previous) == 0
    assert tiny.distance(run.method.backbone.state_dict(), previous) > 0


@pytest.mark.parametrize(
    ("name", "more", "widths"),
    [
        ("c100_sl", {}, []),
        ("c100_sl", {"method.projector.kind": "simclr"}, [128, 16]),
        ("c100_slmlp", {"method.projector.kind": "trex"}, [128, 128, 128, 32]),
        ("c100_supcon", {"method.projector.kind": "trex"}, [128, 128, 128, 16]),
        ("c100_barlow", {"method.projector": {"kind": "mlp_p", "depth": 2, "hidden": 7, "output": 5}}, [7, 7, 5]),
    ],
)
def test_any_projector_goes_with_any_objective(image_root, name, more, widths):
    run = tiny.experiment(name, image_root, more)
    assert [layer.out_features for layer in run.method.projector.layers if hasattr(layer, "in_features")] == widths
    _, phase, images, labels = next(tiny.untrained_phases(run))
    assert all(term.isfinite() for term in phase.loss(images, labels).values())


def test_lars_step_and_byols_moving_average(image_root):
    run = tiny.experiment("c100_byol", image_root, {"train.weight_decay": 0.01, "train.epochs": 2})
    _, phase, images, labels = next(tiny.untrained_phases(run))
    run.method.step.fill_(1)  # of 4
    gradients, expected = torch.autograd.grad(phase.loss(images, labels)["byol"], phase.parameters), []
    for w, g in zip((parameter.detach() for parameter in phase.parameters), gradients, strict=True):
        r = min(0.02 * w.norm() / (g.norm() + 0.01 * w.norm() + 1e-8) / 0.5, 1)
        expected.append(w - 0.5 * (r * (g + 0.01 * w) if w.ndim > 1 else g))
    target, tau = run.method.teacher_backbone.conv1.weight, 1 - 0.01 * (1 + math.cos(math.pi / 4)) / 2
    expected_target = tau * target + (1 - tau) * expected[0]
    with prepared_step(run.method, phase, run.hardware) as step:
        set_learning_rate(step.optimizer, 0.5)
        step(images, labels)
    torch.testing.assert_close([parameter.detach() for parameter in phase.parameters], expected)
    torch.testing.assert_close(target, expected_target)


@pytest.mark.parametrize(
    ("objective", "lambdas"),
    [
        ("sl", [1, 10, 10, 15]),
        ("slmlp", [3, 3, 10, 1]),
        ("trex", [3, 3, 10, 1]),
        ("supcon", [3, 10, 25, 10]),
        ("barlow", [25, 25, 25, 25]),
        ("simclr", [3, 3, 15, 3]),
    ],
)
def test_recipes_carry_the_papers_pfr_lambda(objective, lambdas):
    scenarios = "c10", "c100", "c100x20", "in100", "pair"
    assert [load_recipe(f"{s}_{objective}").method.lambdas.pfr for s in scenarios] == [*lambdas, lambdas[1]]
