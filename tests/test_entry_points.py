"""The commands that the README gives."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import onward
import tiny
from onward.tools.cli import main

BIN, ROOT = Path(sys.executable).parent, Path(__file__).parents[1]
LAUNCH = [BIN / "accelerate", "launch", "--num_processes", "1"]


@pytest.mark.parametrize(
    "command", [[BIN / "onward", "run"], [*LAUNCH, ROOT / "engine" / "run.py"], [*LAUNCH, "-m", "onward.run"]]
)
def test_every_entry_point_gives_the_run_that_python_does(command, image_root, tmp_path, train):
    expected = train("c100_bsce", out="python")
    keys = tiny.arguments(tiny.overrides("c100_bsce", image_root, "run"))
    done = subprocess.run(
        [*command, ROOT / "recipes" / "c100_bsce.yaml", *keys], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "images/s" in done.stderr and "Task 3/3, 6 classes: classifier" in done.stdout
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["accuracy"] == expected["accuracy"]
    assert tiny.distance(tiny.weights(tmp_path / "run"), tiny.weights(tmp_path / "python")) < 1e-4


def test_the_demo_learns(tmp_path):
    assert onward.train("digits", {"out": tmp_path, "train.epochs": 6})["aia"] > 85


def test_imagenet_recipe_trains_at_224_px_from_shards_of_real_photos(shared, tmp_path):
    main(["convert", str(shared / "data" / "photos"), str(tmp_path / "shards")])
    size = "data.classes=null scenario.order=3 scenario.base=2 scenario.increment=1 scenario.tasks=2 model.width=4"
    short = "train.epochs=1 train.batch_size=16 memory.per_class=3 method.balance_epochs=1"
    main(
        [
            "run",
            "in100_podnet_ours",
            f"data.root={tmp_path / 'shards'}",
            f"out={tmp_path / 'run'}",
            *f"{size} {short}".split(),
        ]
    )
    assert [row["phase"] for row in tiny.metrics(tmp_path / "run")] == ["train", "train", "balance"]


def test_no_command_lists_the_commands(capsys):
    with pytest.raises(SystemExit, match="2"):
        main([])
    assert "turn runs into a table" in capsys.readouterr().err


def test_help_loads_nothing_heavy():
    script = "import sys, onward.tools.cli; assert not {'torch', 'numpy', 'pydantic'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_no_engine_module_shadows_another_when_run_py_is_a_script():
    names = {path.stem for path in (ROOT / "engine").iterdir()}
    assert not names & {*sys.stdlib_module_names, "datasets", "kernels", "evaluate"}
