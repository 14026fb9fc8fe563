"""Whatever a method keeps is saved, or is refused before training."""

import pytest
import torch
from launching import launched, train

import tiny
from onward.errors import UserError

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
        x = float(self.head.bias.values.detach().abs().mean())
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
        ({"keep": "self.head.register_forward_hook(print)"}, "the module `head` .* hooked"),
        (
            {"before": "n = torch.zeros(()); phase = replace(phase, after_step=lambda: n.add_(1))"},
            "would miss .*line 20: `n = torch",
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
