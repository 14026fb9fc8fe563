"""The from-scratch baselines against their formulas, written here with slices and loops in place of masks."""

import copy
from collections import Counter
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import tiny
from onward.evaluation.features import TaskReader
from onward.loading.recipes import load_recipe
from onward.methods.incremental.agem import project
from onward.methods.incremental.memory import Exemplars, herd
from onward.methods.incremental.reservoir import NOWHERE, Reservoir
from onward.models.heads import LinearHead
from onward.models.resnet import BLOCKS
from onward.training.forward import weighed
from onward.training.optimizer import learning_rate
from onward.training.step import in_phase

OLD, SEEN = 4, 6  # in the third task


@pytest.fixture(autouse=True)
def two_blocks():
    with patch.dict(BLOCKS, resnet18=(1, 1), resnet32=(2, 2)):
        yield


class Walk:
    """Through a run's phases, with weights that are shaken in place of training."""

    def __init__(self, recipe, root, keys=None):
        self.run = tiny.experiment(recipe, root, {"data.image_size": 8, "model.width": 16, **(keys or {})})
        self.method, self.phases = self.run.method, tiny.phases_of(self.run)

    def to(self, index, name="train"):
        for found in self.phases:
            self.task, self.phase, self.feed = found
            if (self.task.index, self.phase.name) == (index, name):
                self.batches = self.feed.epoch(self.phase, self.method.remembered(), [0])
                return next(self.batches)
        raise AssertionError("no such phase")

    def finish(self):
        for _ in self.phases:
            pass

    def require(self, batch, formula, loss=None):
        """The phase's weighted loss and its gradient are the formula's."""
        with in_phase(self.method, self.phase):
            totals = formula(), weighed(loss or self.phase.loss, self.phase.loss_weights, *batch)[0]
            expected, found = ([total, *torch.autograd.grad(total, self.phase.trained)] for total in totals)
        assert_close(found, expected, rtol=1e-3, atol=1e-4)


def logits(backbone, head, images):
    return head(backbone(images).features)


def distilled(student, probabilities):
    return -(probabilities * (student / 2).log_softmax(1)).sum(1).mean()


def knowledge(method, o, images):
    return distilled(o[:, :OLD], (logits(method.teacher_backbone, method.teacher_head, images)[:, :OLD] / 2).softmax(1))


def test_lwf(image_root):
    walk = Walk("c100b0_lwf", image_root)
    (x, y), m = walk.to(2), walk.method

    def formula():
        o = logits(m.backbone, m.head, x)
        return F.cross_entropy(o[:, OLD:SEEN], y - OLD) + 3 * knowledge(m, o, x)

    walk.require((x, y), formula)


def test_ewc(image_root, monkeypatch):
    walk, batches, fishers, anchors = Walk("c100b0_ewc", image_root), TaskReader.batches, [], []

    def also_by_hand(reader, *arguments):
        drawn, twin = [*batches(reader, *arguments)], copy.deepcopy(torch.nn.ModuleList(walk.method.networks()))
        losses = [F.cross_entropy(logits(*twin.train(), x)[:, : 2 * reader.task + 2], y) for x, y in drawn]
        gradients = zip(*(torch.autograd.grad(loss, [*twin.parameters()]) for loss in losses), strict=True)
        fishers.append([torch.stack(one).square().mean(0).clamp(max=1e-4) for one in gradients])
        anchors[:] = twin.parameters()
        return drawn

    monkeypatch.setattr(TaskReader, "batches", also_by_hand)
    (x, y), m = walk.to(2), walk.method
    fisher = [(first + second) / 2 for first, second in zip(*fishers, strict=True)]
    for of_head in -2, -1:
        fisher[of_head][2:] = fishers[1][of_head][2:]
    assert_close([*m.fisher.parameters()], fisher, rtol=1e-3, atol=1e-9)

    def formula():
        moved = sum((f * (p - a) ** 2).sum() for f, p, a in zip(fisher, m.weights(), anchors, strict=True))
        return F.cross_entropy(logits(m.backbone, m.head, x)[:, OLD:SEEN], y - OLD) + 1000 * moved / 2

    walk.require((x, y), formula)


def test_bic(image_root):
    walk = Walk("c100b0_bic", image_root, {"memory.per_class": 5, "method.held_out": 0.4})
    walk.to(1, "correction")
    m, (a, b) = walk.method, walk.method.newest.tolist()
    (x, y), trained_on = walk.to(2), walk.phase.samples

    def corrected(linear, features, newest=(1, 0)):
        o = linear(features)
        return torch.cat([o[:, :2], a * o[:, 2:OLD] + b, newest[0] * o[:, OLD:SEEN] + newest[1]], 1)

    def formula():
        o = corrected(m.head.linear, m.backbone(x).features)
        teacher = corrected(m.teacher_head.linear, m.teacher_backbone(x).features)
        return F.cross_entropy(o, y) / 3 + 2 / 3 * distilled(o[:, :OLD], (teacher[:, :OLD] / 2).softmax(1))

    walk.require((x, y), formula)
    x, y = walk.to(2, "correction")
    held_out = walk.phase.samples
    assert np.bincount(walk.task.labels[held_out]).tolist() == [2] * SEEN
    assert sorted([*held_out, *trained_on]) == sorted([*walk.task.samples, *m.remembered()])
    assert (a, b) != (1, 0) and walk.phase.trained == [m.newest] and not walk.phase.training
    walk.require((x, y), lambda: F.cross_entropy(corrected(m.head.linear, m.backbone(x).features, m.newest), y))


@pytest.mark.parametrize("name", ["wa", "der", "memo"])
def test_new_rows_are_aligned_and_nothing_else(image_root, name):
    walk = Walk(f"c100b0_{name}", image_root)
    walk.to(2)
    head = walk.method.head
    weight, bias = head.weight().detach(), head.bias().detach()
    weight[OLD:SEEN] *= weight[:OLD].norm(dim=1).mean() / weight[OLD:SEEN].norm(dim=1).mean()
    walk.finish()
    assert_close((head.weight(), head.bias()), (weight, bias))


@pytest.mark.parametrize("name", ["der", "memo"])
def test_growing_networks(image_root, name):
    walk, copies = Walk(f"c100b0_{name}", image_root), []
    for index in 0, 1:
        walk.to(index)
        copies.append(copy.deepcopy(walk.method.backbone))
    (x, y), m = walk.to(2), walk.method

    def formula():
        for one in copies if name == "memo" else ():  # whole networks, with the present first stage put into them
            one.conv1, one.bn1, one.stages[0] = m.backbone.conv1, m.backbone.bn1, m.backbone.stages[0]
        *earlier, newest = (one(x).features for one in (*copies, m.backbone))
        auxiliary = torch.tensor([0 if label < OLD else label - OLD + 1 for label in y])
        o = m.head(torch.cat([*earlier, newest], 1))[:, :SEEN]
        return F.cross_entropy(o, y) + F.cross_entropy(m.auxiliary_head(newest), auxiliary)

    walk.require((x, y), formula)


def test_a_wider_head_keeps_the_old_classes_scores_on_the_old_features():
    narrow, wide, features = LinearHead(64, 100), LinearHead(128, 100, as_pycil=True), torch.randn(3, 64)
    wide.take_rows(narrow, 10)
    assert_close(wide(F.pad(features, (0, 64)))[:, :10], narrow(features)[:, :10])
    assert not wide.bias()[10:].any() and 0.99 < wide.weight()[10:].abs().max() / (3 / 128) ** 0.5 <= 1


def test_foster(image_root):
    walk = Walk("c100b0_foster", image_root)
    (x, y), m = walk.to(2, "boosting"), walk.method

    def weights(beta):
        inverse = torch.tensor([(1 - beta) / (1 - beta**count) for count in [3] * OLD + [9, 9]])
        return inverse * SEEN / inverse.sum()

    def boosted():
        frozen, new = m.teacher_backbone(x).features, m.booster.backbone(x).features
        return m.booster.head(torch.cat([frozen, new], 1))[:, :SEEN], m.booster.auxiliary_head(new)[:, :SEEN]

    def boosting():
        o, auxiliary = boosted()
        return F.cross_entropy(o / weights(0.96), y) + F.cross_entropy(auxiliary, y) + knowledge(m, o, x)

    def compression():
        target = (boosted()[0] / 2).softmax(1) * weights(0.97)
        return distilled(logits(m.backbone, m.head, x)[:, :SEEN], target / target.sum(1, keepdim=True))

    walk.require((x, y), boosting)
    assert_close(m.backbone.state_dict(), m.teacher_backbone.state_dict())
    x, y = walk.to(2, "compression")
    walk.require((x, y), compression)
    assert walk.phase.optimization.weight_decay == 0
    images, _ = next(walk.task.batches(walk.task.samples_of(OLD), m.recipe.test_view, 9))
    picks = herd(m.boosted_features(images).detach().numpy(), 3, patience=0)
    walk.finish()
    assert m.exemplars.of_class[OLD].tolist() == walk.task.samples_of(OLD)[picks].tolist()


def test_fetril(image_root):
    walk, means = Walk("c100b0_fetril", image_root), []
    for index, name in enumerate(["train", "head", "head"]):
        (images, targets), m, task = walk.to(index, name), walk.method, walk.task
        means += [task.features(task.samples_of(label), m.recipe.test_view).mean(0) for label in task.classes]
    features, pseudo = task.features(task.samples, m.recipe.test_view), []
    for label, row in targets.tolist():
        lender = max(task.classes, key=lambda new: F.cosine_similarity(means[label], means[new], 0))
        assert task.labels[task.samples[row]] == lender
        pseudo.append(features[row] - means[lender] + means[label])
    assert Counter(np.unique(walk.phase.targets.reshape(-1, 2), axis=0)[:, 0]) == dict.fromkeys(range(SEEN), 9)
    walk.require((images, targets), lambda: F.cross_entropy(m.head(torch.stack(pseudo))[:, :SEEN], targets[:, 0]))


def test_er(image_root):
    walk = Walk("c10_er", image_root)
    (x, y), m = walk.to(0), walk.method
    walk.require((x, y), lambda: F.cross_entropy(logits(m.backbone, m.head, x)[:8], y[:8, 0]))
    x, y = walk.to(2)
    walk.require((x, y), lambda: F.cross_entropy(logits(m.backbone, m.head, x), y[:, 0]))


def test_derpp_replays_the_logits_that_an_image_entered_with(image_root):
    walk = Walk("c10_derpp", image_root, {"memory.per_class": None, "memory.total": 10})
    m, entered = walk.method, {}
    for x, y in [walk.to(0), *walk.batches]:

        def formula(x=x, y=y):
            (new, dark, replayed), (labels, rows) = (logits(m.backbone, m.head, b) for b in x.split(8)), y.T
            loss = F.cross_entropy(new, labels[:8])
            if entered:
                stored = torch.stack([entered[row] for row in rows[8:16].tolist()])
                loss = loss + 0.2 * ((dark - stored) ** 2).mean() + 0.5 * F.cross_entropy(replayed, labels[16:])
            entered.update(zip(rows[:8].tolist(), new.detach(), strict=True))
            return loss

        walk.require((x, y), formula)


def test_erace(image_root):
    walk = Walk("c10_erace", image_root, {"scenario.increment": 4, "train.batch_size": 2})
    assert walk.to(0)[1].shape == (2,)
    m, largest, masks = walk.method, 0, set()

    def cosines(images):
        return 10 * F.cosine_similarity(m.backbone(images).features[:, None], m.head.weight()[None], dim=2)

    for x, y in [walk.to(1), *walk.batches][:8]:
        new, replayed = y[:, 0].split(2)
        largest = max(largest, *new.tolist())
        kept = sorted({*new.tolist(), *range(largest, 12)})
        masks.add(tuple(kept))

        def formula(x=x, new=new, replayed=replayed, kept=kept):
            among_kept = F.cross_entropy(cosines(x[:2])[:, kept], torch.tensor([kept.index(label) for label in new]))
            return among_kept + F.cross_entropy(cosines(x[2:]), replayed)

        walk.require((x, y), formula)
    assert len(masks) > 2


def test_agem(image_root):
    walk = Walk("c10_agem", image_root, {"memory.per_class": None, "memory.total": 26})
    (x, y), m = walk.to(2), walk.method
    assert np.bincount(walk.task.labels[m.remembered()] // 2).tolist() == [4, 4]  # of 6 tasks
    assert (np.sort(walk.phase.order[:, :, 1]) == np.sort(m.remembered())).all()
    walk.require((x, y), lambda: F.cross_entropy(logits(m.backbone, m.head, x[:8]), y[:8]))
    walk.require((x, y), lambda: F.cross_entropy(logits(m.backbone, m.head, x[8:]), y[8:]), walk.phase.second_loss)
    for r, stepped in ([0, 2], [3, 1]), ([0, -2], [3, 0]), ([-1, 1], [2, 2]), ([0, 0], [3, 1]):
        assert project(torch.tensor([3.0, 1]), torch.tensor(r).float()).tolist() == stepped


def test_a_reservoir_holds_every_offer_equally_often():
    generator, held = np.random.default_rng(0), []
    for _ in range(2000):
        reservoir = Reservoir(3)
        for batch in np.arange(12).reshape(3, 4):
            reservoir.offer(batch, generator)
        held += reservoir.samples
    assert np.bincount(held) / 2000 == pytest.approx([3 / 12] * 12, abs=0.03)


def test_a_reservoir_replays_distinct_slots_that_no_step_overwrites_meanwhile():
    steps, stored = Reservoir(6).plan(np.arange(120).reshape(3, 10, 4), 2, np.random.default_rng(0)), {}
    for (new, *replays), (written, *reads) in zip(*(one.reshape(30, 3, 4) for one in steps), strict=True):
        for replayed, read in zip(replays, reads, strict=True) if stored else ():
            assert len({*read} - {NOWHERE, *written}) == 4 and [stored[row] for row in read] == [*replayed]
        stored |= dict(zip(written, new, strict=True))


def test_pycils_herding_and_quota():
    features = np.random.default_rng(0).normal(1, 1, (30, 8))
    unit, picks = features / np.linalg.norm(features, axis=1, keepdims=True), []
    for _ in range(20):
        left = [row for row in range(30) if row not in picks]
        picks.append(min(left, key=lambda row: np.linalg.norm(unit.mean(0) - unit[[*picks, row]].mean(0))))
    assert herd(features, 20, patience=0).tolist() == picks != herd(features, 20).tolist()
    assert {Exemplars(load_recipe("c100b0_wa")).quota(label, 30) for label in range(30)} == {66}


@pytest.mark.parametrize(
    ("names", "first", "later"),
    [
        ("c100b0_replay", (200, 5e-4, 60, 120, 170), (70, 2e-4, 30, 50)),
        ("c100b0_lwf", (200, 5e-4, 60, 120, 160), (250, 2e-4, 60, 120, 180, 220)),
        ("c100b0_ewc", (200, 5e-4, 60, 120, 170), (180, 2e-4, 70, 120, 150)),
        ("c100b0_bic", (170, 2e-4, 60, 100, 140), (170, 2e-4, 60, 100, 140)),
        ("c100b0_wa", (200, 5e-4, 60, 120, 170), (170, 2e-4, 60, 100, 140)),
        ("c100b0_der c100b0_memo", (200, 5e-4, 60, 120, 170), (170, 2e-4, 80, 120, 150)),
        ("c100b0_foster", (200, 5e-4, *range(1, 200)), (170, 5e-4, *range(1, 170))),
        ("c100b0_fetril", (200, 5e-4, *range(1, 200)), (50, 5e-4, *range(1, 50))),
        ("c10_er c10_derpp", (50, 0), (50, 0)),
        ("c100_erace c100_agem", (50, 0, 35, 45), (50, 0, 35, 45)),
    ],
)
def test_recipes_have_the_published_epochs_decay_and_steps(names, first, later):
    for name in names.split():
        for options, expected in zip(map(load_recipe(name).train.of_task, (0, 1)), (first, later), strict=True):
            falls = np.flatnonzero(np.diff([learning_rate(options, epoch) for epoch in range(options.epochs)])) + 1
            assert (options.epochs, options.weight_decay, *falls) == expected
