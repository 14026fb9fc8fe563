"""Writing a report's files, over nothing but an earlier report's."""

import hashlib
from pathlib import Path

from ...errors import UserError
from ...runtime.files import replacing
from .formats import as_latex, as_markdown, groups_as_csv, runs_as_csv
from .page import as_html
from .runs import reading
from .table import Table

PAGE = "report.html"
FORMATS = {
    "report.md": as_markdown,
    "report.tex": as_latex,
    "report.csv": groups_as_csv,
    "runs.csv": runs_as_csv,
    PAGE: as_html,
}
LEDGER = ".onward-report"  # the digests of what was written, so that a file edited since then is safe too


def digest(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


def write_report(folder: Path, table: Table) -> Path:
    """Returns the page's path."""
    earlier = earlier_report(folder)
    contents = {name: render(table).encode() for name, render in FORMATS.items()}
    # The ledger goes first and lists both, so that an interrupted report leaves no file that it does not know.
    ledger = b"\n".join([*earlier, *map(digest, contents.values()), b""])
    for name, content in {LEDGER: ledger, **contents}.items():
        with replacing(folder / name) as file:
            file.write(content)
    return folder / PAGE


def earlier_report(folder: Path) -> list[bytes]:
    """The digests of the files that will be replaced."""
    if blocking := [path for path in (folder, *folder.parents) if path.is_file()]:
        raise UserError(f"{blocking[0]} is a file: give --out a folder")
    with reading(folder):
        known = (folder / LEDGER).read_bytes().split() if (folder / LEDGER).exists() else []
        present = [folder / name for name in FORMATS if (folder / name).exists()]
        digests = {path: digest(path.read_bytes()) for path in present if path.is_file()}
    for path in present:
        if digests.get(path) not in known:
            raise UserError(
                f"{path} is not as a report left it, so nothing was written: move it, or give another --out"
            )
    return list(digests.values())
