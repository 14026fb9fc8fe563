"""The table in a paper's shape, differences from a baseline, splits, and plots as PDF."""

import re
import shutil
import subprocess

import pytest
from scipy import stats
from test_report import read_csv, refusal, rows, write  # noqa: F401

from onward.tools.cli import main
from onward.tools.report.layout import blocks_of
from onward.tools.report.table import tabulate

B0, B50 = "scenario.base=null", "scenario.base=50"
LAST = {
    ("c100_il", B0): [40, 44, 45],
    ("c100_ucir", B0): [43, 45, 50],
    ("c100_il", B50): [62, 60, 61],
    ("c100_ucir", B50): [59, 58, 60],
    ("c100_bsce", B50): [70],
}
VALIDATION = {"raw": {"data.validation": 0.1}, "data": {"fingerprint": "0" * 32, "scored_on": "validation"}}


@pytest.fixture
def study(write):  # noqa: F811
    for number, ((recipe, setting), figures) in enumerate(LAST.items()):
        for seed, last in enumerate(figures):
            write(f"runs/{number}/{seed}", f"{recipe} {setting} seed={seed}", (80, last), forgetting=100.0 - last)
    return write


def shown(block):
    """Each line's means, with the best marked."""
    return {line.texts[0]: [cell.text[:5] + "!" * cell.is_best for cell in line.cells] for line in block.lines}


def test_settings_are_column_groups_with_the_best_in_bold(study):
    study("runs/sl", f"c100_il {B50}", (99, 99), raw={"method.name": "sl"}, accuracy_of="knn")
    [block] = blocks_of(tabulate(["runs"], ["last", "forgetting"]))
    assert [setting.name for setting in block.settings] == ["B0 Inc10", "B50 Inc10"]
    assert shown(block) == {
        "bsce": ["", "", "70.00!", "30.00!"],
        "il": ["43.00", "57.00", "61.00", "39.00"],
        "sl": ["", "", "99.00", ""],  # k-NN is no rival of a classifier
        "ucir": ["46.00!", "54.00!", "59.00", "41.00"],
    }


def test_a_variant_keeps_its_line_in_every_setting_and_other_differences_are_told(write):  # noqa: F811
    for number, keys in enumerate([f"{B0} train.lr=1", f"{B0} train.lr=2", f"{B50} train.lr=2 train.epochs=5"]):
        write(f"runs/{number}", f"c100_il {keys}")
    [block] = blocks_of(tabulate(["runs"], ["last"]))
    assert shown(block) == {"il lr=1": ["60.00!", ""], "il lr=2": ["60.00!", "60.00"]}
    assert block.notes[1:] == ["Between these settings, il lr=2 also differs in train.epochs."]


def test_many_settings_are_spread_over_tables(write):  # noqa: F811
    for increment in 25, 1, 10, 2, 5:
        write(f"runs/{increment}", f"c100_il scenario.increment={increment}")
    names = [[setting.name.split()[1] for setting in block.settings] for block in blocks_of(tabulate(["runs"]))]
    assert names == [["Inc1", "Inc2", "Inc5", "Inc10"], ["Inc25"]]


def test_differences_are_paired_by_seed_within_each_setting(study, tmp_path, capsys):
    study("runs/unpaired", f"c100_ucir {B0} seed=7", (80, 99))
    main(["report", "runs", "--baseline", "il"])
    found = {row["method"]: row for row in read_csv(tmp_path / "report/report.csv")}
    for label, setting in ("ucir", B0), ("ucir base=50", B50):
        low, high = stats.ttest_rel(LAST["c100_ucir", setting], LAST["c100_il", setting]).confidence_interval()
        ours = [float(found[label][f"last_diff_{part}"]) for part in ("mean", "low", "high", "seeds")]
        assert ours == pytest.approx([(low + high) / 2, low, high, 3])
    assert (found["bsce base=50"]["last_diff_mean"], found["bsce base=50"]["last_diff_low"]) == ("8.0", "")
    assert found["il"]["last_diff_mean"] == ""
    printed = capsys.readouterr().out
    assert "+3.00 [-1.97, 7.97]" in printed and "ucir has 3 seed(s) in common" in printed


def test_unknown_baseline_or_metric_lists_the_choices(study, capsys):
    assert "among 'bsce', 'il', 'ucir'" in refusal(capsys, "runs", "--baseline", "ewc")
    assert "Choose among aia, last" in refusal(capsys, "runs", "--metrics", "aia,speed")


def test_splits_are_named_and_share_no_line(write, tmp_path):  # noqa: F811
    write("runs/test", data={"test_split": {"made": False, "name": "val"}})
    write("runs/validation", "c100_bsce seed=1", (90, 90), **VALIDATION)
    write("runs/other", f"c100_bsce {B0}", (70, 70), **VALIDATION)
    assert {label: (row["Score"], row["Last"]) for label, row in rows().items()} == {
        "bsce on cifar100": ("classifier", "60.00"),
        "bsce on cifar100 (validation=0.1)": ("classifier (validation)", "70.00"),
        "bsce on cifar100 (validation=0.1) base=50": ("classifier (validation)", "90.00"),
    }
    assert [(block.notes, shown(block)) for block in blocks_of(tabulate(["runs"], ["last"]))] == [
        (["Scored on the val split."], {"bsce": ["60.00"]}),
        (["Scored on validation images held out of the training split."], {"bsce": ["70.00", "90.00"]}),
    ]


def test_plots_are_pdfs_and_a_later_report_removes_only_its_own(study, tmp_path):
    main(["report", "runs"])
    plots = tmp_path / "report/plots"
    names = {f"{kind}-b{base}-inc10.pdf" for kind in ("accuracy", "forgetting", "loss") for base in (0, 50)}
    assert {path.name for path in plots.iterdir()} == names
    pdf = (plots / "accuracy-b0-inc10.pdf").read_bytes()
    assert pdf.startswith(b"%PDF") and b"/Type3" not in pdf
    (plots / "figure1.pdf").write_bytes(pdf)
    (plots / "loss-b0-inc10.pdf").write_text("edited")
    main(["report", "runs/2"])
    left = {path.name for path in plots.iterdir()}
    assert left == {name for name in names if "b50" in name} | {"figure1.pdf", "loss-b0-inc10.pdf"}


def test_latex_has_the_groups_and_compiles_with_a_plot(study, tmp_path):
    main(["report", "runs", "--baseline", "il"])
    latex = (tmp_path / "report/report.tex").read_text()
    assert re.findall(r"\\multicolumn\{4\}\{c\}\{(.*?)\}", latex) == ["B0 Inc10", "B50 Inc10"]
    assert r"\cmidrule(lr){4-7}\cmidrule(lr){8-11}" in latex
    if not shutil.which("pdflatex"):
        pytest.skip("needs pdflatex")
    document = (
        r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}\input{report.tex}"
        r"\includegraphics{plots/accuracy-b50-inc10}\end{document}"
    )
    command = ["pdflatex", "-halt-on-error", "-jobname=paper", document]
    done = subprocess.run(command, cwd=tmp_path / "report", stdin=subprocess.DEVNULL, capture_output=True)
    assert done.returncode == 0, done.stdout
