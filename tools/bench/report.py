"""How the benchmarks give their figures: a table, a JSON file, and the machine that they ran on."""

import argparse
import json
import platform
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ...data.parallel import cores
from ...runtime.files import replacing

Figures = dict[str, Any]


def add_json_option(parser: argparse.ArgumentParser) -> None:
    def writable(text: str) -> Path:
        path = Path(text)
        if path.is_dir() or not path.parent.is_dir():
            raise argparse.ArgumentTypeError(f"{path} must name a file in a folder that exists")
        return path

    parser.add_argument("--json", type=writable, metavar="PATH", help="also write the figures here")


def write_json(path: Path | None, figures: Figures) -> None:
    if path:
        with replacing(path) as file:
            file.write(json.dumps(figures, indent=2).encode() + b"\n")


def machine() -> Figures:
    return {
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "cpu": torch.cpu.get_capabilities().get("cpu_name") or platform.machine(),
        "cores": cores(),
        "threads": torch.get_num_threads(),
        "python": platform.python_version(),
        "torch": torch.__version__,
        "cuda": torch.version.cuda,
    }


def one_line(facts: Mapping[str, object]) -> str:
    return ", ".join(f"{key}: {value}" for key, value in facts.items() if value is not None)


@dataclass(frozen=True)
class Table:
    """Printed a row at a time. A figure that a row lacks is a dash."""

    label_width: int
    columns: Mapping[str, tuple[str, int]]  # key: title, decimals

    def header(self, label: str = "") -> str:
        return self._line(label, [title for title, _ in self.columns.values()])

    def row(self, label: str, figures: Figures) -> str:
        cells = [f"{figures[key]:,.{places}f}" if key in figures else "-" for key, (_, places) in self.columns.items()]
        return self._line(label, cells)

    def _line(self, label: str, cells: list[str]) -> str:
        return label.ljust(self.label_width) + "".join(f"{cell:>10}" for cell in cells)
