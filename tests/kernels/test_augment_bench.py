"""The benchmark runs, and its baseline does the same job as the kernels."""

import dataclasses
import json

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats

from onward.errors import UserError
from onward.kernels.augment import View, draw, render
from onward.tools.bench import augment


@pytest.mark.parametrize(
    "view",
    [
        dataclasses.replace(augment.STRONG, blur=0.5, blur_window=5, solarize=0.2, interpolation="bicubic"),
        View(crop="pad", center_fraction=0.8, flip=0.3, jitter=1.0, brightness=0.3),
    ],
)
def test_the_stock_pipeline_gives_the_same_distribution_of_views(view):
    torch.manual_seed(0)
    count, size = 600, 16
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (4, 5, 3), dtype=np.uint8)).resize((40, 32))
    pipeline = augment.torchvision_pipeline(view, augment.MEAN, augment.STD, size)
    theirs = torch.stack([pipeline(image) for _ in range(count)])
    table = draw([view], np.tile((32, 40), (count, 1)), np.arange(count), (0,), size)
    pool, rows = augment.pack([image], "cpu"), torch.zeros(count, dtype=torch.int64)
    ours = render(pool, rows, table, [view], size=size, mean=augment.MEAN, std=augment.STD, dtype=torch.float32)

    def measures(views):
        left_to_right = views[..., :8].mean((1, 2, 3)) - views[..., 8:].mean((1, 2, 3))
        return views.mean((1, 2, 3)), views.std((1, 2, 3)), views.diff().abs().mean((1, 2, 3)), left_to_right

    for pair in zip(measures(ours), measures(theirs), strict=True):
        assert stats.ks_2samp(*pair).pvalue > 1e-4


def test_the_benchmark_reports_on_a_folder_of_photos(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(augment, "CASES", [dataclasses.replace(case, cpu_batch=2) for case in augment.CASES])
    Image.new("L", (500, 300), 90).save(tmp_path / "gray.JPG")
    augment.main([str(tmp_path), "--rounds", "1", "--json", str(tmp_path / "report.json")])
    small, large, *_ = json.loads((tmp_path / "report.json").read_text())["cases"]
    assert (small["size"], large["size"]) == (32, 224)
    assert list(large["views_per_s_per_core"]) == ["onward", "torchvision", "torchvision, Pillow's blur"]
    assert f"{small['views_per_s_per_core']['onward']:,.0f}" in capsys.readouterr().out


def test_a_folder_with_no_readable_photos_is_the_users_mistake(tmp_path):
    with pytest.raises(UserError, match="No JPEG"):
        augment.main([str(tmp_path)])
    (tmp_path / "broken.png").write_text("not an image")
    with pytest.raises(UserError, match=r"broken\.png"):
        augment.main([str(tmp_path)])
