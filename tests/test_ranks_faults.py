"""What cannot be right on several ranks is refused, once, and no rank is left waiting."""

import json
import os
import signal

import pytest
from launching import launched, started
from safetensors.torch import load_file, save_file

import onward.run
import tiny
from onward import ranks
from onward.storage.checkpoint import Checkpoints
from onward.storage.models import whole_weights
from onward.training.step import Step

NAME = "c100_finetune"


def command(root, out, more=None, on_rank_1=None, variables=None):
    os.environ.update(variables or {})
    more = (more or {}) | (on_rank_1 if on_rank_1 and os.environ["RANK"] == "1" else {})
    onward.run.main([NAME, *tiny.arguments(tiny.overrides(NAME, root, out, more))])


def assert_told_once(outputs, message):
    output = "".join(outputs)
    assert output.count(message) == output.count("onward: ") == 1, output
    assert "Traceback" not in output


@pytest.mark.parametrize(
    ("engine", "more", "on_rank_1", "variables", "message"),
    [
        ("ddp", {"train.epoks": 1}, {}, {}, "train.epoks"),
        ("ddp", {"train.batch_size": 7}, {}, {}, "does not divide among 2 ranks"),
        ("ddp", {"train.batch_size": 2, "train.batch_norm": "per_rank"}, {}, {}, "two images on each rank"),
        ("ddp", {"seed": 1}, {"seed": 2}, {}, "another recipe than rank 1 (seed is 1 there and 2 here)"),
        ("zero0", {}, {}, {}, "--zero_stage 1, 2 or 3"),
        ("zero2", {"train.precision": "fp16"}, {}, {}, "without loss scaling"),
        ("zero2", {}, {}, {"ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE": "cpu"}, "without offloading"),
    ],
)
def test_mistake_is_told_once_before_training(image_root, tmp_path, engine, more, on_rank_1, variables, message):
    out = tmp_path / "run"
    assert_told_once(
        launched(tmp_path, engine, 2, command, image_root, out, more, on_rank_1, variables, status=2), message
    )
    assert not out.exists()


def test_nodes_with_different_data_are_refused(image_root, tmp_path):
    other = {"data.root": tiny.write_images(tmp_path / "images", seed=1)}
    outputs = launched(tmp_path, "ddp", 2, command, image_root, tmp_path / "run", {}, other, status=2)
    assert_told_once(outputs, "other data than rank 1")


def test_mistake_on_one_rank_is_told_and_ends_the_others(image_root, tmp_path):
    with started(tmp_path, "ddp", 2, command, image_root, tmp_path / "run", {}, {"data.root": "absent"}) as launch:
        assert launch.wait() == [1, 2]
    assert_told_once(launch.outputs()[1:], "onward: ")


def test_process_that_has_joined_no_others_is_refused(image_root, tmp_path):
    variables = {"WORLD_SIZE": "2", "ACCELERATE_USE_DEEPSPEED": "true"}
    outputs = launched(tmp_path, "ddp", 1, command, image_root, tmp_path / "run", {}, {}, variables, status=2)
    assert_told_once(outputs, "a copy of its own")


def test_divergence_stops_all_ranks(image_root, tmp_path):
    outputs = launched(tmp_path, "ddp", 2, command, image_root, tmp_path / "run", {"train.lr": 1e30}, status=2)
    assert_told_once(outputs, "training diverged")


def with_a_file_for_checkpoints(root, out):
    load = Checkpoints.load
    Checkpoints.load = lambda self: (load(self), self.folder.touch())[0]
    command(root, out, {"train.checkpoint_minutes": 0})


def test_failed_write_stops_all_ranks(image_root, tmp_path):
    outputs = launched(tmp_path, "ddp", 2, with_a_file_for_checkpoints, image_root, tmp_path / "run", status=2)
    assert_told_once(outputs, "cannot write")


def with_rank_1_dying(root, out):
    if os.environ["RANK"] == "1":
        Step.update = lambda *_: signal.raise_signal(signal.SIGKILL)
    command(root, out)


def test_ranks_exit_when_one_dies(image_root, tmp_path):
    with started(tmp_path, "ddp", 2, with_rank_1_dying, image_root, tmp_path / "run") as launch:
        first, second = launch.wait()
    assert first not in (None, 0) and second == -signal.SIGKILL


def train_each_way(root, folder):
    for kind in "global", "per_rank":
        run = tiny.experiment(NAME, root, {"train.batch_norm": kind, "scenario.tasks": 1})
        list(run.run(Checkpoints()))
        weights = {name: tensor.contiguous() for name, tensor in whole_weights(run.method).items()}
        save_file(weights, folder / f"{kind}{ranks.index()}")
    tiny.signal_at_step(pytest.MonkeyPatch(), 1)
    command(root, folder / "run", {"train.batch_norm": "per_rank"})


def test_per_rank_batch_norm_is_another_experiment_with_one_model(image_root, tmp_path, train):
    launched(tmp_path, "ddp", 2, train_each_way, image_root, tmp_path, status=128 + signal.SIGTERM)
    assert tiny.distance(load_file(tmp_path / "per_rank1"), load_file(tmp_path / "per_rank0")) == 0
    assert tiny.distance(load_file(tmp_path / "global0"), load_file(tmp_path / "per_rank0")) > 1e-2
    with pytest.raises(onward.errors.UserError, match="go on with 2"):
        train(NAME, {"train.batch_norm": "per_rank"})


def with_deepspeed_config(root, out, config):
    del os.environ["ACCELERATE_DEEPSPEED_ZERO_STAGE"]
    command(root, out, {"scenario.tasks": 1}, variables={"ACCELERATE_DEEPSPEED_CONFIG_FILE": str(config)})


def test_deepspeed_config_cannot_change_the_experiment(image_root, tmp_path, train):
    config = {"zero_optimization": {"stage": 2}, "gradient_clipping": 0.01, "gradient_accumulation_steps": 4}
    (tmp_path / "config.json").write_text(json.dumps(config | {"bf16": {"enabled": True}}))
    launched(tmp_path, "zero2", 1, with_deepspeed_config, image_root, tmp_path / "zero", tmp_path / "config.json")
    train(NAME, {"scenario.tasks": 1})
    assert tiny.distance(tiny.weights(tmp_path / "zero"), tiny.weights(tmp_path / "run")) < 1e-3
