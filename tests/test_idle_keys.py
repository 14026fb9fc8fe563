"""Keys that cannot act are refused where the user set them, and only there."""

import re
import shutil
from pathlib import Path

import pytest

import tiny
from onward.errors import UserError
from onward.loading.recipes import SHIPPED, load_and_judge, load_recipe, override, shipped_recipes, write_recipe
from onward.tools.cli import main
from onward.tools.sweep.grid import read_runs

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize(
    ("command", "remedy"),
    [
        ("c100_simclr memory.per_class=20", "keeps no exemplars"),
        ("c100_finetune memory.per_class=20", "keeps no exemplars"),  # though it inherits the same
        ("c100_finetune memory.total=200", "keeps no exemplars"),
        ("c100_replay method.name=joint memory.per_class=5", "keeps every image"),
        ("c100_replay memory.per_class=0 memory.selection=random", "Set memory.per_class"),
        ("c100_replay views.weak.brightness=0.4", "Set its `jitter`"),
        ("c100_replay views.weak.jitter=0.5", "Set its `brightness`"),
        ("c100_replay views.weak.min_area=0.5", "`crop` to resized"),
        ("c100_replay views.weak.blur_sigma=[1,2]", "Set its `blur`"),
        ("c100_sl views.first.padding=2", "`crop` to pad"),
        ("c100_sl views.first.center_fraction=0.5", "center or pad"),
        ("c100_sl views.second.hue=0.1", "Set its `jitter`"),
        ("c100_sl views.probe.padding=2", "evaluation.linear_probe"),
        ("c100_bsce views.second.flip=0.5", "only on views.weak"),
        ("c100_bsce views.strong.flip=0.1", "only on views.weak"),
        ("c10_co2l views.weak.flip=0.1", "only on views.strong"),
        ("c100_bsce train.step_factor=0.5", "`schedule` to step"),
        ("c100_bsce train.schedule=step train.step_factor=0.5", "Set `milestones`"),
        ("c100_icarl train.final_lr=0.01", "`schedule` to cosine"),
        ("c10_co2l method.classifier.warmup_lr=0.01", "Set `warmup_epochs`"),
        ("c100_sl evaluation.linear_probe.final_lr=0.01", "`schedule` to cosine"),
        ("c100_bsce train.optimizer=adam train.momentum=0.5", "`betas`"),
        ("c100_bsce train.eps=1e-6", "adam or adamw"),
        ("c100_bsce scenario.tasks=1 train.lr=0.5", "train.first_lr=null"),
        ("c100_sl method.strategy=lwf method.lambdas.pfr=2", "method.strategy=pfr"),
        ("c100_sl scenario.tasks=1 method.strategy=pfr", "Raise scenario.tasks"),
        ("c100_podnet method.margin=0.3", "method.loss=printed"),
        ("c100_ucir memory.per_class=0 method.ranking=1", "Set memory.per_class"),
        ("c100_il model.backbone=timm:resnet18 model.stem=imagenet", "Onward's ResNets"),
        (f"c100_il model.backbone={EXAMPLES}/convnet.py:ConvNet model.omit_relu=last", "Onward's ResNets"),
        ("c100_il model.backbone=timm:resnet18 model.width=16", "model.arguments"),
        ("c100_il model.backbone=timm:resnet18 model.arguments.pretrained_cfg_overlay.file=a", "pretrained=true"),
        ("c100_il_ours framework.alpha=1 framework.view=weak", "Lower framework.alpha"),
        ("c100_simclr scenario.label_noise=0.2", "Choose a supervised method"),
        ("c100_podnet model.frozen=true method.spatial=1", "model.frozen=false"),
        ("pair_sl scenario.order=0", "single data.root"),
        ("pair_sl scenario.increment=5", "single data.root"),
        ("c100_sl scenario.kind=data scenario.tasks=4 scenario.base=5", "scenario.tasks=null"),
    ],
)
def test_the_last_key_is_refused_as_an_override_in_a_file_and_in_a_dict(tmp_path, command, remedy):
    name, *keys = command.split()
    (file := tmp_path / "mine.yaml").write_text("\n".join([f"extends: {name}", *keys]).replace("=", ": "))
    message = f"^{re.escape(keys[-1].partition('=')[0])}=.* can have no effect: .*{re.escape(remedy)}"
    for arguments in (name, keys), (file, ["seed=1"]), ({"extends": file},):
        with pytest.raises(UserError, match=message):
            load_recipe(*arguments)


@pytest.mark.parametrize(
    "command",
    [
        "c100_finetune memory.per_class=0",
        "c100_replay method.name=finetune",
        "c100_icarl method.name=podnet method.margin=0.6",  # the default
        "c100_simclr views.first.jitter=0 views.first.hue=0",
        "c100_sl views.first.brightness=0.4 views.second.jitter=1",  # the second view takes it from the first
        "c100_sl views.probe.padding=2 evaluation.linear_probe={}",
        "c100_sl model.backbone=timm:resnet18 method.projector.kind=simclr model.width=16",
        f"c100_simclr method.name={EXAMPLES}/derpp.py:DERpp method.view=first memory.total=9 views.second.flip=1",
    ],
)
def test_what_acts_or_changes_nothing_is_accepted(command):
    name, *keys = command.split()
    assert load_recipe(name, keys).model_dump(exclude={"out"}) == override(load_recipe(name), keys).model_dump(
        exclude={"out"}
    )


def test_a_later_layer_may_make_a_key_idle_or_active(tmp_path):
    (file := tmp_path / "mine.yaml").write_text("extends: c100_replay\nmemory: {per_class: 5}")
    assert load_recipe(file, ["method.name=finetune"]).memory.per_class == 5
    file.write_text("extends: c100_sl\nmethod.lambdas.lwf: 3")
    assert load_recipe(file, ["method.strategy=lwf"]).method.lambdas.lwf == 3


def test_a_file_without_a_method_is_judged_by_what_holds_for_all(tmp_path):
    (tmp_path / "mine.yaml").write_text("extends: [part, c100_sl]")
    (tmp_path / "part.yaml").write_text("memory: {per_class: 5}")
    assert load_recipe(tmp_path / "mine.yaml").memory.per_class == 5
    (tmp_path / "part.yaml").write_text("views.test.hue: 0.1")
    with pytest.raises(UserError, match=r"views.test.hue=0.1 can have no effect"):
        load_recipe(tmp_path / "mine.yaml")


def test_copies_of_shipped_recipes_are_judged_only_by_their_edits(tmp_path):
    shutil.copytree(SHIPPED, tmp_path, dirs_exist_ok=True)
    for name in shipped_recipes():
        assert load_recipe(tmp_path / name).model_dump() == load_recipe(name).model_dump()
    (file := tmp_path / "mine.yaml").write_text((SHIPPED / "c100_sl.yaml").read_text().replace("64", "32") + "seed: 1")
    assert load_recipe(file).train.batch_size == 32
    file.write_text(file.read_text().replace("pfr: 10", "pfr: 3"))
    with pytest.raises(UserError, match=r"method.lambdas.pfr=3.0 can have no effect"):
        load_recipe(file)


def test_a_resolved_recipe_is_not_judged_but_its_overrides_are(tmp_path):
    write_recipe(tmp_path / "recipe.yaml", override(load_recipe("c100_sl"), {"memory.per_class": 5}))
    assert load_recipe(tmp_path / "recipe.yaml").memory.per_class == 5
    with pytest.raises(UserError, match=r"memory.per_class=6 can have no effect"):
        load_recipe(tmp_path / "recipe.yaml", ["memory.per_class=6"])


def test_keys_of_later_tasks_are_judged_again_when_the_data_makes_only_one():
    _, verdict = load_and_judge("c100_ucir", {"scenario.base": 100, "train.lr": 0.5, "method.flat": 1, "seed": 1})
    assert not verdict.on(2).in_vain and verdict.on(1).in_vain.keys() == {"train.lr", "method.flat"}
    _, verdict = load_and_judge({"extends": "c100_ucir", "train.lr": 0.5}, {"scenario.base": 100})
    assert not verdict.on(1).in_vain


@pytest.mark.parametrize("command", ["run", "check", "sweep"])
def test_each_command_refuses_them(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit):
        main([command, "digits", "scenario.base=10", "method.flat=7"])
    assert "method.flat=7.0 can have no effect" in capsys.readouterr().err


def test_sizes_apply_to_every_shipped_recipe():
    data = {"data.root": "mine", "data.image_size": 8, "scenario": {"order": "natural", "base": 2, "increment": 2}}
    sizes = {"model.width": 8, "train.epochs": 1, "train.batch_size": 8, "scenario.tasks": 1}
    resnets = [name for name in shipped_recipes() if not (tiny.pretrained_method(name) or "domainnet" in name)]
    assert {load_recipe(name, data | sizes).model.width for name in resnets} == {8}


@pytest.mark.parametrize(
    ("name", "keys", "grid", "runs"),
    [
        ("c100_replay", ["memory.per_class=5"], ["method.name=[finetune,replay]"], 2),
        ("c100_sl", ["method.lambdas.pfr=2"], ["method.strategy=[finetune,pfr]"], 2),
        ("c100_replay", ["memory.per_class=5"], ["method.name=[finetune,joint]"], None),
        ("c100_sl", [], ["method.lambdas.pfr=[1,2]"], None),
        ("c100_sl", ["train.lr=4"], ["train.lr=[1,2]"], None),
        ("c100_sl", ["train.lr=4"], ["train=[{lr: 1},{lr: 2}]"], None),
        ("c100_il", ["memory.per_class=5"], ["memory.total=[100,200]"], None),
        ("c100_il_ours", ["framework=null"], ["framework.alpha=[0.3,0.5]"], None),
    ],
)
def test_a_sweeps_key_must_act_in_some_run(name, keys, grid, runs):
    if runs:
        assert len(read_runs([name], keys, grid)[1]) == runs
    else:
        with pytest.raises(UserError, match="can have no effect"):
            read_runs([name], keys, grid)


def test_a_sweep_file_is_not_blamed_for_its_arguments(tmp_path):
    (file := tmp_path / "study.yaml").write_text("{recipes: [c100_replay], set: {memory.per_class: 5}}")
    for argument in "method.name=finetune", "memory.total=200":
        assert len(read_runs([str(file)], [argument])[1]) == 1
    file.write_text("{recipes: [c100_sl], set: {memory.per_class: 5}}")
    with pytest.raises(UserError, match=r"memory.per_class=5 can have no effect"):
        read_runs([str(file)], ["train.epochs=1"])
