"""`onward report RUN...`: from run folders to a paper's table, and a page of plots."""

import argparse
import sys
from collections.abc import Sequence

from ...runtime.files import typed_path


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="onward report",
        description="Average runs over their seeds, print the table, and write it as Markdown, CSV, LaTeX and HTML.",
    )
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run folder, or a folder that holds some")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--out", default="report", metavar="FOLDER", help="where the files go (default: report)")
    where.add_argument("--no-files", action="store_true", help="only print the table")
    args = parser.parse_intermixed_args(argv)
    from .formats import as_text
    from .table import tabulate
    from .text import printable

    table = tabulate(args.runs)
    print(as_text(table), end="", flush=True)
    if not args.no_files:
        from .output import write_report

        page = write_report(typed_path(args.out), table)
        print(printable(f"Wrote {page}, with Markdown, CSV and LaTeX beside it"), file=sys.stderr)
