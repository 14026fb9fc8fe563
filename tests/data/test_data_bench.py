import json

import pytest

from onward.tools.bench import data
from onward.tools.cli import main


def test_the_benchmark_reports_both_conversions_and_every_loader(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(data, "CIFAR", data.Case("cifar", 32, batch=4, images=6, stand_in=(32, 32)))
    main(["bench", "data", "--cifar", str(folder), "--rounds=1", "--json", str(tmp_path / "figures.json")])
    (case,) = json.loads((tmp_path / "figures.json").read_text())["cases"]
    assert [run["images"] for run in case["conversions"]] == [6, 60]
    assert case["images_per_s"].keys() == {"DataLoader", "onward, streamed", "onward, resident"}
    assert "times the best DataLoader" in capsys.readouterr().out


def test_an_empty_knn_bank_is_the_users_mistake(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "knn", "--bank", "0"])
    assert "at least 1" in capsys.readouterr().err
