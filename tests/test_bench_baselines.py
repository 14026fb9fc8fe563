"""The baselines do Onward's job, with none of Onward's speed-ups."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import tiny
from onward.models.norm import Norm
from onward.tools.bench import stock_loaders
from onward.tools.bench.stock_model import make_stock, using_stock_losses
from onward.training.forward import weighed


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.fused, self.convolved_rows = set(), set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "onward":
            self.fused.add(operator)
        if operator is torch.ops.aten.convolution.default:
            self.convolved_rows.add(len(args[0]))
        return operator(*args, **(kwargs or {}))


def terms_and_gradients(phase, images, labels):
    total, terms = weighed(phase.loss, phase.loss_weights, images, labels)
    gradients = dict(enumerate(torch.autograd.grad(total, phase.parameters)))
    return {name: float(term) for name, term in terms.items()}, gradients


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("c100_podnet_ours", {}),
        ("c100_bsce_ours", {"model.gates": "se", "model.backbone": "resnet32"}),
        ("c100_ucir", {"model.backbone": "resnet50"}),
        ("c10_co2l_ours", {}),
        ("in100_simclr", {"method.strategy": "cassle"}),
        ("c100_barlow", {"method.strategy": "cassle"}),
        ("c100_trex", {"method.strategy": "lwf"}),
        ("c100_simsiam", {"method.strategy": "pfr"}),
        ("c100_byol", {}),
    ],
)
def test_the_stock_model_has_the_same_loss_and_gradients(image_root, name, more):
    # Any narrower, and the stock shortcut meets a fault in oneDNN that corrupts memory.
    run = tiny.experiment(name, image_root, {"model.width": 16, **more})
    _, phase, images, labels = tiny.second_task(run)
    our_terms, our_gradients = terms_and_gradients(phase, images, labels)
    make_stock(run.method)
    with using_stock_losses(), Operators() as operators:
        terms, gradients = terms_and_gradients(phase, images, labels)
    assert terms == pytest.approx(our_terms, rel=1e-3, abs=1e-5)
    assert tiny.distance(gradients, our_gradients) < 1e-2
    assert not operators.fused
    assert operators.convolved_rows == ({8, 16} if "co2l" in name else {8})  # Co2L's code joins its two views
    kinds = {type(module) for module in run.method.modules()}
    assert nn.BatchNorm2d in kinds and Norm not in kinds


@pytest.mark.parametrize("choice", [None, "torchvision on PIL images", "torchvision v2 on uint8 tensors"])
def test_the_loaders_give_the_feeds_batches(image_root, monkeypatch, choice):
    """With no chance in the views they can be compared: a plain one, then two that are mirrored and gray."""
    views = {
        "weak": {"crop": "center", "flip": 0},
        "strong": {"crop": "center", "flip": 1, "jitter": 0, "grayscale": 1},
    }
    run = tiny.experiment("c100_bsce_ours", image_root, {"views": views})
    monkeypatch.setattr(stock_loaders, "fastest", lambda *_: choice)
    with run.task(0) as (task, feed):
        phase = next(run.method.wrapped_phases(task))
        loader = stock_loaders.StockLoader(
            run.tasks.stages[0].source, phase, run.recipe.data, run.hardware.device, tuned=choice is not None
        )
        rows = np.array([17, 0, 5, 11])
        ours, our_labels = next(feed.batches(phase.samples[rows][None], phase.views, [0]))
    loader.batches = iter([loader[rows]])
    theirs, labels = next(loader)
    assert torch.equal(labels, our_labels)
    assert (theirs - ours).abs().mean() < 0.1 * (theirs - ours.roll(1, 0)).abs().mean()
    assert theirs.is_contiguous(memory_format=torch.channels_last) == (choice is not None)
