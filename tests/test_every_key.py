"""For each shipped method, changing a key changes the run or is refused, and what is refused would change nothing.

Keys that all methods share are dealt out among them. With ONWARD_EXHAUSTIVE=1 each method gets every key.
"""

import itertools
import os
from fnmatch import fnmatchcase
from typing import Literal, get_args, get_origin, get_type_hints

import pyarrow.parquet as pq
import pytest
import test_baselines
from torch.optim.optimizer import register_optimizer_step_post_hook

import onward
import tiny
from onward.errors import UserError
from onward.loading.differences import INCIDENTAL_KEYS, flatten
from onward.loading.idle_keys import idle_keys
from onward.loading.recipes import load_recipe, override, write_recipe
from onward.methods import METHODS
from onward.models.resnet import BLOCKS

SHORT = {"model.backbone": "resnet18", "train.first_task_length": 1}
# These get only their own keys, as they take the shared ones through the same code as replay.
BASELINES = {name: (case.recipe, SHORT) for name, case in test_baselines.CASES.items()}
CASES = {name: (f"c100_{name}", {}) for name in METHODS if name not in BASELINES} | {
    "co2l": ("c10_co2l", {"method.classifier.epochs": 4, "train.first_task_length": 1}),
    "byol": ("c100_byol", {"method.projector.kind": "simclr"}),
    "adamw": ("c100_replay", {"train.optimizer": "adamw", "train.schedule": "step", "train.warmup_epochs": 1}),
    "frozen": ("c100_ucir", {"model.frozen": True}),
    "framework": ("c100_bsce_ours", {}),
    "probe": ("c100_sl", {"method.strategy": "lwf", "evaluation.linear_probe": {"epochs": 4, "batch_size": 8}}),
    "cassle": ("c100_simclr", {"method.strategy": "cassle", "train.optimizer": "lars"}),
}
IN_TURN = [case for case in CASES if case not in tiny.PRETRAINED]  # the pretrained methods get only their own keys
DEEPER_VIT = {"data.image_size": 16, "model.arguments": tiny.VIT["model.arguments"] | {"depth": 3}}
FOR_VITS = {"method.alpha": 50.0, "method.energy": 1.0}  # as in OTHER_VALUES
NOT_FOR_VITS = "model.backbone model.pretrained model.arguments* train.groups train.micro_batches"
SHARED_BY_OBJECTIVES = "method.view method.strategy method.lambdas.* method.projector.*"
EXTRA = {
    "replay": "memory.* model.weights model.head_init train.first_*",
    "slmlp": SHARED_BY_OBJECTIVES,
    "adamw": "train.betas train.eps train.momentum train.schedule_by",
    "er": "memory.*",
    "frozen": "method.*",
    "framework": "framework.*",
    "probe": "method.lambdas.* evaluation.linear_probe.lr views.probe.flip",
    "cassle": "method.lambdas.*",
}
SIZE = {"data.image_size": 8, "scenario.tasks": 2, "train.epochs": 3, "train.warmup_epochs": 0, "train.lr": 0.02}
# These name what is trained on what, or act only on several ranks.
UNTRIED = "code_digest method.name data.root data.allow_test_copies train.batch_norm"
# These may be refused for another reason than that they cannot act.
MAY_NOT_FIT = (
    "continue_from data.bit_depth data.class_level data.test_split evaluation.* framework method.projector.* "
    "method.strategy model.gates scenario.kind scenario.skip *.milestones *.schedule *.mixup *.cutmix *.max_area"
)
# The first two are idle alone, but with other idle keys they act. The others are refused for a second reason too.
SWITCHES = "*.jitter *.milestones evaluation.transfer_sizes evaluation.online_every"
# Where no rule of thumb gives a value that is allowed, or one that acts at this size.
OTHER_VALUES = {
    "*milestones": [0.3],
    "*.blur_sigma": [1.0, 2.0],
    "*.blur_window": 3,
    "*.clip_norm": 1e-3,
    "*.eps": 1e-2,
    "*.gradient_limit": 1e-3,
    "*.warmup_lr": 0.001,
    "continue_from": "absent",
    "data.bit_depth": 12,
    "data.classes": 5,
    "data.test_split": "test",
    "data.validation": 0.4,
    "*.max_area": 0.95,
    "evaluation.label_shares": [0.5],
    "evaluation.transfer_sizes": [12],
    "method.small_size": 8,
    "evaluation.linear_probe": {"epochs": 1, "batch_size": 8},
    "evaluation.online_every": 1,
    "evaluation.transfer": ["digits"],
    "framework": {},
    "memory.total": 4,
    "method.held_out": 0.9,
    "method.negatives": 1,
    "method.projector.depth": 4,
    "method.projector.kind": "byol",
    "model.backbone": "resnet34",
    "scenario.tasks": 1,
    "train.first_lr": 0.03,
    "train.groups": [{"parameters": "backbone.*", "lr_factor": 0.5}],
}


def matches(key, *patterns):
    return any(fnmatchcase(key, pattern) for pattern in " ".join(patterns).split())


def other_value(recipe, key, value):
    for pattern, other in OTHER_VALUES.items():
        if matches(key, pattern):
            return other
    *path, name = key.split(".")
    section = recipe
    for part in path:
        section = section[part] if isinstance(section, dict) else getattr(section, part)
    if get_origin(kind := get_type_hints(type(section))[name]) is Literal:
        return next(choice for choice in get_args(kind) if choice not in (value, "auto", "fp16"))
    if name == "view":
        return next((view for view in recipe.views if view != value), value)
    if key == "method.projector.reset":
        return not METHODS[recipe.method.name].resets_projector or recipe.method.name == "sl"  # which has none
    if isinstance(value, list):
        return [part / 2 for part in value]
    if isinstance(value, float):
        return value / 2 or 0.4
    return not value if isinstance(value, bool) else 2 if value is None else value + 1


def is_dealt(case, index, key):
    is_own = case in METHODS and matches(key, "method.*") and not matches(key, SHARED_BY_OBJECTIVES)
    is_its_turn = case in IN_TURN and (os.environ.get("ONWARD_EXHAUSTIVE") or case == IN_TURN[index % len(IN_TURN)])
    return is_own or matches(key, EXTRA.get(case, "")) or is_its_turn


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return tiny.write_images(tmp_path_factory.mktemp("images"), classes=6, train=5, test=3)


def outcome(recipe, folder, changes=None):
    steps = []  # a probe's weights are not saved, and its accuracy on so few images shows little

    def note(optimizer, *_):
        steps.append(optimizer.param_groups[0]["params"][0].detach().norm().item())

    with register_optimizer_step_post_hook(note):
        summary = onward.train(recipe, {"out": folder, **(changes or {})})
    return (
        steps,
        {name: tensor.tolist() for name, tensor in tiny.weights(folder).items()},
        [row | {"images_per_s": 0, "lr": 0} for row in tiny.metrics(folder)],
        pq.read_table(folder / "predictions.parquet").to_pylist(),
        [task | {"seconds": 0} for task in summary["tasks"]],
    )


@pytest.mark.parametrize("case", CASES | BASELINES)
def test_a_key_changes_the_run_or_is_refused(case, images, tmp_path, monkeypatch):
    monkeypatch.setitem(BLOCKS, "resnet18", (1, 1))
    name, more = (CASES | BASELINES)[case]
    is_vit, sizes = case in tiny.PRETRAINED, SIZE | more
    if is_vit:
        sizes = DEEPER_VIT | {"scenario.tasks": 2}
    recipe = load_recipe(name, tiny.overrides(name, images, "unused", sizes))
    write_recipe(saved := tmp_path / "recipe.yaml", recipe)
    folders = (tmp_path / str(number) for number in itertools.count())
    unchanged, idle = outcome(saved, next(folders)), idle_keys(recipe, METHODS[recipe.method.name])
    changes = {
        key: FOR_VITS[key] if is_vit and key in FOR_VITS else other_value(recipe, key, value)
        for key, value in flatten(recipe.model_dump(mode="json"))
        if not matches(key, *INCIDENTAL_KEYS, UNTRIED, NOT_FOR_VITS * is_vit)
    }
    changes["model.weights"] = tmp_path / "0"
    if recipe.model.frozen:  # then those are the weights that it has anyway
        del changes["model.weights"]
    without_effect, refused = [], {}
    for index, (key, value) in enumerate(changes.items()):
        try:
            if is_dealt(case, index, key) and outcome(saved, next(folders), {key: value}) == unchanged:
                without_effect.append(f"{key}={value}")
        except UserError as error:
            refused[key] = str(error)
    assert not without_effect
    assert not {key: why for key, why in refused.items() if key not in idle and not matches(key, MAY_NOT_FIT)}

    all_idle = {key: changes[key] for key in idle if key in changes and not matches(key, SWITCHES)}
    write_recipe(saved, override(recipe, all_idle))
    assert outcome(saved, next(folders)) == unchanged
