"""What the queue runs, most important first. Minutes are estimates for one H100 with 16 cores."""

from dataclasses import dataclass
from pathlib import Path

from onward.runtime.candidates import CANDIDATES, JOINT
from onward.tools.gpu_check import ONWARD, SMALL_RECIPE, gpu_tests

BENCH_ALONE = str(Path(__file__).with_name("bench_alone.py"))
SPEED_TABLE = "c100_podnet_ours", "c100_slmlp", "c100_barlow method.strategy=cassle", "in100_simclr"
SHORT = "data.classes=null scenario.order=natural scenario.base=6 scenario.increment=2 train.epochs=2"
PROVEN = "train.candidates=[]"  # or a long run or a sweep would time the candidates while the card is shared
TINY = "model.width=8 data.image_size=16 train.batch_size=8 train.epochs=1"
TINY_CIFAR = "data.classes=4 scenario.order=0 scenario.base=2 scenario.increment=2 scenario.fraction=0.05"


@dataclass(frozen=True)
class Item:
    name: str
    minutes: float
    arguments: list[str]  # of Python
    result: Path
    needs: Path | None = None  # carried data, or what an earlier item makes
    alone: bool = False  # it is timed
    is_long: bool = False  # a full recipe, which goes on from its checkpoint in the next slice
    paper: float | None = None


def queue(data: Path, work: Path, rehearse: bool) -> list[Item]:
    cifar, photos, shards, runs = data / "cifar100", data / "photos", work / "shards", work / "runs"
    common = [PROVEN, *(TINY.split() if rehearse else [])]

    def run(name: str, minutes: float, launcher: list[str], words: list[str], **more: object) -> Item:
        arguments = [*launcher, *words, *common, f"out={runs / name}"]
        return Item(name, minutes, arguments, runs / name / "summary.json", **more)

    def full(recipe: str, minutes: float, paper: float, alone: bool = False) -> Item:
        words = [*recipe.split(), f"data.root={cifar}", *(TINY_CIFAR.split() if rehearse else [])]
        return run(words[0], minutes, [*ONWARD, "run"], words, needs=cifar, alone=alone, is_long=True, paper=paper)

    def mission(name: str, *more: str) -> Item:
        launcher = ["-m", "accelerate.commands.launch", "--num_processes=1", "engine/run.py"]
        words = ["recipes/in100_podnet_ours.yaml", f"data.root={shards}", *SHORT.split(), "method.balance_epochs=1"]
        return run(name, 4, launcher, [*words, *more], needs=shards)

    def bench(recipe: str, minutes: float, alone: bool) -> Item:
        name = f"{'bench' if alone else 'compile'}-{recipe.split()[0]}"
        keys = SMALL_RECIPE.split() if rehearse else [f"data.root={cifar}"] if recipe.startswith("c100") else []
        against = "tuned" if rehearse else "usual,tuned,compiled" if alone else "compiled"
        options = [f"--against={against}", f"--seconds={3 if alone and not rehearse else 0}"]
        arguments = [*([BENCH_ALONE] if alone else [*ONWARD, "bench"]), *recipe.split(), *keys, PROVEN, *options]
        # Only the compiler's cache is wanted of one that shares the card, so its figures are not recorded.
        result = work / f"{name}.json"
        return Item(name, minutes, [*arguments, *([f"--json={result}"] if alone else [])], result, cifar, alone)

    def trial(candidate: str) -> Item:
        arguments = ["-m", "onward.workflows.trials", candidate, "bf16"]
        return Item(f"trial-{candidate}", 3, arguments, work / "none.json", alone=True)

    short_digits = ["digits", "scenario.tasks=2", "train.epochs=2", "method.balance_epochs=1"]
    sweep = [*ONWARD, "sweep", *short_digits, *common, "--grid=method.flat=[1,2]", f"--out={runs / 'sweep'}"]
    # Its weights are too large to carry, so this shows that it runs and how fast, and no accuracy.
    vit = [
        "c100_l2p",
        f"data.root={photos}",
        *SHORT.split(),
        *(["model.backbone=timm:vit_tiny_patch16_224"] * rehearse),
    ]
    vit.append("model.pretrained=false")
    one_rank = ["-m", "torch.distributed.run", "--standalone", "--nproc_per_node=1", "-m", "onward.run"]
    return [
        full("c100_bsce_ours", 16, 74.09),
        Item("convert", 0.5, [*ONWARD, "convert", str(photos), str(shards), "--overwrite"], work / "none.json", photos),
        mission("mission-resident"),
        mission("mission-streamed", "data.budget_gb=0"),
        Item("tests", 6, gpu_tests(work / "tests.xml"), work / "tests.xml", photos),  # FFCV comes with those
        Item("sweep", 4, sweep, work / "none.json"),
        run("plug-in", 3, [*ONWARD, "run"], ["examples/derpp.yaml", "train.epochs=2"]),
        run("autoaugment", 1, [*ONWARD, "run"], [*short_digits, "views.weak.policy=cifar10", "views.weak.cutout=4"]),
        Item("vit", 4, [*ONWARD, "run", *vit, PROVEN, f"out={runs / 'vit'}"], runs / "vit/summary.json", photos),
        run("nccl-one-rank", 3, one_rank, short_digits),
        *(bench(recipe, 4, alone=False) for recipe in ("in100_podnet_ours", *SPEED_TABLE)),
        bench("in100_podnet_ours", 2, alone=True),
        *(trial(candidate) for candidate in CANDIDATES if candidate != JOINT and not rehearse),
        *(bench(recipe, 2, alone=True) for recipe in SPEED_TABLE),
        full("c100_slmlp", 6, 61.9),
        full("c100_barlow method.strategy=cassle", 22, 58.6, alone=True),
        full("c100_podnet", 7, 68.99),
        full("c100_podnet_ours", 15, 70.61),
        full("c100b0_wa", 8, 67.1),
    ]
