import base64
import csv
import itertools
import json
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from ruamel.yaml import YAML

import onward
import tiny
from onward.loading.recipes import load_recipe, merge, nest
from onward.tools.cli import main
from onward.tools.report.curves import accuracy_matrix, cka_matrices, mean_curves
from onward.tools.report.papers import all_published, papers, shipped_keys
from onward.tools.report.table import METRICS, tabulate
from onward.workflows.evaluate import evaluate

CIFAR10 = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
CIFAR100 = ["apple", "aquarium_fish", *map(str, range(97)), "worm"]


def cifar(names, **data):
    sizes = {"kind": f"cifar{len(names)}", "images": {"train": 50000, "test": 10000}}
    return {"class_names": names, "data": sizes | data}


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes the folder of a run of two tasks, without training. `raw` keys skip the recipe's validation."""
    monkeypatch.chdir(tmp_path)

    def write(folder, command="c100_bsce", accuracy=(80, 60), raw=(), data=(), **more):
        name, *overrides = command.split()
        tree = load_recipe(name, [*overrides, f"out={folder}"]).model_dump(mode="json")
        for key, value in dict(raw).items():
            tree = merge(tree, nest(key, value))
        summary = {
            "onward_run_format": 1,
            "finished": True,
            "accuracy_of": "classifier",
            "accuracy": accuracy,
            "aia": np.mean(accuracy),
            "last": accuracy[-1],
            "accuracy_matrix": [[accuracy[0]], [accuracy[1] - 10, accuracy[1] + 10]],
            "tasks": [{}, {}],
            "class_names": ["a", "b"],
            "provenance": {"hardware": {"device": "CPU"}, "data": {"fingerprint": "f" * 32, **dict(data)}},
        }
        path = tmp_path / folder
        path.mkdir(parents=True)
        (path / "summary.json").write_text(json.dumps(summary | more))
        YAML().dump(tree, path / "recipe.yaml")
        metrics = {"task": [0, 1], "phase": ["train"] * 2, "epoch": [0, 0], "lr": [0.1, 0.1], "loss": [2.0, 1.0]}
        pq.write_table(pa.table(metrics), path / "metrics.parquet")
        return path

    return write


def rows(*arguments):
    table = tabulate(arguments or ["runs"])
    return {row.label: dict(zip(table.headings, table.cells(row), strict=True)) for row in table.rows}


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit, match="2"):
        main(["report", *arguments])
    return capsys.readouterr().err


def read_csv(path):
    return list(csv.DictReader(path.read_text().splitlines()))


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.links, self.charts = set(), [], [], {}
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.add(tag)
        self.links += [attributes[name] for name in ("src", "href") if name in attributes]
        if tag == "img":
            svg = base64.b64decode(attributes["src"].partition(",")[2])
            self.charts[attributes["alt"].partition(":")[0]] = ElementTree.fromstring(svg)

    def handle_data(self, text):
        self.text.append(text.strip())


def test_seeds_are_averaged_with_the_samples_deviation(write, capsys, tmp_path):
    for seed, last in enumerate([60, 62, 67]):
        write(f"runs/deep/{seed}", f"c100_bsce seed={seed}", (80, last))
    write("runs/ucir", "c100_ucir")
    write("runs/.first-tasks/hidden", "c100_il")
    main(["report", "runs"])
    assert [line.split() for line in capsys.readouterr().out.splitlines()[:4]] == [
        ["Method", "Score", "Runs", "AIA", "Last"],
        ["bsce", "classifier", "3", "71.50", "+-", "1.80", "63.00", "+-", "3.61"],
        ["ucir", "classifier", "1", "70.00", "60.00"],
        [],
    ]
    bsce, ucir = read_csv(tmp_path / "report" / "report.csv")
    assert (float(bsce["last_std"]), bsce["seeds"], ucir["last_std"]) == (pytest.approx(13**0.5), "0 1 2", "")
    assert [run["last"] for run in read_csv(tmp_path / "report" / "runs.csv")] == ["60.0", "62.0", "67.0", "60.0"]
    assert "**63.00 ± 3.61** |" in (tmp_path / "report" / "report.md").read_text()
    assert r"\textbf{63.00} {\scriptsize $\pm$ 3.61} \\" in (tmp_path / "report" / "report.tex").read_text()


def test_the_data_counts_by_its_fingerprint_and_keys_of_speed_do_not_count(write):
    write("runs/a", "c100_bsce data.root=here")
    write("runs/b", "c100_bsce seed=1 data.root=moved train.compile=false data.budget_gb=0 trackers=[mlflow]")
    write("runs/c", "c100_bsce seed=2 data.root=here", data={"fingerprint": "0" * 32})
    counts = {label: row["Runs"] for label, row in rows().items()}
    assert counts == {"bsce on here (ffffff)": "2", "bsce on here (000000)": "1"}


def test_a_run_counts_once_and_so_does_a_seed(write, tmp_path):
    first = write("runs/a")
    (tmp_path / "runs" / "link").symlink_to(first)
    (first / "circle").symlink_to(tmp_path / "runs")
    assert rows("runs", "runs/a", str(first))["bsce"]["Runs"] == "1"
    write("runs/b", accuracy=(80, 20))
    assert [rows()["bsce"][column] for column in ("Runs", "Last")] == ["1 (+1 repeated)", "60.00"]
    assert "Not averaged: runs/b repeats seed 0." in tabulate(["runs"]).notes


def test_unfinished_runs_are_marked_and_never_averaged(write, tmp_path):
    write("runs/a", accuracy=(10, 10), finished=False)
    write("runs/b")
    begun = write("runs/c", "c100_ucir", finished=False, tasks=[])
    summary = json.loads((begun / "summary.json").read_text())
    kept = "onward_run_format", "finished", "tasks", "class_names", "provenance"
    (begun / "summary.json").write_text(json.dumps({key: summary[key] for key in kept}))
    assert [(row["Runs"], row["AIA"]) for row in rows().values()] == [
        ("1 (+1 unfinished)", "70.00"),
        ("0 (+1 unfinished)", ""),
    ]
    main(["report", "runs"])
    for name in "report.md", "report.tex", "report.html":
        assert "runs/a is unfinished" in (tmp_path / "report" / name).read_text()
    listed = [(run["status"], run["aia"]) for run in read_csv(tmp_path / "report" / "runs.csv")]
    assert listed == [("averaged", "70.0"), ("unfinished", ""), ("unfinished", "")]
    main(["report", "runs/c"])
    assert not Page(tmp_path / "report" / "report.html").charts


@pytest.mark.parametrize(
    "labels",
    [
        {"c100_bsce": "bsce", "c100_bsce_ours": "bsce + framework", "c100_podnet": "podnet"},
        {"c100_il scenario.increment=5": "il increment=5", "c100_ucir": "ucir increment=10"},
        {"c100_il train.epochs=20": "il epochs=20", "c100_il": "il epochs=160", "c100_ucir": "ucir"},
        {
            "c100_il_ours": "il + framework framework.view=strong",
            "c100_il_ours framework.view=weak": "il + framework framework.view=weak",
        },
        {
            "c100_il": "il",
            "c100_il model.gates=se": "il gates=se",
            "c100_il scenario.tasks=2": "il tasks=2",
            "c100_il train.lr=1": "il lr=1",
        },
    ],
)
def test_labels_say_what_tells_groups_apart(write, labels):
    for index, command in enumerate(labels):
        write(f"runs/{index}", command)
    assert {int(row.group.first.path.name): row.label for row in tabulate(["runs"]).rows} == dict(
        enumerate(labels.values())
    )


def test_ranks_tell_runs_apart_only_with_batch_norm_per_rank(write):
    for norm, ranks in itertools.product(["global", "per_rank"], [1, 2]):
        provenance = {"hardware": {"ranks": ranks}, "data": {"fingerprint": "f"}}
        write(f"{norm}/{ranks}", f"c100_il train.batch_norm={norm} seed={ranks}", provenance=provenance)
    assert (list(rows("global")), list(rows("per_rank"))) == (["il"], ["il ranks=1", "il ranks=2"])


def test_numbers_in_labels_sort_by_value(write):
    for epochs in 100, 20, 3:
        write(f"runs/{epochs}", f"c100_il train.epochs={epochs}")
    assert list(rows()) == ["il epochs=3", "il epochs=20", "il epochs=100"]


@pytest.mark.parametrize(
    ("command", "data", "expected"),
    [
        ("c100_bsce seed=4 train.compile=false", cifar(CIFAR100), {"AIA": "71.64 ± 0.16", "AA_old": "68.95 ± 0.49"}),
        ("c100_bsce_ours scenario.increment=5", cifar(CIFAR100), {"AIA": "70.30 ± 0.38"}),
        ("c100_podnet model.gates=se method.view=strong", cifar(CIFAR100), {"AIA": "64.62 ± 0.08"}),
        ("c10_co2l", cifar(CIFAR10), {"Last": "65.57*"}),
        ("c100_slmlp evaluation.online_every=5", cifar(CIFAR100), {"Best k-NN": "61.9 ± 0.5"}),
        ("c100_barlow method.strategy=cassle", cifar(CIFAR100), {"Best k-NN": "58.6*"}),
        ("c100_barlow scenario.increment=5", cifar(CIFAR100), {"Best k-NN": "40.0*"}),
        ("c10_co2l_ours", cifar(CIFAR10), {}),
        ("c100_bsce train.epochs=15", cifar(CIFAR100), {}),
        ("c100_bsce scenario.tasks=6", cifar(CIFAR100), {}),
        ("c100_podnet method.gradient_limit=null", cifar(CIFAR100), {}),
        ("c100_bsce_ours framework=null", cifar(CIFAR100), {}),
        ("c100_barlow views.second.solarize=0", cifar(CIFAR100), {}),
        ("c100_bsce data.root=birds", cifar([f"bird{i}" for i in range(100)]), {}),
        ("c100_bsce", cifar(CIFAR100, images={"train": 5000, "test": 10000}), {}),
    ],
)
def test_a_papers_figure_stands_only_beside_its_own_experiment(write, command, data, expected):
    write("runs/a", command, **data)
    [row] = rows().values()
    assert {name.removeprefix("Paper "): cell for name, cell in row.items() if "Paper" in name} == expected


def test_a_pair_of_data_sets_is_recognised_in_its_order(write):
    for folder, parts in {"forward": [CIFAR10, CIFAR100], "back": [CIFAR100, CIFAR10]}.items():
        each = [cifar(names, fingerprint="f")["data"] for names in parts]
        write(folder, "pair_sl", class_names=parts[0] + parts[1], data={"each": each})
    assert rows("forward")["sl"]["Paper NMC"] == "55.3"
    assert "Paper NMC" not in rows("back")["sl"]


def test_notes_name_the_source_and_doubt_a_copy_of_the_data(write):
    write("copy", "c10_co2l data.root=copy", **cifar(CIFAR10, kind="parquet"))
    write("download", "c10_co2l", **cifar(CIFAR10))
    assert "marked * is second-hand: Co2L" in " ".join(tabulate(["copy"]).notes)
    assert ["pixels may differ" in " ".join(tabulate([run]).notes) for run in ("copy", "download")] == [True, False]


def test_a_run_from_before_a_key_existed_keeps_its_papers_figure(write):
    path = write("runs/a", **cifar(CIFAR100)) / "recipe.yaml"
    path.write_text(path.read_text().replace("  batch_norm: global\n", ""))
    assert "Paper AIA" in rows()["bsce"]
    path.write_text(path.read_text().replace("  first_lr: 0.1\n", ""))
    assert "Paper AIA" not in rows()["bsce"]


def test_every_published_figure_names_a_recipe_that_can_be_found():
    for entry in all_published():
        keys = shipped_keys(entry.command)[0]
        prefix, method = entry.command.split()[0].split("_")[:2]
        assert prefix in papers()["data"] and method == keys["method.name"] and entry.metric in METRICS
        assert re.fullmatch(r"\d\d\.\d+( ± \d\.\d+)?", entry.figure)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("summary.json", '{"onward_run', "summary.json is damaged"),
        ("summary.json", '{"loss": 1}', "summary.json is damaged"),
        ("summary.json", None, "summary.json is missing"),
        ("summary.json", '{"onward_run_format": 99}', "newer Onward"),
        ("summary.json", {"aia": "high"}, "summary.json is damaged (aia: "),
        ("summary.json", {"last": float("nan")}, "summary.json is damaged (last: "),
        ("summary.json", {"tasks": []}, "says finished, but lacks results"),
        ("recipe.yaml", "seed: [", "cannot read runs/bad/recipe.yaml"),
        ("recipe.yaml", "- a list", "`key: value` lines"),
        ("recipe.yaml", "", "it has no seed"),
        ("recipe.yaml", None, "No such file"),
    ],
)
def test_a_damaged_run_is_refused_if_named_and_left_out_if_found(write, capsys, file, content, message):
    write("runs/good")
    path = write("runs/bad", "c100_bsce seed=1", **(content if isinstance(content, dict) else {})) / file
    if content is None:
        path.unlink()
    elif isinstance(content, str):
        path.write_text(content)
    assert message in refusal(capsys, "runs/good", "runs/bad")
    assert rows()["bsce"]["Runs"] == "1"
    assert message in tabulate(["runs"]).notes[-1]


def test_a_folder_without_runs_is_refused(write, capsys, tmp_path):
    (tmp_path / "empty").mkdir()
    assert "there is no run in empty" in refusal(capsys, "empty")
    assert "absent is not a folder" in refusal(capsys, "absent")
    (write("runs/a") / "recipe.yaml").unlink()
    assert "no run could be read" in refusal(capsys, "runs")


def test_damaged_metrics_and_analyses_cost_only_their_plots(write, capsys, tmp_path):
    path = write("runs/a")
    (path / "metrics.parquet").write_text("cut short")
    (path / "evaluation.json").write_text('{"tasks": []}')
    main(["report", "runs"])
    printed = capsys.readouterr()
    assert "70.00" in printed.out and "evaluation.json is damaged" in printed.out and "metrics.parquet" in printed.err
    assert set(Page(tmp_path / "report" / "report.html").charts) == {"Accuracy", "Forgetting"}


def test_only_an_earlier_reports_files_are_replaced(write, capsys, tmp_path):
    write("runs/a")
    mine = tmp_path / "paper" / "report.tex"
    mine.parent.mkdir()
    mine.write_text("my paper")
    assert "report.tex is not as a report left it" in refusal(capsys, "runs", "--out", "paper")
    assert list(mine.parent.iterdir()) == [mine] and mine.read_text() == "my paper"
    assert "give --out a folder" in refusal(capsys, "runs", "--out", "paper/report.tex/in")
    main(["report", "runs"])
    write("runs/b", "c100_ucir")
    main(["report", "runs"])
    table = tmp_path / "report" / "report.md"
    assert "ucir" in table.read_text()
    table.write_text(table.read_text() + "my remark")
    assert "report.md is not as a report left it" in refusal(capsys, "runs")


AWKWARD = "=_my|<b>$x^$ & 50% #1 {a}\\b ~*[c]--\x1b[2J\n.py:Mine"


@pytest.fixture
def awkward_report(write, tmp_path):
    write("runs/a", raw={"method.name": AWKWARD, "data.root": "<i>"})
    write("runs/b", raw={"method.name": "[first]*'\"`é"})
    write("runs/<u>_", raw={"method.name": AWKWARD, "seed": 1}, finished=False)
    main(["report", "runs"])
    return tmp_path / "report"


def test_names_stay_text_in_every_format(capsys, awkward_report):
    shown = AWKWARD.replace("\x1b", r"\x1b").replace("\n", r"\n")
    assert capsys.readouterr().out.splitlines()[1].startswith(shown + "   classifier")
    page = Page(awkward_report / "report.html")
    assert shown in page.text and "runs/<u>_" in page.text and "<i>, 2 classes in 2 tasks" in page.text
    assert "u" not in page.tags
    for name in "report.csv", "runs.csv":
        assert read_csv(awkward_report / name)[0]["method"] == "'" + shown
    markdown = r"| =\_my\|\<b\>\$x^\$ \& 50% #1 {a}\\b \~\*\[c\]--\\x1b\[2J\\n.py:Mine |"
    assert markdown in (awkward_report / "report.md").read_text()
    latex = r"=\_my\textbar{}\textless{}b\textgreater{}\$x\textasciicircum{}\$ \& 50\% \#1 \{a\}\textbackslash{}b"
    assert latex + r" \textasciitilde{}{*}{[}c{]}-{}-" in (awkward_report / "report.tex").read_text()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles(awkward_report):
    document = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}\input{report.tex}\end{document}"
    command = ["pdflatex", "-halt-on-error", "-jobname=paper", document]
    done = subprocess.run(command, cwd=awkward_report, stdin=subprocess.DEVNULL, capture_output=True)
    assert done.returncode == 0, done.stdout


def test_a_report_imports_neither_torch_nor_a_runs_own_code(write, tmp_path):
    (tmp_path / "mine.py").write_text("raise SystemExit('imported')")
    write("runs/a", raw={"method.name": f"{tmp_path}/mine.py:Mine"}, **cifar(CIFAR100))
    write("runs/b", raw={"method.name": "gone.module:Method"})
    script = "import sys, onward.tools.cli as c; c.main(['report', 'runs']); assert 'torch' not in sys.modules"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "\nmine.py:Mine" in done.stdout and "gone.module:Method" in done.stdout
    write("runs/c", raw={"model.backbone": "mine.py:Net"}, **cifar(CIFAR100))
    assert "Paper AIA" not in rows("runs/c")["bsce"]


def test_many_groups_are_spread_over_panels_with_a_colour_each(write, tmp_path):
    for epochs in range(1, 10):
        write(f"runs/{epochs}", f"c100_il train.epochs={epochs}")
    main(["report", "runs"])
    panels = (tmp_path / "report" / "report.html").read_text().split('<div class="legend">')[1:]
    assert [len(set(re.findall("#[0-9a-f]{6}", panel.partition("</div>")[0]))) for panel in panels] == [4, 5]


def test_curves_are_means_over_seeds_and_long_tasks_are_binned(write):
    for seed, accuracy in enumerate([(80, 60), (90, 50)]):
        path = write(f"runs/{seed}", f"c100_bsce seed={seed}", accuracy)
        epochs = {"task": [0] * 700 + [1] * 2, "phase": ["train"] * 701 + ["balance"], "epoch": [*range(700), 0, 0]}
        losses = {"lr": [0.1] * 702, "loss": np.arange(702.0) + 2 * seed, "distillation": [None] * 700 + [3.0, None]}
        pq.write_table(pa.table(epochs | losses), path / "metrics.parquet")
    group = tabulate(["runs"]).rows[0].group
    curves = mean_curves(group, [])
    assert curves["accuracy"].mean.tolist() == [85, 55] and curves["accuracy"].std == pytest.approx([50**0.5] * 2)
    assert curves["forgetting"].mean.tolist() == [0, 40]
    assert curves["epochs.loss"].mean.tolist() == [*np.arange(5.5, 700, 10), 701]
    assert (curves["epochs.distillation"].x.tolist(), curves["epochs.distillation"].mean.tolist()) == ([2], [3])
    assert accuracy_matrix(group) == [[85], [45, 65]]


def test_real_runs_give_a_self_contained_page_with_every_plot(image_root, tmp_path):
    def train(name, more):
        return onward.train(name, tiny.overrides(name, image_root, tmp_path / "runs" / name, more))

    podnet = train("c100_podnet", {})
    sl = train("c100_sl", {"scenario.skip": 1, "evaluation.online_every": 1})
    analysed = evaluate(tmp_path / "runs" / "c100_podnet")
    main(["report", str(tmp_path / "runs"), "--out", str(tmp_path / "report")])
    first, second = (row.group for row in tabulate([str(tmp_path / "runs")]).rows)
    assert first.figures["aia"].mean == podnet["aia"]
    assert second.figures["best_knn_last"].mean == sl["best_knn"]["last"]
    assert mean_curves(second, [])["forgetting"].mean[-1] == sl["forgetting"]
    assert cka_matrices(first)[0][-1] == [100 * cka for cka in [*analysed["tasks"][-1]["cka"], 1]]
    page = Page(tmp_path / "report" / "report.html")
    assert {"Accuracy", "Forgetting", "Loss", "Throughput", "Online k-NN", "Spectrum"} < set(page.charts)
    assert page.text.count("Linear CKA") == page.text.count("Accuracy matrices") == 2
    assert all(link.startswith(("data:", "#")) for link in page.links) and not {"script", "link"} & page.tags
