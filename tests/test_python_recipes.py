"""Recipes as dicts, classes as objects, and the digest of a user's code."""

import ast
import hashlib
import json
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest

import onward
import tiny
from onward.errors import UserError
from onward.loading import live_classes
from onward.loading.classes import method_class
from onward.loading.recipes import load_recipe, present_code, write_recipe
from onward.methods import Baseline
from onward.runtime.signals import Stopped
from onward.tools.cli import main

CELL = """
import torch
from torch import nn
from onward.methods import Baseline
from onward.recipe import MethodOptions

SCALE, SETTINGS, calls = 2, {"power": 1}, []

def scaled(loss):
    return SCALE * loss ** SETTINGS["power"]

class Parent(Baseline):
    shift = 0.5

class Mine(Parent):
    class Options(MethodOptions):
        weight: float = 1.5

    def classification(self, student, labels):
        return self.options.weight * scaled(super().classification(student, labels)) + self.shift

    @torch.no_grad()
    def begin(self, task):
        calls.append(task.index + 7)
        super().begin(task)

class Net(nn.Sequential):
    def __init__(self, options):
        super().__init__(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
"""


@pytest.fixture
def notebook(monkeypatch):
    """Starts a fresh `__main__` that has no file, and runs a cell in it."""

    def start(cell=CELL):
        monkeypatch.setitem(sys.modules, "__main__", module := ModuleType("__main__"))
        monkeypatch.setattr(live_classes, "given", {})
        exec(cell, vars(module))
        return module

    return start


def test_a_dict_is_a_recipe():
    keys = {"extends": ["digits"], "train": {"epochs": np.int64(3)}, "model.width": 8, "data": {"root": Path("pets")}}
    recipe = load_recipe(keys, {"seed": 1})
    assert "extends" in keys and recipe.out.startswith("runs/recipe-")
    typed = load_recipe("digits", ["train.epochs=3", "model.width=8", "data.root=pets", "seed=1", f"out={recipe.out}"])
    assert recipe.model_dump() == typed.model_dump()


def test_a_notebooks_classes_resume_export_and_evaluate(notebook, train, tmp_path, monkeypatch):
    first = notebook()
    keys = {"method.name": first.Mine, "method.weight": 0.5, "model.backbone": first.Net, "scenario.tasks": 2}
    train("c100_replay", keys, "unbroken")
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        tiny.signal_at_step(patch, 4)
        train("c100_replay", keys)
    notebook()
    saved = load_recipe(tmp_path / "run/recipe.yaml")
    assert (saved.method.name, saved.model.backbone) == ("__main__:Mine", "__main__:Net")
    onward.train(tmp_path / "run/recipe.yaml")
    assert present_code(saved) == saved.code_digest
    assert tiny.distance(tiny.weights(tmp_path / "run"), tiny.weights(tmp_path / "unbroken")) == 0
    main(["eval", str(tmp_path / "run")])
    main(["export", str(tmp_path / "run"), "--out", str(tmp_path / "model")])
    assert len(json.loads((tmp_path / "model/model.json").read_text())["class_names"]) == 4


def test_another_process_is_told_what_it_lacks(notebook, tmp_path):
    write_recipe(saved := tmp_path / "recipe.yaml", load_recipe("c100_replay", {"method.name": notebook().Mine}))
    saved.write_text(saved.read_text().replace(":Mine", ":Absent"))
    with pytest.raises(UserError, match="__main__:Absent was defined in a notebook, a script or a function"):
        load_recipe(saved)


@pytest.mark.parametrize(
    ("old", "new", "is_edit"),
    [
        ("class Mine(Parent):", '# a remark\n\nclass Mine(Parent):\n    """Words."""', False),
        ("class Net", "unrelated = 1\nclass Other", False),
        ("+ self.shift", "- self.shift", True),
        ("shift = 0.5", "shift = 0.6", True),
        ("= 1.5", "= 2.5", True),
        ("= 2, {", "= 3, {", True),
        ('"power": 1', '"power": 2', True),
        ("SCALE * loss", "SCALE + loss", True),
        ("index + 7", "index + 8", True),
    ],
)
def test_a_classs_digest_follows_its_code(notebook, old, new, is_edit):
    cells = CELL, CELL.replace(old, new)
    before, after = (load_recipe({"extends": "c100_replay", "method.name": notebook(cell).Mine}) for cell in cells)
    assert (before.code_digest != after.code_digest) == is_edit


def test_a_cell_that_runs_again_replaces_its_class(notebook):
    module = notebook()
    recipe = load_recipe("c100_replay", {"method.name": module.Mine})
    exec(CELL.replace("0.5", "0.6"), vars(module))
    assert method_class(recipe.method.name).shift == 0.6 and present_code(recipe) != recipe.code_digest


def test_a_functions_class_is_told_apart_by_its_variables():
    def made(weight):
        class Weighted(Baseline):
            def betas(self, task):
                return weight, 1

        return Weighted

    one, same, other = (load_recipe("c100_replay", {"method": {"name": made(weight)}}) for weight in (1, 1, 2))
    assert one.method.name.endswith("made.<locals>.Weighted") and one.out == same.out != other.out


def test_an_importable_class_is_its_import_path():
    assert load_recipe("c100_il", {"method.name": Baseline}).method.name == f"{Baseline.__module__}:Baseline"


def plug_in(folder, weight):
    (folder / "lab_parts").mkdir(parents=True, exist_ok=True)
    (folder / "lab_parts/__init__.py").write_text("from .numbers import WEIGHT")
    (folder / "lab_parts/numbers.py").write_text(f"WEIGHT = {weight}")
    (folder / "mine.py").write_text(
        "import lab_parts\nfrom onward.methods import Baseline\nclass Mine(Baseline):\n    weight = lab_parts.WEIGHT"
    )
    recipe = load_recipe("c100_replay", {"method.name": f"{folder}/mine.py:Mine"})
    return recipe.code_digest, method_class(recipe.method.name).weight


def test_imported_neighbours_count_and_are_the_code_that_runs(tmp_path):
    found = [plug_in(tmp_path / folder, weight) for folder, weight in (("a", 1), ("a", 2), ("b", 3), ("a", "1 # same"))]
    digests, weights = zip(*found, strict=True)
    assert weights == (1, 2, 3, 1) and len(set(digests)) == 3 and digests[0] == digests[3]


def test_a_digest_of_format_1_holds_until_the_file_itself_is_edited(tmp_path):
    plug_in(tmp_path, 1)
    file = tmp_path / "mine.py"
    old = f"sha-{hashlib.sha256(ast.unparse(ast.parse(file.read_text())).encode()).hexdigest()[:8]}"
    recipe = load_recipe("c100_replay", {"method.name": f"{file}:Mine", "code_digest": old})
    assert present_code(recipe) == old
    file.write_text(file.read_text() + " + 1")
    assert present_code(recipe) != old


def test_a_file_without_such_imports_has_the_digest_of_its_own_code():
    examples = Path(__file__).parents[1] / "examples"
    code = ast.unparse(ast.parse((examples / "derpp.py").read_text()))
    assert load_recipe(examples / "derpp.yaml").code_digest == f"sha-{hashlib.sha256(code.encode()).hexdigest()[:8]}"


def test_a_library_that_is_installed_beside_the_file_does_not_count(tmp_path):
    (tmp_path / "lab_parts-1.dist-info").mkdir()
    (tmp_path / "lab_parts-1.dist-info/RECORD").write_text("lab_parts/__init__.py,,\nlab_parts/numbers.py,,")
    assert plug_in(tmp_path, 1)[0] == plug_in(tmp_path, 2)[0]
