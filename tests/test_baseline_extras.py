"""What the from-scratch table needs beside its methods: mixed labels, folded backbones, the SVM, and sizes."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.svm import LinearSVC
from torch.profiler import profile

import onward
import tiny
from onward.errors import UserError
from onward.methods import frozen_copy
from onward.models.resnet import BLOCKS, ResNet
from onward.recipe import Model
from onward.storage.checkpoint import Checkpoints
from onward.tools.cli import main
from onward.training.policy_check import require_right_policies

SMALL = {"model.backbone": "resnet18", "train.first_task_length": 1}
MIXING = {"views.weak.mixup": 1.0, "views.weak.cutmix": 1.0}


@pytest.fixture(autouse=True)
def shallow(monkeypatch):
    for name in BLOCKS:
        monkeypatch.setitem(BLOCKS, name, (1, 1))


def test_a_mixed_image_is_trained_on_both_of_its_labels(image_root):
    run = tiny.experiment("c100_replay", image_root, {"views.weak.mixup": 1.0, "scenario.base": 6})
    _, phase, feed = next(phases := tiny.phases_of(run))
    mixed, targets = next(feed.epoch(phase, run.method.remembered(), [0]))
    images, labels = next(feed.epoch(replace(phase, soft_labels=0), run.method.remembered(), [0]))
    phases.close()
    partners = torch.arange(8) ^ 1
    towards = (images[partners] - images).flatten(1)
    share = ((mixed - images).flatten(1) * towards).sum(1) / towards.square().sum(1)
    log_p = run.method.head(run.method.backbone(mixed).features)[:, :6].log_softmax(1)
    own, other = (F.nll_loss(log_p, one, reduction="none") for one in (labels, labels[partners]))
    torch.testing.assert_close(phase.loss(mixed, targets)["classification"], own.lerp(other, share).mean())
    assert share.std() > 0.1


@pytest.mark.parametrize("name", ["c100b0_wa", "c100b0_foster", "c100b0_lwf"])
def test_methods_with_a_plain_cross_entropy_take_mixing(train, tmp_path, name):
    train(name, SMALL | MIXING | {"scenario.tasks": 2})
    assert all(0 < row["loss"] < 20 for row in tiny.metrics(tmp_path / "run"))


@pytest.mark.parametrize(
    ("name", "more", "message"),
    [
        ("c100_ucir", MIXING, "takes no mixed labels"),
        ("c100_il_ours", {"views.strong.mixup": 1.0}, "takes no mixed labels"),
        ("c100_il", MIXING | {"train.batch_size": 7}, "even share"),
    ],
)
def test_mixing_is_refused_where_its_labels_would_be_lost(train, name, more, message):
    with pytest.raises(UserError, match=message):
        train(name, more)


@pytest.mark.gpu
def test_this_gpu_passes_the_check_of_its_policy_kernel():
    assert require_right_policies(torch.device("cuda", 0)) is None


@pytest.mark.parametrize("backbone", ["resnet18", "resnet32", "resnet50"])
def test_a_frozen_backbone_folds_its_batch_norms_and_keeps_nothing_for_a_backward_pass(backbone):
    torch.manual_seed(0)
    network, images = ResNet(Model(backbone=backbone, width=16)), torch.randn(4, 3, 8, 8)
    for tensor in (*network.parameters(), *network.buffers()):
        tensor.data += 0.3 * torch.rand_like(tensor) * (tensor.ndim < 4)
    with profile() as profiler:
        features = frozen_copy(network.eval())(images).features
    assert not features.requires_grad and not [event for event in profiler.events() if "batch_norm" in event.name]
    torch.testing.assert_close(features, network(images).features, rtol=1e-4, atol=1e-5)


def test_fetrils_svm_is_fitted_to_unit_pseudo_features(image_root, train, tmp_path):
    keys = SMALL | {"method.classifier": "svm", "scenario.tasks": 2}
    run = tiny.experiment("c100b0_fetril", image_root, keys)
    for _ in run.run(Checkpoints()):
        source = run.tasks.parts[0].train
        features = run.evaluator.features(run.method, source, source.samples).numpy()
    by_class = [features[source.labels[source.samples] == label] for label in range(4)]
    means = np.stack([rows.mean(0) for rows in by_class])
    unit = means / np.linalg.norm(means, axis=1, keepdims=True)
    lenders = [*(2 + (unit[:2] @ unit[2:].T).argmax(1)), 2, 3]
    pseudo = torch.from_numpy(np.concatenate([by_class[n] - means[n] + means[c] for c, n in enumerate(lenders)]))
    svm = LinearSVC().fit(F.normalize(pseudo, dim=1), np.arange(4).repeat(9))
    scores = run.method.classifiers()["classifier"](pseudo)[:, :4].detach()
    np.testing.assert_allclose(scores, svm.decision_function(F.normalize(pseudo, dim=1)), atol=2e-3)
    train("c100b0_fetril", keys)
    assert onward.load(tmp_path / "run").method.has_svm


def test_the_report_shows_what_accuracy_costs_and_marks_other_augmentation(train, tmp_path, capsys):
    keys = {"replay": {}, "wa": {}, "der": {}, "foster": {"views.weak.cutout": 4}}
    found = {name: train(f"c100b0_{name}", SMALL | more, name) for name, more in keys.items()}
    backbone = sum(parameter.numel() for parameter in ResNet(Model(width=4)).parameters())
    assert [found[name]["parameters"] for name in keys] == [n * (backbone + 12 * 8) + 12 for n in (1, 1, 3, 1)]
    more = train("c100b0_replay", SMALL | {"memory.per_class": 5}, f"../{tmp_path.name}-more")
    assert more["memory_mb"] - found["replay"]["memory_mb"] == pytest.approx(6 * 2 * 3 * 16**2 / 1e6)
    assert found["wa"]["memory_mb"] == found["replay"]["memory_mb"] < found["der"]["memory_mb"]
    capsys.readouterr()
    main(["report", str(tmp_path), "--no-files"])
    heading, *lines = capsys.readouterr().out.splitlines()
    assert "Params (M)" in heading and heading.endswith("Memory (MB)")
    assert [line.split()[0] for line in lines[:4] if "(aug.)" in line] == ["foster"]
    main(["report", str(tmp_path), "--no-files", "--metrics", "task_il,top5,bwt,fwt,average_forgetting"])
    assert f"{found['wa']['task_il']:.2f}" in capsys.readouterr().out.splitlines()[4]


def test_the_benchmark_refuses_steps_that_it_has_no_stock_version_of():
    for words in ["c100b0_der"], ["c100_swav", "method.small_crops=2"], ["c100_il", "views.weak.mixup=1"]:
        with pytest.raises(SystemExit) as refusal:
            main(["bench", *words])
        assert refusal.value.code == 2
