import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import tiny
from onward.errors import UserError
from onward.evaluation import knn as knn_module
from onward.evaluation import representation
from onward.evaluation.geometry import centred, collapse, linear_cka, spectrum
from onward.evaluation.knn import FIXED, PROBES, knn
from onward.storage import checkpoint, models
from onward.tools.cli import main
from onward.workflows.evaluate import evaluate, open_run


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("in_blocks", [False, True])
def test_all_42_probes_match_the_official_code(golden, monkeypatch, device, in_blocks):
    if in_blocks:
        monkeypatch.setitem(knn_module.SIMILARITIES_PER_BLOCK, device, 1)
    bank, bank_labels, queries, labels = (
        torch.tensor(golden[f"knn/{name}"], device=device)
        for name in ("bank", "bank_labels", "queries", "query_labels")
    )
    accuracy = 100 * (knn(bank, bank_labels, queries) == labels).double().mean(1)
    table = [(probe.k, probe.temperature or 0, one) for probe, one in zip(PROBES, accuracy.tolist(), strict=True)]
    np.testing.assert_allclose(table, golden["knn/k_temperature_top1"])
    assert PROBES[FIXED] == (20, 0.07)


def test_a_bank_smaller_than_k_and_a_zero_vector_still_vote():
    bank = torch.tensor([[1.0, 0], [0, 1], [0, 0]])
    assert knn(bank, torch.tensor([0, 1, 2]), bank[:2]).tolist() == [[0, 1]] * 42


def test_linear_cka_equals_the_gram_form_and_ignores_rotation_and_scale():
    x, y = torch.randn(2, 30, 6, generator=torch.Generator().manual_seed(0), dtype=torch.double)
    centre = torch.eye(30, dtype=torch.double) - 1 / 30
    a, b = centre @ x @ x.T @ centre, centre @ y @ y.T @ centre
    assert linear_cka(centred(x), centred(y)) == pytest.approx(float((a * b).sum() / (a.norm() * b.norm())))
    assert linear_cka(centred(x), centred(3 * x @ torch.linalg.qr(y[:6]).Q + 1)) == pytest.approx(1)


def test_spectrum():
    axes = torch.diag(torch.tensor([1.0, 10, 3, 0.1]))
    result = spectrum(torch.cat([axes, -axes]))
    assert result["eigenvalues"] == pytest.approx(np.array([100, 9, 1, 0.01]) * 2 / 7, rel=1e-4)
    assert result["holding_95_percent"] == 2


def test_class_incremental_summary_follows_from_the_predictions(train, tmp_path):
    summary = train("c100_podnet", {"scenario.base": 4})
    table = pq.read_table(tmp_path / "run" / "predictions.parquet")
    task, label = table["task"].to_numpy(), table["label"].to_numpy()
    assert np.bincount(task).tolist() == [20, 30, 40]
    for name, figures in ("classifier", summary), ("nme", summary["nme"]):
        correct = 100.0 * (table[name].to_numpy() == label)
        assert figures["accuracy"] == pytest.approx([correct[task == t].mean() for t in range(3)])
        assert (figures["aia"], figures["last"]) == pytest.approx(
            (np.mean(figures["accuracy"]), figures["accuracy"][2])
        )
    correct = 100.0 * (table["classifier"].to_numpy() == label)
    assert summary["aa_old"] == pytest.approx(np.mean([correct[(task == t) & (label < 4)].mean() for t in (1, 2)]))
    assert summary["aa_new"] == pytest.approx(
        np.mean([correct[(task == t) & (label >= 2 + 2 * t)].mean() for t in (1, 2)])
    )
    assert (table["classifier"].to_numpy() < 4 + 2 * task).all()


def test_icarl_reports_nme(train):
    assert train("c100_icarl")["accuracy_of"] == "nme"


def test_evaluation_leaves_the_model_untouched(train, tmp_path, image_root):
    train("c100_slmlp", {"train.epochs": 2}, "plain")
    keys = {
        "online_every": 1,
        "linear_probe": {"epochs": 20, "batch_size": 8, "lr": 0.1},
        "transfer": [str(image_root)],
    }
    summary = train("c100_slmlp", {"train.epochs": 2, "evaluation": keys}, "probed")
    assert tiny.distance(tiny.weights(tmp_path / "probed"), tiny.weights(tmp_path / "plain")) == 0
    assert [row["online_knn"] for row in tiny.metrics(tmp_path / "probed")][1::2] == summary["accuracy"]
    last = summary["tasks"][-1]
    assert last["linear_probe"][0] > 100 / 6
    assert len(last["transfer"][str(image_root)]["probes"]) == 42


def test_summary_has_the_fixed_probe_and_the_best_beside_it(train):
    summary = train("c100_sl")
    probes = [task["probes"]["by_data_set"][0] for task in summary["tasks"]]
    assert summary["accuracy"] == [one["k=20 cosine T=0.07"] for one in probes]
    assert summary["best_knn"]["accuracy"] == [max(one.values()) for one in probes]
    assert np.shape(summary["accuracy_matrix"]) == (3, 3)
    assert summary["forgetting"] == summary["accuracy_matrix"][0][0] - summary["accuracy_matrix"][2][0]
    assert [len(task["cka"]) for task in summary["tasks"]] == [0, 1, 2]
    assert summary["tasks"][0]["nmc"]["old_means"] == summary["tasks"][0]["nmc"]["new_means"]


def test_eval_repeats_the_runs_own_figures_and_compares_with_a_run_without_the_first_task(train, tmp_path):
    summary, skipped = train("c100_sl"), train("c100_sl", {"scenario.skip": 1}, "skipped")
    main(["eval", str(tmp_path / "run"), "--without-first", str(tmp_path / "skipped")])
    result = json.loads((tmp_path / "run" / "evaluation.json").read_text())
    for key in "probes", "nmc", "cka", "spectrum":
        assert [task[key] for task in result["tasks"]] == [task[key] for task in summary["tasks"]]
    assert result["forward_transfer"] == summary["accuracy_matrix"][1][1] - skipped["accuracy_matrix"][0][1]
    assert result["task_exclusion_difference"] == summary["accuracy_matrix"][1][0] - skipped["accuracy_matrix"][0][0]
    with pytest.raises(UserError, match=r"scenario\.skip=1 alone"):
        evaluate(tmp_path / "run", without_first=tmp_path / "run")
    train("c100_sl", {"scenario.skip": 1, "data.root": tiny.write_images(tmp_path / "images", 7, seed=1)}, "other")
    with pytest.raises(UserError, match="alone, but its data differs"):
        evaluate(tmp_path / "run", without_first=tmp_path / "other")


def test_eval_probes_only_the_first_model_of_the_run_without_the_first_task(train, tmp_path, monkeypatch):
    train("c100_sl")
    train("c100_sl", {"scenario.skip": 1}, "skipped")
    loaded, read = [], models.read_model_file
    monkeypatch.setattr(models, "read_model_file", lambda path: loaded.append(path) or read(path))
    evaluate(tmp_path / "run", without_first=tmp_path / "skipped")
    assert [path.stem for path in loaded if "skipped" in path.parts] == ["01"]
    assert [path.stem for path in loaded if "run" in path.parts] == ["01", "02", "03"]
    with pytest.raises(UserError, match=r"scenario\.skip is 0 there and 1 here"):
        evaluate(tmp_path / "skipped", without_first=tmp_path / "run")


def test_eval_lets_only_the_probes_keys_change(train, tmp_path):
    train("c100_sl", {"scenario.tasks": 1})
    allowed = ["evaluation.linear_probe={}", "views.probe.flip=0", "train.precision=bf16", "train.compile=false"]
    assert open_run(tmp_path / "run", allowed)[1].views["probe"].flip == 0
    for key, message in {"views.first.flip=0": "trained otherwise", "evaluation.online_every=2": "onward run"}.items():
        with pytest.raises(UserError, match=message):
            open_run(tmp_path / "run", [key])


def test_eval_opens_a_run_with_a_backbone_of_the_users(train, tmp_path):
    source = tmp_path / "pooled.py"
    source.write_text(
        "from torch import nn\n"
        "class Pooled(nn.Sequential):\n"
        "    def __init__(self, options):\n"
        "        super().__init__(nn.Conv2d(3, 6, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())\n"
    )
    summary = train("c100_sl", {"model.backbone": f"{source}:Pooled", "scenario.tasks": 2})
    assert evaluate(tmp_path / "run")["accuracy"] == summary["accuracy"]


def test_eval_opens_a_class_incremental_run_and_refuses_to_change_it(train, tmp_path):
    train("c100_bsce_ours")
    assert len(evaluate(tmp_path / "run")["accuracy"]) == 3
    with pytest.raises(UserError, match=r"model\.width is 4 there and 8 here"):
        evaluate(tmp_path / "run", ["model.width=8"])
    with pytest.raises(UserError, match="not the data"):
        evaluate(tmp_path / "run", {"data.root": tiny.write_images(tmp_path / "other", seed=1)})
    with pytest.raises(UserError, match="not a run folder"):
        evaluate(tmp_path)


def test_bench_knn(capsys):
    main(["bench", "knn", "--bank", "300", "--queries", "20", "--width", "8"])
    assert "300 x 20 x 8" in capsys.readouterr().out


def test_eval_needs_no_pretrained_weights(train, tmp_path):
    timm, file = pytest.importorskip("timm"), tmp_path / "pretrained.pt"
    torch.save(timm.create_model("test_resnet").state_dict(), file)
    keys = {"model.backbone": "timm:test_resnet", "model.pretrained": True, "scenario.tasks": 1}
    summary = train("c100_slmlp", keys | {"model.arguments.pretrained_cfg_overlay.file": file})
    file.unlink()
    assert evaluate(tmp_path / "run")["accuracy"] == summary["accuracy"]


def test_one_search_gives_each_task_what_a_search_of_its_own_does():
    generator = torch.Generator().manual_seed(0)
    bank, queries = torch.randn(700, 6, generator=generator), torch.randn(300, 6, generator=generator)
    labels = torch.randint(7, (700,), generator=generator)
    banks, asked = torch.randperm(700, generator=generator).split([3, 150, 547]), torch.arange(300).view(100, 3).T
    whole, aware = knn(bank, labels, queries, [*zip(banks, asked, strict=True)])
    assert torch.equal(whole, knn(bank, labels, queries))
    for rows, own in zip(banks, asked, strict=True):
        assert torch.equal(aware[:, own], knn(bank[rows], labels[rows], queries[own]))


def test_the_probes_of_each_task_stand_in_a_table(train, tmp_path):
    summary = train("c100_sl")
    main(["eval", str(tmp_path / "run")])
    table = pq.read_table(tmp_path / "run/probes.parquet")
    assert table == pq.read_table(tmp_path / "run/evaluation-probes.parquet") and table.num_columns == 2 + 42
    assert table["k=20 cosine T=0.07"].to_pylist() == np.ravel(summary["accuracy_matrix"]).tolist()
    assert (table["task"].to_pylist()[2:4], table["tested_task"].to_pylist()[2:4]) == ([0, 1], [2, 0])


def test_checkpoints_write_each_models_test_features_once_and_notice_their_loss(train, tmp_path, monkeypatch):
    written, write = [], checkpoint.write_whole
    monkeypatch.setattr(
        checkpoint, "write_whole", lambda path, content: written.append(path.name) or write(path, content)
    )
    tiny.stopped_at(5, lambda: train("c100_sl"))
    kept = sorted(name for name in written if name.startswith("kept"))
    assert kept == ["kept-centred_0.tensor", "kept-centred_1.tensor", "kept-class_means.tensor"]
    away = (tmp_path / "run/checkpoints" / kept[1]).rename(tmp_path / kept[1])
    with pytest.raises(UserError, match=r"centred_1\.tensor is missing"):
        train("c100_sl")
    away.rename(tmp_path / "run/checkpoints" / kept[1])
    assert [task["cka"] for task in train("c100_sl")["tasks"]] == [
        task["cka"] for task in train("c100_sl", {}, "b")["tasks"]
    ]


def test_a_collapse_shows_in_the_spread_and_the_effective_rank(train, tmp_path):
    assert collapse(torch.ones(9, 5)) == pytest.approx({"spread": 0, "effective_rank": 1}, abs=1e-4)
    assert collapse(torch.cat([3 * torch.eye(5), -torch.eye(5)])) == pytest.approx({"spread": 1, "effective_rank": 5})
    train("c100_simsiam", {"train.epochs": 2, "scenario.tasks": 1})
    assert [0 < row["spread"] < 1 < row["effective_rank"] for row in tiny.metrics(tmp_path / "run")] == [True] * 2


def test_semi_supervised_probes_use_a_share_of_each_class(train):
    keys = {"label_shares": [0.01, 0.5, 1], "linear_probe": {"epochs": 2, "batch_size": 8}}
    summary = train("c100_sl", {"evaluation": keys})
    last = summary["tasks"][-1]
    assert {share: one["images"] for share, (one,) in last["semi_supervised"].items()} == {
        "0.01": 6,
        "0.5": 24,
        "1": 54,
    }
    (whole,) = last["semi_supervised"]["1"]
    assert (whole["knn"], [whole["linear_probe"]]) == (summary["last"], last["linear_probe"])


def test_a_classifier_has_a_curve_within_each_task_and_trains_the_same(train, tmp_path):
    train("c100_bsce", {"train.epochs": 2}, "plain")
    summary = train("c100_bsce", {"train.epochs": 2, "evaluation.online_every": 1})
    assert [row["online_accuracy"] for row in tiny.metrics(tmp_path / "run")][1::2] == summary["accuracy"]
    assert tiny.distance(tiny.weights(tmp_path / "run"), tiny.weights(tmp_path / "plain")) == 0


def test_transfer_banks_the_validation_images_and_takes_its_own_size(train, tmp_path, monkeypatch):
    root = tiny.write_images(tmp_path / "three", 3, train=5, test=2, seed=1)
    (tiny.write_images(tmp_path / "more", 3, train=1, test=4, seed=2) / "val").rename(root / "test")
    found, extract = [], representation.extract

    def noting(method, hardware, feed, samples, view):
        found.append(
            (feed.data.image_size, {feed.images.split.name(s).partition("/")[0] for s in samples}, len(samples))
        )
        return extract(method, hardware, feed, samples, view)

    monkeypatch.setattr(representation, "extract", noting)
    train("c100_sl", {"scenario.tasks": 1, "evaluation": {"transfer": [str(root)], "transfer_sizes": [24]}})
    assert found[-2:] == [(24, {"train", "val"}, 21), (24, {"test"}, 12)]
