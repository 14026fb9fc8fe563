"""From sweep files and arguments to named runs."""

import json
from pathlib import Path

import pytest

from onward.errors import UserError
from onward.loading.building import build_method
from onward.loading.recipes import override
from onward.methods import Plan
from onward.tools.sweep import parse
from onward.tools.sweep.grid import read_runs, shipped_sweeps

SHIPPED_RUNS = {
    **{"murata_cifar100": 48, "murata_imagenet100": 12, "murata_co2l": 6},
    **{"murata_table5": 120, "murata_table6": 48, "murata_figure2": 54, "murata_ablation": 54},
    **{"pycil_cifar100": 63, "mammoth_cifar": 39},
    **{"marczak_cifar": 75, "marczak_imagenet100": 27},
    **{"marczak_b1": 36, "marczak_b2": 18, "marczak_b3": 27, "marczak_b4": 24, "marczak_b5": 54},
    "pretrained_cifar100": 63,
}


def runs_of(*argv):
    args = parse([str(word) for word in argv])
    return read_runs(args.names, args.overrides, args.grid, args.seeds, args.out)[1]


def names(*argv):
    return [run.name for run in runs_of(*argv)]


def written(folder, text):
    (folder / "study.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / "study.yaml"


def test_shipped_sweeps_are_valid_and_agree_on_names():
    assert set(shipped_sweeps()) == set(SHIPPED_RUNS)
    recipes, documented = {}, (Path(__file__).parents[1] / "docs/sweeps.md").read_text()
    for sweep, count in SHIPPED_RUNS.items():
        runs = runs_of(sweep, "--out", "all")
        assert len(runs) == count and f"| `{sweep}` | {count} |" in documented
        for run in runs:
            assert recipes.setdefault(run.name, run.recipe.model_dump()) == run.recipe.model_dump()
        for recipe in {run.variant: run.recipe for run in runs}.values():
            vit = {"backbone": "timm:test_vit", "pretrained": False, "arguments": {"img_size": 224, "depth": 5}}
            small = {"model": vit} if recipe.model.is_foreign else {}
            small |= {"method.projections": 8} if recipe.method.name == "ranpac" else {}
            build_method(override(recipe, {"model.width": 4} | small), Plan(classes=100, tasks=2))


def test_arguments_span_a_grid():
    runs = runs_of("digits", "--grid", "train.lr=[0.5,1]", "--seeds", "3,4", "c100_il", "train.epochs=2")
    assert [run.name for run in runs[:3]] == [
        *("digits,train.lr=0.5/seed3", "digits,train.lr=0.5/seed4", "digits,train.lr=1/seed3")
    ]
    last = runs[-1].recipe
    assert (len(runs), last.method.name, last.train.lr, last.train.epochs, last.seed) == (8, "il", 1, 2, 4)
    assert last.out == "runs/sweep/c100_il,train.lr=1/seed4"
    assert runs_of("c100_sl", "out=1.10")[0].recipe.out == "1.10/c100_sl/seed5"


FILE = """\
recipes: [mine]
seeds: [1]
set: {method.view: strong, train.epochs: 3}
groups:
  - grid: {method.name: [ucir, il]}
  - {recipes: [c100_bsce], seeds: [2], set: {train.lr: 0.5}}
  - grid: {method.name: [il], train.epochs: [3]}
"""


@pytest.mark.parametrize("saved", [FILE, FILE.replace("\n", "\r\n").encode("utf-8-sig"), FILE.encode("utf-16")])
def test_file_has_groups_and_reaches_no_run_twice(tmp_path, saved):
    (tmp_path / "mine.yaml").write_text("extends: c100_podnet")
    runs = runs_of(written(tmp_path, saved))
    assert [run.recipe.out for run in runs] == [
        *(f"runs/study/mine,method.name={name}/seed1" for name in ("ucir", "il")),
        "runs/study/c100_bsce,train.lr=0.5/seed2",
    ]
    assert {(run.recipe.method.view, run.recipe.train.epochs) for run in runs} == {("strong", 3)}


def test_arguments_go_before_the_file(tmp_path):
    file = written(tmp_path, "{recipes: [digits], seeds: [1, 2], grid: {train.lr: [1, 2]}, set: {train.epochs: 3}}")
    (run,) = runs_of(file, "train.lr=4", "train.epochs=5", "seed=6")
    assert (run.name, run.recipe.train.lr, run.recipe.train.epochs) == ("digits,train.lr=4/seed6", 4, 5)


def test_sections_may_be_nested_as_in_a_recipe(tmp_path):
    text = "{recipes: [c100_sl], grid: {train: {lr: [1]}}, groups: [{set: {train: {epochs: 3}, %s}}]}"
    (run,) = runs_of(written(tmp_path, text % "evaluation: {linear_probe: {}}"), "train.epochs=5")
    assert run.variant == "c100_sl,evaluation.linear_probe=,train.epochs=5,train.lr=1"
    assert run.recipe.train.epochs == 5 and run.recipe.evaluation.linear_probe


def test_keys_for_all_runs_reach_each_backbone():
    runs = runs_of("c100_sl", "model.pretrained=true", "--grid", "model.backbone=[timm:resnet18,timm:resnet34]")
    assert [run.recipe.model.pretrained for run in runs] == [True, True]


def test_any_value_makes_one_folder_of_its_own():
    roots = ["../a b", "../a_b", "../a/b", "$(x);é", "x" * 230, "x" * 231, ["svhn", "cifar10"]]
    found = names("c100_sl", "--grid", f"data.root={json.dumps(roots)}")
    assert len(set(found)) == len(roots) and found[-1] == "c100_sl,data.root=svhn+cifar10/seed5"
    assert all(name.count("/") == 1 and len(name.encode()) < 230 and not set(name) & set(" $;") for name in found)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{recipes: [digits], seed: 1}", "no key 'seed'. Did you mean 'seeds'"),
        ("{recipes: [digits], groups: [{gird: {}}]}", "no key 'groups.0.gird'. Did you mean 'grid'"),
        ("{recipes: digits}", "recipes is impossible: it should be a valid list"),
        ("{recipes: [digits], grid: {train.lr: []}}", "grid.train.lr is impossible"),
        ("{recipes: [digits], grid: {train.rl: [1]}}", "digits: there is no recipe key 'train.rl'"),
        ("{recipes: [digits], grid: {seed: [1, 2]}}", "give `seeds`"),
        ("{recipes: [digits], seeds: [-1]}", "seeds.0 is impossible"),
        ("{seeds: [1]}", "names no recipes"),
        ("{recipes: [digits]", "cannot read"),
        (json.dumps({"recipes": ["digits"], "grid": {key: [*range(10)] for key in "abcdef"}}), "has 1,000,000 runs"),
    ],
)
def test_mistakes_in_a_file_are_named(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        runs_of(written(tmp_path, text))


def test_mistakes_in_arguments_are_named(tmp_path):
    (tmp_path / "digits.yaml").write_text("extends: c100_il")
    for argv, message in {
        (): "shipped sweeps: .*marczak_b1",
        ("murata_tabel5",): "Did you mean 'murata_table5'",
        ("murata_co2l", "digits"): "give it alone",
        ("digits", "--seeds", "one"): "seeds.0 is impossible",
        ("digits", "--grid", "train.lr=1,2"): r"such as \[a, b\]",
        ("digits", "--grid", "train.lr=[1,", "2]"): "with no spaces or in quotes",
        ("digits", "--grid", "train.lr=[1]", "--grid", "train.lr=[2]"): "a key twice",
        ("digits", tmp_path / "digits.yaml"): "would both be digits/seed0",
    }.items():
        with pytest.raises(UserError, match=message):
            runs_of(*argv)
