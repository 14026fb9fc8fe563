"""Pretrained weights are loaded whole or refused, and bring their own normalisation."""

import json

import pytest
import timm
import torch
from safetensors.torch import save_file

from onward.errors import UserError
from onward.loading.recipes import load_recipe, override, write_recipe
from onward.models import vit
from onward.models.backbones import build_backbone

CIFAR_STD = 0.2675, 0.2565, 0.2761
HALVES = 0.5, 0.5, 0.5
VIT = {"model.backbone": "timm:test_vit.r160_in1k", "model.pretrained": True}


def built(way, folder, tensors):
    save_file(tensors, file := str(folder / "model.safetensors"))
    (folder / "config.json").write_text(
        json.dumps({"architecture": "resnet10t", "pretrained_cfg": {"classifier": "fc"}})
    )
    model = {
        "overlay": {"pretrained": True, "arguments": {"pretrained_cfg_overlay": {"file": file}}},
        "checkpoint": {"arguments": {"checkpoint_path": file}},
        "folder": {"backbone": f"timm:local-dir:{folder}", "pretrained": True},
    }[way]
    return build_backbone(load_recipe("c100_sl", {"model": {"backbone": "timm:resnet10t"} | model}))


@pytest.mark.parametrize("way", ["overlay", "checkpoint", "folder"])
def test_weights_fit_or_are_refused(tmp_path, way):
    tensors = timm.create_model("resnet10t", num_classes=7).state_dict()
    assert torch.equal(built(way, tmp_path, tensors).network.layer4[0].conv1.weight, tensors["layer4.0.conv1.weight"])
    for wrong, message in (
        ({"elsewhere.weight": torch.ones(3)}, "they lack"),
        (
            {k: v for k, v in tensors.items() if k != "bn1.running_var"},
            "lack 1 of its tensors, such as bn1.running_var",
        ),
        (tensors | {"bn1.weight": torch.ones(3)}, "size mismatch for bn1.weight"),
        (tensors | {"layer1.1.conv1.weight": torch.ones(3)}, "a deeper network"),
    ):
        with pytest.raises(UserError, match=f"(?s)pretrained weights .*{message}"):
            built(way, tmp_path, wrong)


def statistics(*arguments):
    data = load_recipe(*arguments).data
    return data.mean, data.std


def test_inherited_statistics_give_way_to_the_weights_own():
    assert statistics("c100_il", VIT) == (HALVES, HALVES)
    assert statistics("c100_il", VIT | {"model.pretrained": False})[1] == CIFAR_STD
    overlay = {"model.arguments.pretrained_cfg_overlay.mean": [0.1] * 3}
    assert statistics("c100_il", VIT | overlay) == ((0.1,) * 3, HALVES)


def test_the_users_statistics_stay():
    assert statistics("c100_il", VIT | {"data.std": CIFAR_STD}) == (HALVES, CIFAR_STD)
    assert statistics({"extends": "c100_il", "data.mean": [0.1] * 3}, VIT) == ((0.1,) * 3, HALVES)


def test_a_saved_recipe_keeps_its_statistics_while_it_keeps_its_weights(tmp_path):
    write_recipe(saved := tmp_path / "recipe.yaml", override(load_recipe("c100_il"), VIT))
    assert statistics(saved)[1] == statistics(saved, ["model.pretrained=false"])[1] == CIFAR_STD
    assert statistics(saved, VIT | {"model.backbone": "timm:test_vit2.r160_in1k"})[1] == HALVES
    assert override(load_recipe("c100_il", VIT), {"model.pretrained": False}).data.std == HALVES


@pytest.mark.parametrize("weights", ["", "model.safetensors", "tasks/01.safetensors"])
def test_weights_from_a_run_bring_its_statistics(tmp_path, weights):
    write_recipe(tmp_path / "recipe.yaml", load_recipe("c100_il"))
    assert statistics("digits", {"model.weights": tmp_path / weights})[1] == CIFAR_STD


def test_attention_in_parts_is_as_close_to_fp32_as_the_fused_kernel_is(monkeypatch):
    monkeypatch.setattr(vit, "has_matrix_unit", lambda: False)
    inputs = torch.randn(3, 2, 4, 50, 64, generator=torch.Generator().manual_seed(0))
    exact, fused = (torch.nn.functional.scaled_dot_product_attention(*one) for one in (inputs, inputs.bfloat16()))
    assert (vit.attention(*inputs.bfloat16(), 0) - exact).norm() < 2 * (fused - exact).norm()
