"""The pretrained methods against their formulas, written out here with no code of theirs and no fused attention."""

import math

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F

import tiny
from onward.methods.pretrained.fecam import Gaussian
from onward.methods.pretrained.inflora import Update
from onward.methods.pretrained.ranpac import RIDGES
from onward.models.adapted import Adapted
from onward.models.vit import is_vit, vit_features
from onward.recipe import Optimization
from onward.training.forward import weighed
from onward.training.optimizer import learning_rate


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def close(ours, expected, tolerance=1e-4):
    torch.testing.assert_close(ours.double(), torch.as_tensor(expected).double(), rtol=tolerance, atol=tolerance / 10)


def cos(a, b):
    return a @ b / (a.norm() * b.norm())


def vit(method, image, prompts=None, prefixes=(), adapters=(), updates=()):
    """The features of one image."""
    net = method.backbone.network
    x = torch.cat([net.cls_token[0], net.patch_embed.proj(image[None])[0].flatten(1).T]) + net.pos_embed[0]
    if prompts is not None:
        x = torch.cat([x[:1], prompts + net.pos_embed[0, 0], x[1:]])
    for index, block in enumerate(net.blocks):
        weight = block.attn.qkv.weight + (F.pad(updates[index], (0, 0, 32, 0)) if updates else 0)
        q, k, v = (block.norm1(x) @ weight.T + block.attn.qkv.bias).chunk(3, 1)
        if index < len(prefixes):
            k, v = torch.cat([prefixes[index][0], k]), torch.cat([prefixes[index][1], v])
        heads = [(q[:, h] @ k[:, h].T / 4).softmax(1) @ v[:, h] for h in (slice(0, 16), slice(16, 32))]
        x = x + block.attn.proj(torch.cat(heads, 1))
        beside = 0.1 * adapters[index].up(adapters[index].down(x).relu()) if adapters else 0
        x = x + block.mlp(block.norm2(x)) + beside
    return net.norm(x)[0] if prompts is None else net.norm(x)[1 : 1 + len(prompts)].mean(0)


def linear(method, features):
    return method.head.weight.values @ features + method.head.bias.values


def adapted(method, image):
    features = vit(method, image, adapters=method.adapters)
    return method.head.scale * torch.stack([cos(features, row) for row in method.head.weight.values]), 0


def l2p(method, image):
    similarities = torch.stack([cos(vit(method, image), key) for key in method.keys])
    chosen = similarities.argsort(descending=True)[:2]
    return linear(method, vit(method, image, torch.cat([*method.prompts[chosen]]))), -0.1 * similarities[chosen].sum()


def dualprompt(method, image):
    features = vit(method, image, prefixes=[method.general[0], method.expert[0]])
    return linear(method, features), -0.1 * cos(vit(method, image), method.key)


def coda(method, image):
    query, prefixes = vit(method, image), []
    for block in range(2):
        parts = method.prompts, method.keys, method.attention
        components = zip(*([*part.earlier[block, :2], *part.present[block]] for part in parts), strict=True)
        prefixes.append(sum(cos(query * a, k) * p for p, k, a in components).view(2, 4, 32))
    return linear(method, vit(method, image, prefixes=prefixes)), 0


def slca(method, image):
    return linear(method, vit(method, image)), 0


def inflora(method, image):
    return linear(method, vit(method, image, updates=[update.up @ update.down for update in method.updates])), 0


FORMULAS = {"aper": adapted, "ranpac": adapted, "ease": adapted}
FORMULAS |= {formula.__name__: formula for formula in (l2p, dualprompt, coda, slca, inflora)}


@pytest.mark.parametrize("name", FORMULAS)
def test_loss_and_gradients(image_root, name):
    run = tiny.experiment(f"c100_{name}", image_root)
    phases = tiny.untrained_phases(run)
    task, phase, images, labels = next(found for found in phases if found[0].index or name in ("aper", "ranpac"))
    method, new, expected = run.method.eval(), task.classes, 0
    for image, label in zip(images, labels, strict=True):
        logits, added = FORMULAS[name](method, image)
        expected += (logits[new.start : new.stop].logsumexp(0) - logits[label] + added) / len(images)
    ours, _ = weighed(phase.loss, phase.loss_weights, images, labels)
    close(ours, expected)
    for gradients in zip(*(torch.autograd.grad(loss, phase.trained) for loss in (ours, expected)), strict=True):
        close(*gradients)


@pytest.mark.parametrize(
    "arguments",
    [
        {"global_pool": "avg", "class_token": False, "qkv_bias": False},
        {"reg_tokens": 2, "no_embed_class": True, "init_values": 0.5, "qk_norm": True, "pre_norm": True},
        {"global_pool": "map"},
    ],
)
def test_other_kinds_of_vit_give_timms_features(arguments):
    backbone = Adapted(timm.create_model("test_vit", num_classes=0, img_size=32, depth=2, **arguments), 64).eval()
    images = torch.randn(3, 3, 32, 32)
    assert is_vit(backbone)
    close(vit_features(backbone, images), backbone(images).features)


def learned(name, root, more=None):
    """The method after three tasks, with shaken weights, and each class's features from its own task."""
    run, features = tiny.experiment(name, root, more), []
    for index in range(3):
        with run.task(index) as (task, _):
            for phase in run.method.phases(task):
                for parameter in phase.trained:
                    parameter.detach().add_(0.2 * torch.randn_like(parameter))
            features += [task.features(task.samples_of(label), run.recipe.test_view) for label in task.classes]
    return run.method.eval(), features


def scores(method, features):
    return method.classifiers()["classifier"](features)[:, :6]


@pytest.mark.parametrize("name", ["simplecil", "aper"])
def test_prototypes(image_root, name):
    method, features = learned(f"c100_{name}", image_root)
    queries = features[3]
    close(scores(method, queries), [[cos(query, rows.mean(0)) for rows in features] for query in queries])
    if name == "aper":
        image = torch.rand(3, 16, 16)
        both = torch.cat([vit(method, image), vit(method, image, adapters=method.adapters)])
        close(method.evaluated_features(image[None])[0], both)


def test_fecam(image_root):
    method, features = learned("c100_fecam", image_root)
    unit = [F.normalize(rows).double().numpy() for rows in features]
    for label, rows in enumerate(unit):
        s = np.cov(rows.T) + np.cov(rows.T).diagonal().mean() * np.eye(32)
        inverse, offsets = np.linalg.inv(s / np.sqrt(np.outer(s.diagonal(), s.diagonal()))), unit[0] - rows.mean(0)
        close(scores(method, features[0])[:, label], -np.einsum("ni,ij,nj->n", offsets, inverse, offsets))


def test_fecam_takes_a_class_of_one_image():
    gaussian = Gaussian(3)
    gaussian.fit(torch.tensor([[1.0, 0, 0]]), 1)
    close(gaussian(torch.tensor([[0.0, 1, 0]])), [2])


@pytest.mark.parametrize("projections", [10, 40])
def test_ranpac_with_more_and_fewer_images_than_projections(image_root, monkeypatch, projections):
    keys = {"method.adapter_width": 0, "method.projections": projections}
    with monkeypatch.context() as patch:
        patch.setattr("onward.methods.pretrained.ranpac.RIDGES", [1e8, 3.0])
        method, features = learned("c100_ranpac", image_root, keys)
    h, y = (torch.cat(features) @ method.projection).relu().double(), torch.eye(6).double().repeat_interleave(9, 0)

    def fit(rows, ridge):
        return torch.linalg.solve(h[rows].T @ h[rows] + ridge * torch.eye(projections), h[rows].T @ y[rows])

    close(scores(method, torch.cat(features)), h @ fit(slice(None), 3.0), 1e-3)
    order = torch.randperm(54)[:20]
    errors = [(h[order[16:]] @ fit(order[:16], ridge) - y[order[16:]]).square().sum() for ridge in RIDGES[5:]]
    close(method.held_out_errors(torch.cat(features)[order], y[order], torch.arange(20))[5:], errors, 1e-3)


def test_ease(image_root):
    method, features = learned("c100_ease", image_root)
    p = [[*rows.mean(0).view(-1, 32)] for rows in features]
    for c in range(4):
        for j in range(c // 2 + 1, 3):
            shares = torch.stack([cos(p[c][c // 2], p[n][c // 2]) for n in range(2 * j, 6)]).softmax(0)
            p[c].append(sum(share * p[n][j] for share, n in zip(shares, range(2 * j, 6), strict=True)))
    image = torch.rand(3, 16, 16)
    f = [vit(method, image, adapters=adapters) for adapters in method.subspaces]
    expected = [sum(cos(f[j], p[c][j]) * (1 if j == c // 2 else 0.1 / 2) for j in range(3)) for c in range(6)]
    close(scores(method, method.evaluated_features(image[None]))[0], expected)
    assert not torch.allclose(f[0], f[1], atol=1e-3)


def test_dualprompt_hands_its_prefix_on_and_tests_with_the_nearest_key(image_root):
    run, started = tiny.experiment("c100_dualprompt", image_root), []
    method, fresh = run.method, run.method.keys.clone()
    for index in range(2):
        with run.task(index) as (task, _):
            for _ in method.phases(task):
                started.append((method.expert.detach().clone(), method.key.detach().clone()))
                method.expert.detach().add_(1), method.key.detach().add_(1)
    assert torch.equal(started[1][0], method.experts[0]) and torch.equal(started[1][1], fresh[1])
    images, nearest = torch.rand(3, 3, 16, 16), [5, 0, 5]
    for method.votes, tasks in (False, nearest), (True, [5, 5, 5]):
        prefixes = ([method.general[0], method.experts[task, 0]] for task in tasks)
        expected = [vit(method, image, prefixes=one) for image, one in zip(images, prefixes, strict=True)]
        close(method.prompted(images, method.keys[nearest]), torch.stack(expected))


def test_codas_components_start_orthogonal_to_the_trained_ones(image_root):
    method, _ = learned("c100_coda", image_root)
    for part in method.prompts, method.keys, method.attention:
        trained = part.present.detach().clone()
        part.begin(3)
        assert torch.equal(part.earlier[:, 4:6], trained)
        close(part() @ part.present.mT, torch.cat([torch.zeros(12, 2), torch.eye(2)]).expand(2, -1, -1))


def test_codas_schedule():
    options = Optimization(epochs=20, lr=0.001, schedule="quarter_cosine")
    expected = [0.001 * math.cos(0.495 * math.pi * max(epoch - 1, 0) / 19) for epoch in range(20)]
    assert [learning_rate(options, epoch, 3, 7) for epoch in range(20)] == pytest.approx(expected)


def test_slca_aligns_a_copy_of_its_head_on_the_classes_gaussians(image_root):
    method, features = learned("c100_slca", image_root)
    for label, rows in enumerate(features):
        close(method.factors[label] @ method.factors[label].T, torch.cov(rows.T) + 1e-4 * torch.eye(32))
    method.factors.zero_()
    means = torch.stack([(0.9 + 0.1 * (c // 2 + 1) / 3) * rows.mean(0) for c, rows in enumerate(features)])
    close(method.drawn_features()[:, 0], means)
    logits, labels = torch.randn(5, 6), torch.arange(5)
    norms = logits.view(5, 3, 2).norm(dim=2).mean(1, keepdim=True)
    close(method.alignment_loss(logits, labels), F.cross_entropy(logits / (0.1 * norms), labels))
    before, after = (method.alignment_loss(h(means)[:, :6], torch.arange(6)) for h in (method.head, method.aligned))
    assert after < before


def test_inflora_keeps_clear_of_the_reserved_directions():
    update, moment = Update(4, 8, 1), torch.tensor([50, 30, 15, 5.0]).sqrt().diag().double()
    update.reserve(moment, 0.9, is_first=True)  # three directions reach 0.9, and the first task stops one short
    close(update.used, torch.tensor([1, 1, 0, 0]).diag())
    update.aim(moment)
    close(update.down.abs(), [[0, 0, 3**-0.5, 0]])
    for energy, used in (0.7, [1, 1, 0, 0]), (0.9, [1, 1, 1, 0]), (1, [1, 1, 1, 1]), (1, [1, 1, 1, 1]):
        update.reserve(moment, energy, is_first=False)
        close(update.used, torch.tensor(used).diag())


def test_infloras_merged_weights_compute_what_was_trained(image_root):
    run = tiny.experiment("c100_inflora", image_root)
    method, phases, image = run.method, tiny.untrained_phases(run), torch.rand(3, 16, 16)
    next(phases)
    trained = vit(method, image, updates=[update.up @ update.down for update in method.updates])
    assert not torch.allclose(trained, vit(method, image), atol=1e-4)
    next(phases)
    close(method.evaluated_features(image[None])[0], trained)
