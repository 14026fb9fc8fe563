"""Writing a report's files, over nothing but an earlier report's."""

import hashlib
import sys
from collections.abc import Iterable
from pathlib import Path

from ...errors import UserError
from ...runtime.files import replace_together
from .formats import as_latex, as_markdown, groups_as_csv, runs_as_csv
from .page import as_html
from .panels import panels_of, pdf_plots
from .runs import reading
from .table import Table
from .text import printable

PAGE = "report.html"
FORMATS = {"report.md": as_markdown, "report.tex": as_latex, "report.csv": groups_as_csv, "runs.csv": runs_as_csv}
LEDGER = ".onward-report"  # the names and checksums of what was written, so that a file edited since then is safe too
PLOTS = "plots"


def checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


def write_report(folder: Path, table: Table) -> Path:
    """Returns the page's path."""
    problems: list[str] = []
    panels = [*panels_of(table, problems)]
    for problem in problems:
        print(printable(problem), file=sys.stderr)
    contents = {name: render(table).encode() for name, render in FORMATS.items()}
    contents[PAGE] = as_html(table, panels, problems).encode()
    contents |= {f"{PLOTS}/{name}": pdf for name, pdf in pdf_plots(panels).items()}
    earlier = earlier_report(folder, contents)
    ledger = b"".join(b"%s  %s\n" % (checksum(content), name.encode()) for name, content in contents.items())
    replace_together(folder, {LEDGER: ledger, **contents}, earlier)
    return folder / PAGE


def earlier_report(folder: Path, wanted: Iterable[str]) -> list[str]:
    """The files that are as a report left them. Any other that is in the way of `wanted` is refused."""
    if blocking := [path for path in (folder / PLOTS, folder, *folder.parents) if path.is_file()]:
        raise UserError(f"{blocking[0]} is a file: give --out a folder")
    with reading(folder):
        known = (folder / LEDGER).read_bytes().split() if (folder / LEDGER).exists() else []
        present = [folder / name for name in wanted if (folder / name).exists()]
        ours = [path for path in present if path.is_file() and checksum(path.read_bytes()) in known]
        # A plot that the user has renamed is theirs.
        plots = [path for path in folder.glob(f"{PLOTS}/*.pdf") if f"{PLOTS}/{path.name}".encode() in known]
        ours += [path for path in plots if path.is_file() and checksum(path.read_bytes()) in known]
    for path in present:
        if path not in ours:
            raise UserError(
                f"{path} is not as a report left it, so nothing was written: move it, or give another --out"
            )
    return [str(path.relative_to(folder)) for path in ours]
