"""Whatever is given as a recipe or an override, the result is a `Recipe` or a `UserError`."""

import json
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from onward.errors import UserError
from onward.loading.differences import flatten
from onward.loading.recipes import load_recipe, write_recipe
from onward.tools.sweep.grid import read_runs


def bomb(repeat):
    levels = [f"l{n}: &l{n} " + repeat.format(", ".join([f"*l{n - 1}"] * 9)) for n in range(1, 15)]
    return "{" + ", ".join(["l0: &l0 {a: 1}", *levels]) + "}"


HOSTILE_VALUES = {
    "itself": ("&a {x: *a}", "contains itself"),
    "aliases": (bomb("[{}]"), "limit of 50,000 values"),
    "merges": (bomb("{{<<: [{}]}}"), "limit of 50,000 values"),
    "brackets": ("[" * 3000 + "]" * 3000, "limit of 20 levels"),
    "nul": ('"a\\0b"', "NUL character"),
    "digits": ("0x" + "f" * 5000, "whole number beyond the limit"),
    "size": ("a" * 1_000_001, "limit of 1,000,000 bytes"),
}


@pytest.mark.parametrize("kind", HOSTILE_VALUES)
def test_yaml_past_a_limit_is_refused_everywhere(tmp_path, kind):
    value, message = HOSTILE_VALUES[kind]
    (recipe := tmp_path / "mine.yaml").write_text(f"extends: digits\ntrain: {value}")
    (sweep := tmp_path / "study.yaml").write_text(f"recipes: [digits]\ngrid:\n  train: [{value}]")
    for read in (
        lambda: load_recipe(recipe),
        lambda: load_recipe("digits", [f"train={value}"]),
        lambda: read_runs([str(sweep)]),
        lambda: read_runs(["digits"], grid=[f"train=[{value}]"]),
    ):
        with pytest.raises(UserError, match=message):
            read()


def test_python_values_have_the_same_limits():
    loop, wide = {}, [0]
    loop["train"] = loop
    for _ in range(15):
        wide = [wide] * 9
    for keys in loop, {"scenario.order": wide}, {"a." * 3000 + "a": 1}:
        for arguments in ("digits", keys), ({"extends": "digits"} | keys,):
            with pytest.raises(UserError, match="the limit of"):
                load_recipe(*arguments)


@pytest.mark.parametrize(("levels", "parents"), [(25, "[{0}, {0}]"), (1000, "{0}")])
def test_endless_extending_is_refused(tmp_path, levels, parents):
    (tmp_path / "x0.yaml").write_text("extends: digits")
    for level in range(levels):
        (tmp_path / f"x{level + 1}.yaml").write_text("extends: " + parents.format(f"x{level}"))
    with pytest.raises(UserError, match="limit of 100 files"):
        load_recipe(tmp_path / f"x{levels}.yaml")
    assert load_recipe(tmp_path / "x3.yaml").method.name == "podnet"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.width=10000000", "above the limit of 1,024"),
        ("method.proxies=10000000", "above the limit"),
        ("framework.projector_width=1e9", "above the limit"),
        ("train.batch_size=1e9", "above the limit"),
        ("method.balance_epochs=1e9", "above the limit"),
        ("views.weak.padding=100000", "above the limit"),
        ("views.test.center_fraction=1e-9", "below the limit"),
        ("train.lr=1e300", "does not fit in fp32"),
        ("train.lr='1e300'", "does not fit in fp32"),
        ("data.std=[1,1e-300,1]", "does not fit in fp32"),
        ("train.groups=[{parameters: a, lr_factor: 1e300}]", "does not fit in fp32"),
        *[(f"{key}={'x' * 300}", "too long") for key in ("out", "data.root", "continue_from", "model.weights")],
        (f"method.name={'x' * 300}.py:Mine", "too long"),
        ("out=a\0b", "NUL character"),
    ],
    ids=lambda text: text[:30].replace("\0", ""),
)
def test_absurd_values_are_refused(override, message):
    with pytest.raises(UserError, match=message):
        load_recipe("digits", [override])


@pytest.mark.parametrize("text", ["seed:\xa01", "\xa0 seed: 1", "- \xa0a"])
def test_a_no_break_space_is_named(tmp_path, text):
    (file := tmp_path / "mine.yaml").write_text(f"extends: digits  # a:\xa0b\n{text}", encoding="utf-8")
    with pytest.raises(UserError, match="no-break space in line 2"):
        load_recipe(file)


def test_paths_are_taken_as_typed():
    recipe = load_recipe("digits", ["continue_from=1.10", "model.weights=a: b"])
    assert (recipe.continue_from, recipe.model.weights) == ("1.10", "a: b")
    assert load_recipe("digits", ["continue_from=null"]).continue_from is None


BASES = "digits", "c100_barlow", "c10_co2l", "pair_sl"
LEAVES = {key for name in BASES for key, _ in flatten(load_recipe(name).model_dump(mode="json"))}
SECTIONS = {key.rpartition(".")[0] for key in LEAVES}
keys = st.sampled_from(sorted({*LEAVES, *SECTIONS, "extends"})) | st.text(max_size=5)
words = st.sampled_from(
    ["ucir", "step", "weak", "digits", "a:b", ":", "a.py:B", ".:x", "~", "timm:", "1e400", "\ud800"]
)
scalars = (
    st.none() | st.booleans() | st.integers(0, 9) | st.floats(0, 1) | st.integers() | st.floats() | words | st.text()
)
values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=2), max_leaves=4
)
yaml_like = st.lists(st.sampled_from([*"[]{}:,&*!?|>-#'\"a1 \n", "!!set ", "!!binary ", "!!bool ", "<<", ": "])).map(
    "".join
)
seeded = settings(
    max_examples=250, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


def assert_reads_back_or_is_refused(folder, *arguments):
    recipe = None
    with suppress(UserError):
        recipe = load_recipe(*arguments)
    if recipe:
        write_recipe(folder / "resolved.yaml", recipe)
        assert load_recipe(folder / "resolved.yaml").model_dump() == recipe.model_dump()


@seeded
@given(st.sampled_from(BASES), st.dictionaries(keys, values, min_size=1, max_size=2))
def test_any_keys_give_a_recipe_or_a_message(tmp_path, base, chosen):
    (tmp_path / "mine.yaml").write_text(json.dumps({"extends": base} | chosen))
    assert_reads_back_or_is_refused(tmp_path, tmp_path / "mine.yaml")
    assert_reads_back_or_is_refused(tmp_path, base, chosen)


@seeded
@given(keys, yaml_like | st.text())
def test_any_text_gives_a_recipe_or_a_message(tmp_path, key, text):
    (tmp_path / "mine.yaml").write_text(f"extends: digits\n{key}: {text}")
    assert_reads_back_or_is_refused(tmp_path, tmp_path / "mine.yaml")
    assert_reads_back_or_is_refused(tmp_path, "digits", [f"{key}={text}"])
