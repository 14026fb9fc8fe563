"""Onward installed outside the checkout, with none of its extras."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = {"engine": "", "kernels": "kernels", "recipes": "recipes", "tools": "tools"}
PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]
# A module that is None can be neither imported nor found.
HIDE_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys("ffcv cv2 deepspeed transformers optuna submitit onnx onnxscript timm".split()))
"""


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of the files as they are now, without what builds have left."""
    copy = tmp_path_factory.mktemp("source")
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / file, copy)
    for arguments in "init", "add .", "-c user.name=test -c user.email=test@example.org commit -m source":
        call("git", *arguments.split(), cwd=copy)
    return copy


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_copy_is_whole_and_runs_and_reports(source, tmp_path, origin):
    site, requirement = tmp_path / "site", f"git+{source.as_uri()}"
    if origin == "wheel":
        call(*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, source)
        requirement = next(tmp_path.glob("*.whl"))
    call(*PIP, "install", *OFFLINE, "--no-compile", "--target", site, requirement)
    for folder, package in FOLDERS.items():
        files = [path.relative_to(source / folder) for path in (source / folder).rglob("*.*")]
        assert not [file for file in files if not (site / "onward" / package / file).exists()]

    (site / "sitecustomize.py").write_text(HIDE_EXTRAS)
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert str(site) in call(sys.executable, "-c", "import onward.tools; print(onward.tools.__file__)", **outside)
    call(site / "bin" / "onward", "run", "digits", "train.epochs=1", "model.width=4", "scenario.tasks=2", **outside)
    assert "podnet + framework" in call(site / "bin" / "onward", "report", "runs", **outside)
    assert (tmp_path / "report" / "report.html").exists()
