"""A shared first task gives each run, bit for bit, what it would have trained itself."""

import pytest
from launching import EXHAUSTIVE
from test_resume import outcome

import tiny
from onward.data.scenario import open_datasets, plan_tasks
from onward.loading.recipes import load_recipe
from onward.runtime.signals import Stopped
from onward.training.step import Step
from onward.workflows.experiment import Experiment
from onward.workflows.first_task import FirstTask, identity
from onward.workflows.train import train_resolved

TWO = {"scenario.order": [3, 1, 0, 2], "scenario.tasks": None}
PFR, CASSLE, LWF = ({"method.strategy": strategy} for strategy in ("pfr", "cassle", "lwf"))
LATER_WEIGHTS = {"framework.attention_new": 0.5, "framework.attention_old": 2, "framework.attention_source": 3}
# Who trains the first task, and who takes it over.
SHARING = {
    "more phases": (
        ("c100_podnet_ours", {}),
        ("c100_podnet_ours", {"scenario.increment": 1, "method.flat": 3, "method.spatial": 1, **LATER_WEIGHTS}),
    ),
    "memory and rate": (
        ("c100_ucir", {}),
        ("c100_ucir", {"memory.total": 5, "train.lr": 0.001, "method.margin": 0.1, "method.ranking": 1}),
    ),
    "two phases and momentum": (("c10_co2l", {}), ("c10_co2l", {"method.teacher_temperature": 0.1})),
    "a teacher more": (("c100_finetune", {}), ("c100_il", {"method.temperature": 3})),
    "lwf": (("c100_slmlp", PFR), ("c100_slmlp", LWF | {"scenario.increment": 1, "method.projector.reset": False})),
    "cassle": (("c100_byol", {}), ("c100_byol", CASSLE | {"method.lambdas.cassle": 2})),
    "pfr": (
        ("c100_barlow", CASSLE | {"evaluation.online_every": 1}),
        ("c100_barlow", PFR | {"evaluation.online_every": 1}),
    ),
    "more classes": (("c100_simclr", {"scenario.order": [3, 1, 5]}), ("c100_simclr", {})),
    "a teacher less": (("c100_il_ours", {}), ("c100_il_ours", {"method.name": "joint"})),
}
if EXHAUSTIVE:
    SHARING |= {name: ((f"c100_{name}", {}), (f"c100_{name}", PFR)) for name in ("sl", "trex", "simsiam", "vicreg")}


def planned(name, keys, root, out="unused"):
    recipe = load_recipe(name, tiny.overrides(name, root, out, TWO | keys))
    return recipe, plan_tasks(recipe, open_datasets(recipe))


@pytest.fixture
def steps(monkeypatch):
    taken, update = [], Step.update
    monkeypatch.setattr(Step, "update", lambda *arguments: taken.append(update(*arguments)))
    return taken


@pytest.mark.parametrize("case", SHARING)
def test_run_that_takes_a_first_task_over_ends_the_same(image_root, tmp_path, steps, case):
    giver, taker = SHARING[case]
    assert identity(*planned(*giver, image_root)) == identity(*planned(*taker, image_root))
    train_resolved(planned(*taker, image_root, tmp_path / "alone")[0])
    alone, first_task = len(steps), FirstTask(tmp_path / identity(*planned(*giver, image_root)))
    first_task.train(*planned(*giver, image_root))
    assert len(steps) > alone
    train_resolved(planned(*taker, image_root, tmp_path / "shared")[0], first_task)
    assert len(steps) == 2 * alone
    assert outcome(tmp_path / "shared") == outcome(tmp_path / "alone")


def test_stops_and_a_change_of_trainer_change_nothing(image_root, tmp_path):
    def stopped(step, action, *arguments):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(Stopped):
            tiny.signal_at_step(patch, step)
            action(*arguments)

    def run(out):
        return planned("c100_simsiam", CASSLE, image_root, tmp_path / out)[0]

    train_resolved(run("alone"))
    first_task = FirstTask(tmp_path / identity(*planned("c100_simsiam", {}, image_root)))
    stopped(1, first_task.train, *planned("c100_simsiam", PFR, image_root))
    assert not first_task.trained
    train_resolved(run("early"), first_task)
    first_task.train(*planned("c100_simsiam", {}, image_root))
    stopped(1, train_resolved, run("late"), first_task)
    train_resolved(run("late"), first_task)
    assert outcome(tmp_path / "early") == outcome(tmp_path / "late") == outcome(tmp_path / "alone")


def test_first_task_is_not_shared_with_data_that_has_changed_since(image_root, tmp_path, steps):
    earlier, later = (planned("c100_il", {}, root, tmp_path / "run") for root in (image_root, "digits"))
    first_task = FirstTask(tmp_path / identity(*earlier))
    first_task.train(*later)
    assert not steps and not first_task.trained
    first_task.train(*earlier)
    assert first_task.state_for(Experiment(*earlier)) and not first_task.state_for(Experiment(*later))


AFFECTING = {
    "c100_podnet_ours": [
        *({"seed": 1}, {"scenario.base": 3}, {"scenario.order": [1, 3, 0, 2]}, {"scenario.order": [3, 1, 0]}),
        *({"scenario.fraction": 0.5}, {"scenario.label_noise": 0.3}, {"data.image_size": 12}, {"model.width": 8}),
        *({"train.first_lr": 0.2}, {"train.epochs": 2}, {"train.first_task_length": 3}, {"train.precision": "bf16"}),
        *({"train.compile": True}, {"train.keep_momentum": True}, {"views.strong.flip": 0}, {"method.loss": "printed"}),
        *({"method.proxies": 2}, {"method.view": "strong"}, {"framework.alpha": 0.5}, {"framework": None}),
    ],
    "c100_il": [{"method.name": "bsce"}, {"method.name": "icarl"}, {"method.view": "strong"}],
    "c10_co2l": [{"method.temperature": 0.1}, {"method.classifier.lr": 0.5}, {"train.lr": 0.1}],
    "c100_slmlp": [
        *({"scenario.skip": 1}, {"scenario.kind": "data"}, {"method.projector.hidden": 8}),
        *({"evaluation.online_every": 1}, {"evaluation.online_every": 1, "scenario.test_per_class": 2}),
    ],
}


@pytest.mark.parametrize("name", AFFECTING)
def test_keys_that_affect_a_first_task_keep_runs_apart(image_root, name):
    identities = [identity(*planned(name, keys, image_root)) for keys in [{}, *AFFECTING[name]]]
    assert len(set(identities)) == len(identities)


def test_data_counts_by_its_content_and_only_the_first_tasks(image_root, tmp_path):
    same, other = (str(tiny.write_images(tmp_path / str(seed), seed=seed)) for seed in (0, 1))

    def of(root):
        recipe = load_recipe("c100_barlow", tiny.overrides("c100_barlow", root, "unused"))
        return identity(recipe, plan_tasks(recipe, open_datasets(recipe)))

    assert of(image_root) == of(same) != of(other)
    assert of([same, other]) == of([same, "digits"]) != of([other, same])


MINE = """
from typing import Annotated
from onward.methods import Baseline
from onward.recipe import Later, MethodOptions
class Mine(Baseline):
    class Options(MethodOptions):
        always: float = 1
        later: Annotated[float, Later] = 1
    def betas(self, task):
        return self.options.always * (self.options.later if task.index else 1), 1
"""


def test_a_users_method_shares_across_the_keys_that_it_marks(image_root, tmp_path, steps):
    (tmp_path / "mine.py").write_text(MINE)

    def mine(keys, out="unused"):
        return planned("c100_replay", {"method.name": f"{tmp_path}/mine.py:Mine"} | keys, image_root, tmp_path / out)

    others = {}, {"method.always": 2}, {"memory.per_class": 1}, {"scenario.increment": 1}
    assert len({identity(*mine(keys)) for keys in others}) == 4
    first_task = FirstTask(tmp_path / identity(*mine({})))
    first_task.train(*mine({}))
    train_resolved(mine({"method.later": 2}, "shared")[0], first_task)
    with_sharing = len(steps)
    train_resolved(mine({"method.later": 2}, "alone")[0])
    assert len(steps) == 2 * with_sharing and outcome(tmp_path / "shared") == outcome(tmp_path / "alone")
