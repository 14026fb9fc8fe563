"""`onward check` tells what a machine and a recipe would do, and trains nothing."""

import re
import subprocess
import sys
from importlib.metadata import PackageNotFoundError
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import tiny
from onward.loading.recipes import shipped_recipes
from onward.tools.check import machine, picture
from onward.tools.cli import main

DERPP = str(Path(__file__).parents[1] / "examples" / "derpp.yaml")


@pytest.fixture
def check(image_root, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(machine, "show", lambda: None)

    def printed(name, more=None):
        main(["check", name, *tiny.arguments(tiny.overrides(name, image_root, "run", more))])
        return capsys.readouterr().out

    return printed


def test_without_a_recipe_it_lists_them_and_says_how_to_get_what_is_missing(monkeypatch, capsys):
    def version(name):
        if name == "onnxscript":
            raise PackageNotFoundError(name)
        return "1.0"

    monkeypatch.setattr(machine, "version", version)
    monkeypatch.setitem(sys.modules, "ffcv", None)
    monkeypatch.delitem(sys.modules, "onward.data.shards.beton", raising=False)
    monkeypatch.setenv("CC", "absent-cc")
    monkeypatch.setenv("CXX", "absent-cc")
    main(["check"])
    out = capsys.readouterr().out
    assert re.search(r"ONNX export +no +onnxscript is missing: .*pip install '\.\[onnx\]'", out)
    assert re.search(r"FFCV +no +Shards need FFCV", out) and "libturbojpeg0-dev" in out
    assert re.search(r"Compiler +no .*absent-cc.*apt-get install", out)
    assert re.search(r"Tuning +yes +optuna 1.0", out)
    assert re.search(f"GPU +{'yes' if torch.cuda.is_available() else 'no'}", out)
    assert set(shipped_recipes()) <= set(out.split())


def test_a_recipe_is_shown_with_its_tasks(check, tmp_path):
    out = check("c100_bsce", {"scenario.base": 4, "train.first_task_length": 3, "scenario.test_per_class": 2})
    assert "first_task_length: 3" in out and "temperature: 2.0" in out
    rows = [line.split()[:7] for line in out.splitlines() if re.match(r" +\d +\d", line)]
    assert [" ".join(row) for row in rows] == ["1 4 36 8 0.0 3 5", "2 2 18 4 0.0 1 3", "3 2 18 4 0.0 1 3"]
    assert [path.name for path in tmp_path.iterdir()] == ["c100_bsce-views.png"]


def test_the_picture_holds_the_views_that_are_trained_on(check, tmp_path):
    mirror = {"views.weak.padding": 0, "views.weak.flip": 1}
    for name, count in ("c100_bsce", 4), ("c100_bsce_ours", 7):
        check(name, mirror | ({"views.strong.grayscale": 1} if "ours" in name else {}))
        sheet, pitch = np.asarray(Image.open(f"{name}-views.png")).astype(int), 128 + picture.GAP
        column = sheet[picture.MARGIN_TOP :, picture.MARGIN_LEFT :][:, :128]
        tiles = column.reshape(-1, pitch, 128, 3)[:, :128]
        assert len(tiles) == count and np.abs(tiles[1] - tiles[0][:, ::-1]).max() <= 1
    assert np.ptp(tiles[-1], axis=2).max() <= 1 < np.ptp(tiles[0], axis=2).max()


def test_the_picture_spells_accents(check, tmp_path):
    root, captions = tiny.write_images(tmp_path / "images", classes=2), []
    for name in "aé", "aü":
        for split in root.iterdir():
            min(split.iterdir()).rename(split / name)
        check("c100_bsce", {"data.root": root})
        captions.append(np.asarray(Image.open("c100_bsce-views.png"))[: picture.MARGIN_TOP])
    assert not np.array_equal(*captions)  # as they are if both letters are drawn as a box


def test_only_an_earlier_picture_is_replaced(check, tmp_path, capsys):
    check("c100_sl")
    check("c100_sl")
    Image.new("RGB", (1, 1)).save("c100_sl-views.png")
    with pytest.raises(SystemExit, match="2"):
        check("c100_sl")
    assert "--picture" in capsys.readouterr().err and Image.open("c100_sl-views.png").size == (1, 1)


def test_a_mistake_in_the_second_task_of_a_users_method_is_found(check, capsys):
    buffer = {"memory.per_class": None, "memory.total": 12}
    assert "Tried 2 phase(s)" in check(DERPP, buffer)
    with pytest.raises(SystemExit, match="2"):
        check(DERPP, buffer | {"model.gates": "se", "framework.alpha": 0.5})
    assert "has more: set framework=null" in capsys.readouterr().err


def test_help_does_not_import_torch():
    commands = "import onward.tools.check, onward.tools.export, onward.tools.keys"
    subprocess.run([sys.executable, "-c", f"import sys; {commands}; assert 'torch' not in sys.modules"], check=True)


@pytest.mark.parametrize(("major", "minor", "usable"), [(7, 0, False), (8, 9, True), (11, 0, False), (13, 0, True)])
def test_a_card_needs_kernels_in_this_torch(monkeypatch, major, minor, usable):
    card = SimpleNamespace(name="card", total_memory=16e9, major=major, minor=minor)
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda index: card)
    monkeypatch.setattr("torch.cuda.get_arch_list", lambda: ["sm_75", "sm_86", "sm_100", "sm_120", "compute_120"])
    assert machine.gpu().usable == usable
