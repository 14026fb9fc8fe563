from dataclasses import replace
from pathlib import Path

import pytest
from pydantic import create_model

from onward.errors import UserError
from onward.loading.recipes import experiment_digest, load_recipe, shipped_recipes, write_recipe
from onward.recipe import Train
from onward.tools.cli import main


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.epoch=3", "no recipe key 'train.epoch'. Did you mean 'train.epochs'?"),
        ("trian.epochs=3", "no recipe key 'trian.epochs'. Did you mean 'train.epochs'?"),
        ("batch_size=8", "Did you mean 'train.batch_size'?"),
        ("method.spacial=1", "Did you mean 'method.spatial'?"),
        ("views.weak.flipp=1", "Did you mean 'views.weak.flip'?"),
        ("views.waek.flip=1", "views.waek: nothing uses this view. Did you mean 'weak'?"),
        ("method.name=podent", "Did you mean 'podnet'?"),
        ("model.backbone=resnet81", "Did you mean 'resnet18'?"),
        ("model.pretrained=true", "no recipe key 'model.pretrained'"),
        ("method.view=wek", "Did you mean 'weak'?"),
        ("train.epochs=0", "train.epochs=0 is impossible"),
        ("train.epochs=1.5", "train.epochs=1.5 is impossible"),
        ("train.lr=.nan", "train.lr=nan is impossible"),
        ("train.lr=0,1", "train.lr='0,1' is impossible"),
        ("train.precision=bf32", "'auto', 'fp32', 'bf16' or 'fp16'"),
        ("views.weak.flip=2", "views.weak: flip must be a probability"),
        ("framework.alpha=0", "framework.alpha=0 is impossible"),
        ("data.classes=0", "data.classes=0 is impossible"),
        ("model.gates=none", "the framework needs gates"),
        ("memory={per_class: 1, total: 10}", "not both"),
        ("train.milestones=[0.5]", "milestones are for schedule=step"),
        ("data=pets", "data='pets' is impossible: it is a section, with keys such as data.root"),
        ("method=ucir", "method='ucir' is impossible: it is a section, with keys such as method.name"),
        ("data.classes=2025-31-01", "cannot read the value"),
        ("epochs", "must read key=value"),
        ("scenario.order=[1,2", "cannot read the value"),
    ],
)
def test_a_mistake_exits_with_status_2_before_any_work(override, message, capsys, tmp_path):
    with pytest.raises(SystemExit) as stop:
        main(["run", "digits", f"out={tmp_path / 'run'}", override])
    assert stop.value.code == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("typed", "meant"), [("c100_podnt", "c100_podnet"), ("pet.yaml", "pets"), ("~pets", "pets")])
def test_unknown_recipe(tmp_path, monkeypatch, typed, meant):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pets.yaml").touch()
    with pytest.raises(UserError, match=f"Did you mean '{meant}'"):
        load_recipe(typed)


def test_values_are_read_as_people_type_them():
    recipe = load_recipe("digits", ["train.lr=1e-4", "out=1.10", "data.root=a #1: b", "scenario.order=[2, 0, 1]"])
    assert (recipe.train.lr, recipe.out, recipe.data.root, recipe.scenario.order) == (
        1e-4,
        "1.10",
        "a #1: b",
        [2, 0, 1],
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_extends_merges_sections_and_later_layers_win(tmp_path, encoding):
    (tmp_path / "short.yaml").write_text("train: {epochs: 3, lr: 1e-3}")
    text = "extends: [c100_podnet, short.yaml]\r\nout: größe\r\ntrain:\r\n  lr: 2e-3\r\nmodel.width: 8\r\n"
    (tmp_path / "mine.yaml").write_bytes(text.encode(encoding))
    recipe = load_recipe(tmp_path / "mine.yaml", ["train.batch_size=4"])
    assert (recipe.train.epochs, recipe.train.lr, recipe.train.batch_size) == (3, 2e-3, 4)
    assert (recipe.train.weight_decay, recipe.out, recipe.model.width) == (5e-4, "größe", 8)


def test_a_recipe_may_extend_the_shipped_one_of_its_own_name(tmp_path):
    (tmp_path / "digits.yaml").write_text("extends: digits\nseed: 3")
    assert load_recipe(tmp_path / "digits.yaml").method.name == "podnet"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: b", "in a circle"),
        ("extends: digits\nseed: 1\nseed: 2", "duplicate key"),
        ("extends: digits\ntrain:\n\tepochs: 1", "line 3"),
        ("extend: digits", "Did you mean 'extends'"),
        ("", "key: value"),
        ("out: 2025-31-01", "month must be"),
        ("recipes: [digits]", "is a sweep: give it to `onward sweep`"),
    ],
)
def test_bad_files(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    (tmp_path / "b.yaml").write_text("extends: a")
    with pytest.raises(UserError, match=message):
        load_recipe(tmp_path / "a.yaml")


def test_one_memory_budget_or_method_replaces_the_inherited_one():
    assert load_recipe("c100_podnet", ["memory.total=2000"]).memory.per_class is None
    assert load_recipe("c10_co2l", ["memory.per_class=3"]).memory.total is None
    assert load_recipe("c100_podnet", ["method.name=bsce"]).method.temperature == 2


def test_a_new_method_or_backbone_keeps_the_keys_that_stand_before_it(tmp_path):
    keys = ["method.view=strong", "model.pretrained=true", "method.name=il", "model.backbone=timm:resnet18"]
    (tmp_path / "mine.yaml").write_text("\n".join(["extends: c100_ucir", *keys]).replace("=", ": "))
    for recipe in load_recipe("c100_ucir", keys), load_recipe(tmp_path / "mine.yaml"):
        assert (recipe.method.name, recipe.method.view, recipe.model.pretrained) == ("il", "strong", True)


def test_the_second_view_holds_what_differs_from_the_first():
    views = load_recipe("c100_simclr", ["views.second.solarize=0.2"]).views
    assert views["second"] == replace(views["first"], solarize=0.2)
    assert [
        (v.blur, v.solarize, v.hue) for k, v in load_recipe("in100_barlow").views.items() if k in ("first", "second")
    ] == [(1, 0, 0.1), (0.1, 0.2, 0.1)]


def test_default_out_tells_runs_apart():
    assert load_recipe("digits").out == load_recipe("digits").out != load_recipe("digits", ["seed=1"]).out


@pytest.mark.parametrize(
    "override",
    [
        "trackers=[wandb]",
        "train.compile=false",
        "train.cuda_graph=false",
        "train.checkpoint_minutes=1",
        "data.budget_gb=0",
    ],
)
def test_default_out_ignores_what_changes_no_result(tmp_path, override):
    (tmp_path / "bare.yaml").write_text("method.name: replay\nviews.weak: {}")  # whole sections at their defaults
    for name in "digits", tmp_path / "bare.yaml":
        assert load_recipe(name, [override]).out == load_recipe(name).out


def test_default_out_survives_a_new_key_and_sees_an_empty_section():
    recipe = load_recipe("c100_sl")
    later_train = create_model("Train", __base__=Train, new=(int, 3))
    later = create_model("Recipe", __base__=type(recipe), new=(int, 3), train=(later_train, later_train()))
    assert experiment_digest(later.model_validate(recipe.model_dump())) == experiment_digest(recipe)
    assert load_recipe("c100_sl", ["evaluation.linear_probe={}"]).out != recipe.out


def test_resolved_recipes_read_back_the_same(tmp_path):
    for name in shipped_recipes():
        write_recipe(tmp_path / "resolved.yaml", load_recipe(name))
        assert load_recipe(tmp_path / "resolved.yaml").model_dump() == load_recipe(name).model_dump()
        assert experiment_digest(load_recipe(tmp_path / "resolved.yaml")) == experiment_digest(load_recipe(name))


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("c100_il_ours", (0.02, 0.7, 1.5, 4.5, 4.5)),
        ("c100_ucir_ours", (0.02, 0.7, 2, 3.5, 4)),
        ("c100_podnet_ours", (0.02, 0.7, 9, 4, 7.5)),
        ("c100_bsce_ours", (0.02, 0.7, 2.5, 1.5, 4)),
        ("in100_il_ours", (0.002, 0.3, 7, 6, 7.5)),
        ("in100_ucir_ours", (0.002, 0.3, 2, 0.5, 2)),
        ("in100_podnet_ours", (0.001, 0.3, 4.5, 9.5, 10)),
        ("in100_bsce_ours", (0.02, 0.7, 3, 7.5, 0.5)),
        ("c10_co2l_ours", (0.5, 0.5, 1, 3.5, 0.5)),
    ],
)
def test_recipes_carry_the_papers_hyperparameters(name, row):
    recipe = load_recipe(name)
    f = recipe.framework
    assert (recipe.train.lr, f.alpha, f.attention_new, f.attention_old, f.attention_source) == row


def test_the_page_of_keys_is_current(capsys):
    main(["keys"])
    assert capsys.readouterr().out == (Path(__file__).parents[1] / "docs" / "keys.md").read_text(), "run `onward keys`"
