import copy

import pytest
import torch
import torchvision
from torch import nn
from torch.utils._pytree import tree_leaves

from onward.methods.incremental.gates import GATED, PLAIN, SSL, GatedResNet
from onward.models.heads import LinearHead, ProxyHead, learning_only
from onward.models.mlp import MLP, PROJECTORS
from onward.models.norm import Group, Norm
from onward.models.resnet import ResNet
from onward.recipe import Model
from onward.runtime.candidates import InUse


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("form", ["eager", "at once", "traced"])
@pytest.mark.parametrize("shape", [(5,), (5, 3, 2)])
@pytest.mark.parametrize("groups", [[(6, 0)], [(4, 1), (4, 0), (4, 2), (4, 2)], [(6, 1), (6, 0), (3, 2), (3, 2)]])
def test_norm_is_batch_norm_on_each_group_in_turn(groups, shape, form):
    groups = tuple(Group(*group) for group in groups)
    norm = Norm(5, statistics=3)
    nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)
    stock = [(nn.BatchNorm1d if len(shape) == 1 else nn.BatchNorm2d)(5) for _ in range(3)]
    for layer in stock:
        layer.weight, layer.bias = norm.weight, norm.bias
    torch.compiler.reset()
    traced = torch.compile(norm, backend="aot_eager", fullgraph=True, dynamic=False)
    ours = {"eager": norm, "at once": norm.all_groups_at_once, "traced": traced}[form]
    for training in True, True, False:
        nn.ModuleList([norm, *stock]).train(training)
        x = (2 * torch.randn(sum(group.rows for group in groups), *shape) + 1).requires_grad_()
        parts = zip(x.split([group.rows for group in groups]), groups, strict=True)
        expected, actual = torch.cat([stock[group.statistics](part) for part, group in parts]), ours(x, groups)
        upstream = torch.randn_like(x)
        gradients = [torch.autograd.grad(y, [x, norm.weight, norm.bias], upstream) for y in (actual, expected)]
        torch.testing.assert_close((actual, gradients[0]), (expected, gradients[1]), rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(norm.running_mean, torch.stack([layer.running_mean for layer in stock]))
    torch.testing.assert_close(norm.running_var, torch.stack([layer.running_var for layer in stock]))


@pytest.mark.parametrize("name", ["resnet18", "resnet34", "resnet50"])
def test_resnet_is_torchvisions(name):
    ours, stock = ResNet(Model(backbone=name, stem="imagenet")), getattr(torchvision.models, name)()
    stock.fc = nn.Identity()
    stock.load_state_dict({k: v[0] if "running" in k else v for k, v in ours.state_dict().items()})
    images = torch.randn(4, 3, 64, 64)
    torch.testing.assert_close(ours(images).features, stock(images), rtol=1e-3, atol=1e-3)


def test_resnet32_has_the_published_size():
    model = ResNet(Model(backbone="resnet32"))
    assert sum(parameter.numel() for parameter in model.parameters()) == 463_504
    assert [m.shape[1:] for m in model(torch.randn(2, 3, 32, 32)).maps] == [(16, 32, 32), (32, 16, 16), (64, 8, 8)]


@pytest.mark.parametrize(
    ("stem", "size", "sides"),
    [("cifar", 32, [32, 16, 8, 4]), ("cifar_padded", 32, [34, 17, 9, 5]), ("podnet", 224, [112, 56, 28, 14])],
)
def test_stems(stem, size, sides):
    assert [m.shape[-1] for m in ResNet(Model(stem=stem, width=4))(torch.randn(2, 3, size, size)).maps] == sides


@pytest.mark.parametrize(("omit_relu", "can_be_negative"), [("none", False), ("last", True), ("stages", True)])
def test_last_relu(omit_relu, can_be_negative):
    features = ResNet(Model(width=4, omit_relu=omit_relu))(torch.randn(4, 3, 16, 16)).features
    assert bool((features < 0).any()) == can_be_negative


def as_the_specification_reads(model, images, gating, statistics):
    """One call per stream, block by block."""

    def branch(block, x, statistics):
        group = (Group(len(x), statistics),)
        return block.bn2(block.conv2(block.bn1(block.conv1(x), group).relu()), group), block.shortcut(x, group)

    p = h = model.bn1(model.conv1(images), (Group(len(images), statistics),)).relu()
    sources = []
    for block in (block for stage in model.stages for block in stage):
        u, shortcut = branch(block, p, statistics)
        sources.append(u.mean((2, 3)))
        gate = block.gate(sources[-1])[:, :, None, None]
        p = ((gate * u if gating == "se" else u) + shortcut).relu()
        if gating == "two_stream":
            u, shortcut = branch(block, h, GATED)
            h = (gate * u + shortcut).relu()
    return (h if gating == "two_stream" else p).mean((2, 3)), sources


@pytest.mark.parametrize("gates", ["se", "two_stream"])
def test_one_pass_equals_a_pass_per_stream_and_view(gates):
    model = GatedResNet(Model(width=8, gates=gates))
    twin = copy.deepcopy(model)
    weak, *strong = torch.randn(3, 6, 3, 16, 16)
    encoding = model(torch.cat([weak, *strong]), ssl_rows=12)
    features, sources = as_the_specification_reads(twin, weak, gates, PLAIN)
    ssl_features = torch.cat([as_the_specification_reads(twin, view, None, SSL)[0] for view in strong])
    (encoding.features.square().sum() + encoding.ssl_features.square().sum()).backward()
    (features.square().sum() + ssl_features.square().sum()).backward()
    close = {"rtol": 2e-3, "atol": 2e-3}
    torch.testing.assert_close(
        (encoding.features, encoding.sources, encoding.ssl_features), (features, sources, ssl_features), **close
    )
    for layer in twin.layer1[0].bn1, twin.layer1[0].bn2:  # before the first gate, the streams are one
        layer.running_mean[GATED], layer.running_var[GATED] = 0, 1
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), **close)
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()], **close)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("backbone", "gates"), [("resnet18", "two_stream"), ("resnet50", "se"), ("resnet18", "none")])
def test_fused_layers_equal_pytorchs(monkeypatch, backbone, gates, training):
    """With groups of two sizes."""
    kind, more = (ResNet, {"views": 2}) if gates == "none" else (GatedResNet, {"ssl_rows": 4})
    model = kind(Model(backbone=backbone, width=4, gates=gates)).double().train(training)
    for name, tensor in model.state_dict().items():
        if "bn" in name:
            tensor.uniform_(0.5, 1)
    images, results = torch.randn(8, 3, 16, 16, dtype=torch.float64), []
    monkeypatch.setattr(InUse, "fused_norm", True)
    for folds in False, True:
        monkeypatch.setattr(Norm, "folds", lambda _, folds=folds: folds)
        twin = copy.deepcopy(model)
        for gate in getattr(twin, "gates", ()):
            gate.float().register_forward_pre_hook(lambda _, given: given[0].float())
        outputs = [output.float() for output in tree_leaves(vars(twin(images, **more)))]
        sum(output.square().sum() for output in outputs).backward()
        results.append((outputs, twin.state_dict(), [parameter.grad for parameter in twin.parameters()]))
    for fused, stock in zip(*map(tree_leaves, results), strict=True):
        assert (fused - stock).norm() <= 1e-3 * stock.norm() + 1e-6


def test_the_three_sets_of_statistics_stay_apart():
    weak, strong, other_strong = torch.randn(4, 3, 16, 16), *torch.randn(2, 8, 3, 16, 16)
    models = [GatedResNet(Model(width=8, gates="two_stream"))]
    models.append(copy.deepcopy(models[0]))
    for model, ssl in zip(models, (strong, other_strong), strict=True):
        model(torch.cat([weak, ssl]), ssl_rows=8)
    (plain, gated, ssl), (other_plain, other_gated, other_ssl) = (m.layer4[1].bn2.running_mean for m in models)
    torch.testing.assert_close((plain, gated), (other_plain, other_gated))
    assert not torch.allclose(ssl, other_ssl) and not torch.allclose(plain, gated)


def test_held_rows_survive_decay_and_momentum():
    head = LinearHead(4, 6)
    before = head.weight.values.detach().clone()
    optimizer = torch.optim.SGD(head.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)
    with learning_only(head, range(2, 4)):
        for _ in range(3):
            head(torch.randn(5, 4)).square().sum().backward()
            optimizer.step()
    assert (head.weight.values != before).any(1).tolist() == [False, False, True, True, False, False]


def test_proxy_head_scores_a_soft_maximum_over_proxies():
    head, f = ProxyHead(7, classes=3, proxies=4), torch.randn(7)
    r = 2 * torch.cosine_similarity(f, head.weight.values, dim=2) - 2
    torch.testing.assert_close(head(f[None])[0], (r.exp() * r).sum(1) / r.exp().sum(1))


@pytest.mark.parametrize(
    ("kind", "layers"),
    [
        ("mlp_p", "L4096 Norm ReLU L512"),
        ("simclr", "L2048 ReLU L256"),
        ("trex", "L2048 Norm GELU L2048 Norm GELU L2048 Norm GELU L0_512"),
        ("barlow", "L2048 Norm ReLU L2048 Norm ReLU L2048"),
        ("simsiam", "L0_2048 Norm ReLU L0_2048 Norm ReLU L0_2048 Norm"),
    ],
)
def test_projectors_are_the_published_ones(kind, layers):
    def name(layer):
        if not isinstance(layer, nn.Linear):
            return type(layer).__name__
        return f"L{'0_' if layer.bias is None else ''}{layer.out_features}"

    assert " ".join(map(name, MLP(512, PROJECTORS[kind]).layers)) == layers
