"""`onward bench RECIPE` and `make gpu-check`."""

import json
import multiprocessing

import psutil
import pytest

import tiny
from onward.loading.recipes import load_recipe
from onward.tools import gpu_check
from onward.tools.bench import lanes, profiling, training, workload
from onward.tools.cli import main


def test_the_benchmark_outlives_failures_and_leaves_no_process(image_root, tmp_path, monkeypatch, capsys):
    start, short_of_memory = lanes.Lane.__init__, ["usual"]

    def start_badly(lane, entry, environment):
        start(lane, entry, environment)
        if entry.contender == "compiled":
            lane.process.kill()
        if entry.contender in short_of_memory:  # the first time only
            short_of_memory.clear()
            lane.pipe, theirs = multiprocessing.Pipe()
            theirs.send(RuntimeError("OutOfMemoryError: CUDA out of memory."))
            lane.process.kill()

    monkeypatch.setattr(lanes.Lane, "__init__", start_badly)
    before = set(psutil.Process().children(recursive=True))
    words = tiny.arguments(tiny.overrides("c100_bsce", image_root, "unused", {"model.width": 16}))
    options = ["--seconds=0", f"--profile={tmp_path}", f"--json={tmp_path / 'out.json'}"]
    with pytest.raises(SystemExit, match="1"):
        main(["bench", "c100_bsce", *words, *options])

    (result,) = json.loads((tmp_path / "out.json").read_text())["results"]
    ours, usual, tuned, compiled = result["contenders"].values()
    assert compiled["error"] == "its process died" and "images_per_s" not in compiled
    assert usual["alone"] and "error" not in usual
    assert len(ours["laps_s"]) == len(tuned["laps_s"]) == len(usual["laps_s"]) == 3
    assert tuned["onward_ratio"] == pytest.approx(ours["images_per_s"] / tuned["images_per_s"])
    calls = {kernel["name"]: kernel["calls"] for kernel in result["profile"]["kernels"]}
    assert calls["aten::conv2d"] == 2 * calls["aten::convolution_backward"] == 40  # the teacher runs too
    assert "FAILED: its process died" in capsys.readouterr().out
    left = set(psutil.Process().children(recursive=True)) - before
    assert all("resource_tracker" in " ".join(process.cmdline()) for process in left)


def test_absent_data_is_replaced_at_its_real_size(tmp_path, monkeypatch):
    monkeypatch.setenv("ONWARD_DATA", str(tmp_path))
    found = workload.describe(load_recipe("c100_simclr"))
    assert found["data"] == "synthetic (cifar100 is absent)"
    assert found["steps_in_recipe"] == 5 * 500 * (10_000 // 256)
    assert found["gflop_per_step"] / 512 == pytest.approx(4.4, rel=0.1)  # 3.3 at 32 px, and this stem pads to 34


def test_each_recipe_takes_the_overrides_that_follow_it():
    _, races = training.parse(["digits", "seed=1", "--against", "none", "c100_sl", "digits", "seed=2"])
    found = [(race.recipe, race.overrides) for race in races]
    assert found == [("digits", ["seed=1"]), ("c100_sl", []), ("digits", ["seed=2"])]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("digit", "Did you mean 'digits'"),
        ("seed=1 digits", "name a recipe before"),
        ("digits train.epoch=1", "train.epochs"),
        ("digits --against fast", "'fast' is not one of"),
        ("digits --seconds nan", "at least 0"),
        ("digits --json no/such/file.json", "a folder that exists"),
        ("c100_sl model.backbone=timm:resnet18", "no others can be timed"),
    ],
)
def test_mistakes_are_refused(line, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *line.split()])
    assert message in capsys.readouterr().err


def test_overlapping_kernels_count_once_towards_the_busy_share():
    spans = [("kernel", "a", 0, 40), ("kernel", "b", 10, 10), ("gpu_memcpy", "copy", 30, 20), ("kernel", "a", 90, 10)]
    spans.append(("gpu_user_annotation", "step", 0, 100))
    found = profiling.summarize([dict(zip(("cat", "name", "ts", "dur"), s, strict=True)) for s in spans], "cuda", 2)
    assert (found["busy_percent"], found["calls"]) == (60, 2)
    assert [(kernel["name"], kernel["calls"]) for kernel in found["kernels"]] == [("a", 1), ("copy", 0.5), ("b", 0.5)]


def test_gpu_check_goes_on_past_a_failure_and_a_hang(tmp_path, monkeypatch):
    junit = "<s><testcase name='a'/><testcase classname='m' name='b'><failure/></testcase></s>"
    scripts = {
        "tests": f"open(result, 'w').write({junit!r}); print('one broke'); exit(1)",
        "training": "import time; time.sleep(600)",
        "kernels": "open(result, 'w').write('{\"results\": [1]}')",
    }
    start = gpu_check.Check.start

    def start_script(check, name, _, result):
        return start(check, name, ["-c", f"result = {str(result)!r}; {scripts[name]}"], result)

    monkeypatch.setattr(gpu_check.Check, "start", start_script)
    monkeypatch.setattr(gpu_check, "TRAINING_BY", 0)
    with pytest.raises(SystemExit, match="1"):
        gpu_check.main(["--rehearse", f"--out={tmp_path}"])
    tests, hung, kernels = json.loads((tmp_path / "gpu-check.json").read_text())["stages"].values()
    assert (tests["status"], tests["passed"], tests["failed"]) == ("failed", 1, ["m::b"])
    assert (hung["status"], kernels["status"], kernels["results"]) == ("out of time", "passed", [1])
    assert "\none broke" in (tmp_path / "gpu-check.log").read_text()
