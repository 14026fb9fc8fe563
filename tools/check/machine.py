"""What is installed and usable, and how to get what is not."""

import importlib
import os
import platform
import re
import shutil
import sysconfig
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import NamedTuple

import torch

from ...errors import UserError
from ...recipe import Train
from ...runtime.hardware import Hardware

# By extra: what it is for, and the packages that it brings.
EXTRAS = {
    "deepspeed": ("DeepSpeed", ["deepspeed", "transformers"]),
    "timm": ("timm backbones", ["timm"]),
    "onnx": ("ONNX export", ["onnx", "onnxscript", "onnxruntime"]),
    "tune": ("Tuning", ["optuna"]),
    "slurm": ("Sweeps on Slurm", ["submitit"]),
    "trackers": ("Trackers", ["tensorboard", "wandb", "mlflow-skinny"]),
}


class Finding(NamedTuple):
    subject: str
    usable: bool
    detail: str  # with the fix, if it is not usable


def gpu() -> Finding:
    if torch.cuda.is_available():
        cards = [*map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))]
        built_for = torch.cuda.get_arch_list()
        for card in cards:
            if not has_kernels(card.major, card.minor, built_for):
                lacks = f"this torch has kernels for {', '.join(built_for)}, and none for the {card.name}"
                return Finding("GPU", False, f"{lacks}: install a build of torch for sm_{card.major}{card.minor}")
        return Finding("GPU", True, ", ".join(f"{card.name} ({card.total_memory / 1e9:.0f} GB)" for card in cards))
    fix = "check `nvidia-smi` and CUDA_VISIBLE_DEVICES" if torch.version.cuda else "install a CUDA build of torch"
    return Finding("GPU", False, f"runs use the CPU. If there is an NVIDIA card, {fix}")


def has_kernels(major: int, minor: int, built_for: list[str]) -> bool:
    """Machine code (`sm_80`) serves later cards of the same major version, and PTX (`compute_80`) all later ones."""
    return any(
        (int(first), int(last)) <= (major, minor) and (kind == "compute" or int(first) == major)
        for kind, first, last in re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(built_for))
    )


def bf16() -> Finding:
    native = Hardware(Train()).precision
    return Finding("bf16", native == "bf16", f"train.precision=auto gives {native} on this hardware")


def compiler() -> Finding:
    """Inductor builds C++ for a CPU, and Triton builds its launchers in C."""
    on_gpu = torch.cuda.is_available()
    program = os.environ.get("CC", "gcc") if on_gpu else os.environ.get("CXX", "g++")
    if not shutil.which(program) or not Path(sysconfig.get_path("include"), "Python.h").exists():
        needs = "runs on a GPU need" if on_gpu else "train.compile=true needs"
        return Finding("Compiler", False, f"{needs} {program} and Python.h: sudo apt-get install g++ python3-dev")
    if on_gpu:
        return packages("Compiler", ["triton"], "install a CUDA build of torch for Linux, which brings it")
    return Finding("Compiler", True, f"{program}, used on a CPU only with train.compile=true")


def ffcv() -> Finding:
    try:
        importlib.import_module("onward.data.shards.beton")  # installed is not enough: it links to system libraries
    except UserError as error:
        return Finding("FFCV", False, str(error))
    return Finding("FFCV", True, f"ffcv {version('ffcv')}")


def packages(subject: str, names: list[str], fix: str) -> Finding:
    try:
        return Finding(subject, True, ", ".join(f"{name} {version(name)}" for name in names))
    except PackageNotFoundError as error:
        return Finding(subject, False, f"{error.name} is missing: {fix}")


def findings() -> Iterator[Finding]:
    yield from (probe() for probe in (gpu, bf16, compiler, ffcv))
    for extra, (subject, names) in EXTRAS.items():
        yield packages(subject, names, f"in Onward's folder, pip install '.[{extra}]'")


def show() -> None:
    print(f"Onward {version('onward')}, torch {torch.__version__}, Python {platform.python_version()}\n")
    for subject, usable, detail in findings():
        lead = f"{subject:17}{'yes' if usable else 'no':5}"
        print(lead + detail.replace("\n", "\n" + " " * len(lead)), flush=True)
