"""Whatever a method keeps is saved, or is refused before training."""

import pytest
import torch
from launching import launched, train

import onward
import tiny
from onward.errors import UserError
from onward.loading.building import build_method

TEMPLATE = """
import collections, copy, random
from dataclasses import dataclass, replace
import numpy as np, torch
from torch import nn
from onward.methods import Baseline, Objective

@dataclass
class Box:
    value: float

class Mine(Baseline):
    shared = {{"value": 0.0}}
    def __init__(self, recipe, plan):
        super().__init__(recipe, plan)
        {start}
    def classification(self, student, labels):
        return super().classification(student, labels) * (1 + {read})
    def phases(self, task):
        for phase in super().phases(task):
            {before}
            yield phase
        x = float(next(self.head.parameters()).detach().abs().mean())
        {keep}
"""
KEPT = {
    "number": ("self.a = 0", "self.a", "self.a += x"),
    "nested": ("self.a = {'k': [torch.zeros(())]}", "sum(self.a['k'])", "self.a['k'].append(torch.tensor(x))"),
    "array": ("self.a = np.zeros(2)", "float(self.a.sum())", "self.a[task.index % 2] += x"),
    "object": ("self.a = Box(0)", "self.a.value", "self.a = Box(self.a.value + x); self.task = task"),
    "class attribute": ("pass", "self.shared['value']", "self.shared['value'] += x"),
    "defaultdict": ("self.a = collections.defaultdict(lambda: 0.1)", "sum(self.a.values())", "self.a[task.index] += x"),
    "generator": ("self.a, self.b = np.random.default_rng(0), 0", "self.b", "self.b = self.a.random()"),
    "global draws": ("self.a = 0", "self.a", "self.a = np.random.rand() * random.random() * float(torch.rand(()))"),
    "submodule's": ("self.head.a = 0", "self.head.a", "self.head.a += x"),
    "deleted": ("self.a = 1", "getattr(self, 'a', 0)", "vars(self).pop('a', None)"),
    "longer buffer": (
        "self.register_buffer('a', torch.zeros(0))",
        "self.a.sum()",
        "self.a = torch.cat([self.a, torch.tensor([x])])",
    ),
    "new buffer": ("pass", "getattr(self, 'a', 0)", "self.register_buffer('a', torch.tensor(x))"),
    "other dtype": ("self.register_buffer('a', torch.tensor(0))", "self.a", "self.a = self.a + x"),
    "expanded": ("self.register_buffer('a', torch.zeros(1).expand(3))", "self.a[1]", "self.a = self.a + x"),
    "weight_norm": ("self.head = nn.utils.weight_norm(nn.Linear(24, 12))", "0", "pass"),
    "five axes": ("self.register_buffer('a', torch.zeros(2, 2, 2, 2, 2))", "self.a.view(-1)[0]", "self.a += x"),
    "frozen later": ("pass", "0", "self.backbone.network[0].weight.requires_grad_(False)"),
}


def keys_with(tmp_path, start="pass", read="0", keep="pass", before="pass"):
    (tmp_path / "mine.py").write_text(TEMPLATE.format(start=start, read=read, keep=keep, before=before))
    return {"method.name": f"{tmp_path}/mine.py:Mine", "model.backbone": tiny.plugin("others.py:Small")}


def assert_resumes(train, tmp_path, keys):
    train("c100_replay", keys, "unbroken")
    assert tiny.stopped_every(4, lambda: train("c100_replay", keys)) == 2
    assert tiny.distance(tiny.weights(tmp_path / "run"), tiny.weights(tmp_path / "unbroken")) == 0


@pytest.mark.parametrize("kind", KEPT)
def test_state_survives_a_resume(train, tmp_path, kind):
    assert_resumes(train, tmp_path, keys_with(tmp_path, *KEPT[kind]))


def test_a_tensor_that_steps_write_to_survives_in_an_attribute(train, tmp_path):
    step = "phase = replace(phase, after_step=lambda: self.a['steps'].add_(0.1))"
    assert_resumes(
        train, tmp_path, keys_with(tmp_path, "self.a = {'steps': torch.zeros(())}", "self.a['steps']", before=step)
    )


def test_local_variables_survive_between_phases(train, tmp_path):
    twice = "b = self.head.bias().detach().clone(); yield phase; self.a = float((self.head.bias().detach() - b).norm())"
    keys = keys_with(tmp_path, "self.a = 0", "self.a", before=twice) | {"scenario.tasks": 2}
    assert_resumes(train, tmp_path, keys)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ({"keep": "self.a = lambda: x"}, "cannot hold `a`"),
        ({"keep": "self.a = (n for n in range(3))"}, "cannot hold `a`"),
        ({"keep": "self.a = [self.head.bias().clone()]"}, r"needs `\.detach"),
        ({"keep": "self.a = [copy.deepcopy(self.head)]"}, "not registered"),
        ({"keep": "self.a = copy.deepcopy(self.head)"}, "the module `a` was added.* in `grow"),
        ({"keep": "self.head.bias.values.register_hook(print)"}, "the module `head.bias` .* hooked"),
        ({"keep": "self.a = [self.head.bias.values.data]"}, "`a` shares its memory with `head.bias.values`"),
        ({"keep": "self.head.register_forward_hook(print)"}, "the module `head` .* hooked"),
        (
            {"before": "n = torch.zeros(()); phase = replace(phase, after_step=lambda: n.add_(1))"},
            r"would miss .*mine.py, line \d+: `n = torch",
        ),
        (
            {"start": "self.a = []", "before": "phase = replace(phase, after_step=lambda: self.a.append(1))"},
            "changes `a`",
        ),
        ({"before": "phase = replace(phase, combine=max) if task.index else phase"}, "go together"),
    ],
)
def test_what_cannot_be_saved_is_refused_before_any_step(train, tmp_path, code, message):
    with pytest.raises(UserError, match=message):
        train("c100_replay", keys_with(tmp_path, **code))
    assert not (tmp_path / "run/checkpoints").exists()


def refused_on_ranks(root, out, keys):
    with pytest.raises(UserError, match="other values to `a` on each rank"):
        train("c100_replay", root, out, keys)


def test_state_that_differs_between_ranks_is_refused(image_root, tmp_path):
    keys = keys_with(
        tmp_path, "self.register_buffer('a', torch.zeros(()))", "self.a.copy_(student.outputs.detach().sum())"
    )
    launched(tmp_path, "ddp", 2, refused_on_ranks, image_root, tmp_path / "run", keys)


def test_a_strategy_keeps_an_objectives_weights_terms_and_memory(train, tmp_path):
    (tmp_path / "mine.py").write_text("""
from dataclasses import replace
import numpy as np
from onward.methods import Objective
class Mine(Objective):
    default_projector, kept = "simclr", np.zeros(0, int)
    def objective(self, images, z, labels):
        return {"mine": z.float().square().mean()}
    def loss(self, images, labels):
        return super().loss(images, labels) | {"oldest": labels.min().float()}
    def remembered(self):
        return self.kept
    def phases(self, task):
        samples = self.kept if task.index else task.samples
        yield replace(self.main_phase(task), samples=samples, loss_weights={"mine": 0.01})
        self.kept = task.samples_of(task.classes[0])
""")
    train("c100_simclr", {"method.name": f"{tmp_path}/mine.py:Mine", "method.strategy": "pfr", "method.lambdas.pfr": 2})
    rows = tiny.metrics(tmp_path / "run")
    assert [row["oldest"] for row in rows] == [0, 0, 2]
    for row in rows:
        assert row["loss"] == pytest.approx(
            0.01 * row["mine"] + row["oldest"] + 2 * (row["distillation"] or 0), abs=1e-5
        )


def test_a_frozen_backbone_keeps_its_weights_and_statistics(train, tmp_path, image_root):
    train("c100_ucir", {"model.frozen": True})
    initial, final = tiny.experiment("c100_ucir", image_root).method.state_dict(), tiny.weights(tmp_path / "run")
    assert {name for name in final if not torch.equal(final[name], initial[name])} == {
        "head.weight.values",
        "head.scale",
    }


def own_method(tmp_path, body):
    header = TEMPLATE.partition("@dataclass")[0] + "from onward.methods import frozen_copy\nclass Mine(Baseline):"
    (tmp_path / "mine.py").write_text(header + body)
    return {"method.name": f"{tmp_path}/mine.py:Mine", "model.backbone": tiny.plugin("others.py:Small")}


def test_a_loaded_model_has_the_attributes_that_its_classifier_reads(train, tmp_path):
    body = """
    active, history, counts = None, [], []
    def grow(self, task, classes):
        self.active = task
    def phases(self, task):
        yield from super().phases(task)
        self.active = None
        self.history.append({"factor": 2, "unread": torch.ones(100_000)})
        self.counts += [7] * (task.index == 0)
    def classifiers(self):
        total = (self.active or 0) + sum(entry["factor"] for entry in self.history) + sum(self.counts)
        return {"mine": lambda features: self.head(features) * 0 + total}
"""
    train("c100_replay", own_method(tmp_path, body))
    assert onward.load(tmp_path / "run")(torch.zeros(1, 3, 16, 16)).unique().tolist() == [3 * 2 + 7]
    assert (tmp_path / "run/tasks/03.pt").stat().st_size < 100_000


def test_growth_that_depends_on_learning_is_refused(train, tmp_path):
    body = """
    known = 0
    def grow(self, task, classes):
        self.add_module(f"after{self.known}", nn.Identity())
    def phases(self, task):
        yield from super().phases(task)
        self.known = task.classes.stop
"""
    with pytest.raises(UserError, match="`grow` does not do the same on an untrained method"):
        train("c100_replay", own_method(tmp_path, body))
    assert not (tmp_path / "run/checkpoints").exists()


def test_after_step_sees_the_gradient(train, tmp_path):
    body = """
    def main_phase(self, task):
        self.register_buffer("summed", torch.zeros(self.plan.classes))
        return replace(super().main_phase(task), after_step=lambda: self.summed.add_(self.head.bias.values.grad))
"""
    keys = {"scenario.tasks": 1, "train.momentum": 0, "train.weight_decay": 0, "train.first_lr": 0.5}
    train("c100_replay", own_method(tmp_path, body) | keys)
    final, fresh = tiny.weights(tmp_path / "run"), onward.load(tmp_path / "run").method
    initial = build_method(fresh.recipe, fresh.plan).head.bias.values
    torch.testing.assert_close(final["head.bias.values"], initial - 0.5 * final["summed"])
    assert final["summed"].any()


def test_batch_norm_that_a_user_holds_still_stays_still(train, tmp_path):
    body = """
    def __init__(self, recipe, plan):
        super().__init__(recipe, plan)
        self.found, self.copied = nn.BatchNorm2d(3, affine=False), frozen_copy(nn.BatchNorm1d(3))
    def train(self, mode=True):
        for layer in super().train(mode).modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.eval()
        return self
    def main_phase(self, task):
        return replace(super().main_phase(task), training=[self])
    def loss(self, images, labels):
        return super().loss(self.found(images) + self.copied(images.mean((2, 3)))[..., None, None], labels)
"""
    train("c100_replay", own_method(tmp_path, body) | {"scenario.tasks": 1})
    final = tiny.weights(tmp_path / "run")
    assert not final["found.running_mean"].any() and not final["copied.running_mean"].any()


def test_a_methods_own_backbone_is_frozen_too(image_root, tmp_path):
    body = """
    def __init__(self, recipe, plan):
        super().__init__(recipe, plan)
        self.backbone = nn.Linear(2, 2)
        self.backbone.feature_width = 2
"""
    method = tiny.experiment("c100_replay", image_root, own_method(tmp_path, body) | {"model.frozen": True}).method
    assert not method.backbone.weight.requires_grad


@pytest.mark.parametrize(("then", "now"), [(4, 8), (12, 6)])
def test_state_that_the_plan_sizes_follows_a_continued_runs_plan(train, tmp_path, then, now):
    body = """
    def __init__(self, recipe, plan):
        super().__init__(recipe, plan)
        self.counts, self.sums = [0] * plan.classes, np.zeros(plan.classes)
    def grow(self, task, classes):
        self.head = nn.Linear(24 * (task + 1), self.plan.classes)
    def evaluated_features(self, images):
        return self.backbone(images).features.repeat(1, self.head.in_features // 24)
    def loss(self, images, labels):
        return {"mine": nn.functional.cross_entropy(self.head(self.evaluated_features(images)), labels)}
    def phases(self, task):
        yield from super().phases(task)
        for label in task.classes:
            self.counts[label] = self.sums[label] = label + 1
"""
    keys = own_method(tmp_path, body) | {"scenario.order": "natural"}
    train("c100_replay", keys | {"data.classes": then, "scenario.tasks": 2}, "begun")
    train("c100_replay", keys | {"data.classes": now, "continue_from": tmp_path / "begun"})
    method = onward.load(tmp_path / "run").method
    assert method.counts == method.sums.tolist() == [1, 2, 3, 4, 5, 6, 0, 0][:now]
