"""The manual's commands and links. The first steps run in full; the other commands would take GPU hours."""

import argparse
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import tiny
from onward.loading.recipes import load_recipe
from onward.tools.cli import main
from onward.tools.sweep import parse as parse_sweep
from onward.tools.sweep.grid import read_runs

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
FIRST_STEPS = ROOT / "docs" / "getting-started.md"
USERS_FILES = {"pets.yaml", "my.yaml", "study.yaml", "studies/podnet/best.yaml"}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    """The arguments of each call of `onward`, under any launcher."""
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        line = re.sub(r"^(accelerate|torchrun|sbatch) .*(onward\.run|engine/run\.py|slurm\.sbatch)", "onward run", line)
        if line.startswith("onward "):
            yield shlex.split(line.partition(" > ")[0], comments=True)[1:]


def test_first_steps_run_as_they_stand(tmp_path):
    tiny.write_images(tmp_path / "pets", classes=3)
    (tmp_path / "pets.yaml").write_text(*blocks(FIRST_STEPS, "yaml"))
    for arguments in commands(FIRST_STEPS):
        command = [Path(sys.executable).with_name("onward"), *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    assert (tmp_path / "pets-views.png").exists()
    assert len((tmp_path / "report" / "runs.csv").read_text().splitlines()) == 1 + 3 * 2
    assert len(json.loads((tmp_path / "model" / "model.json").read_text())["class_names"]) == 3


class Parsed(Exception):
    pass


def parsed(arguments):
    """What the command's own parser makes of them."""

    def stopping(parse):
        def parse_and_stop(parser, argv):
            args = parse(parser, argv)
            if not hasattr(args, "command"):
                raise Parsed(args)
            return args

        return parse_and_stop

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Parsed) as stopped:
        for name in "parse_args", "parse_intermixed_args":
            patch.setattr(argparse.ArgumentParser, name, stopping(getattr(argparse.ArgumentParser, name)))
        main(arguments)
    return stopped.value.args[0]


@pytest.mark.parametrize("arguments", [arguments for page in PAGES for arguments in commands(page)], ids=" ".join)
def test_command_is_understood_and_its_recipes_resolve(arguments, monkeypatch):
    monkeypatch.chdir(ROOT)
    arguments = ["digits" if word in USERS_FILES else word for word in arguments]
    args = parsed(arguments)
    if arguments[0] == "sweep":
        args = parse_sweep(arguments[1:])
        assert read_runs(args.names, args.overrides, args.grid, args.seeds, args.out)[1]
    elif getattr(args, "recipe", None):
        assert load_recipe(args.recipe, args.overrides).out


@pytest.mark.parametrize("name", ["kernels", "views"])
def test_library_example_runs(name):
    exec(blocks(ROOT / "docs" / f"{name}.md", "python")[0], {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], file
