"""`onward report RUN...`: from run folders to a paper's table, and a page of plots."""

import argparse
import sys
from collections.abc import Sequence

from ...runtime.files import typed_path


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="onward report",
        description="Average runs over their seeds, print the table, and write it with plots for a paper.",
    )
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run folder, or a folder that holds some")
    parser.add_argument(
        "--baseline", metavar="METHOD", help="add each method's difference from this one, paired by seed, such as ucir"
    )
    parser.add_argument(
        "--metrics",
        type=lambda text: text.replace(",", " ").split(),
        default=[],
        metavar="A,B",
        help="the table's columns, such as aia,last,aa_old (default: aia,last and what the papers report)",
    )
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--out", default="report", metavar="FOLDER", help="where the files go (default: report)")
    where.add_argument("--no-files", action="store_true", help="only print the table")
    args = parser.parse_intermixed_args(argv)
    from .formats import as_text
    from .table import tabulate
    from .text import printable

    table = tabulate(args.runs, args.metrics, args.baseline)
    print(as_text(table), end="", flush=True)
    if not args.no_files:
        from .output import write_report

        page = write_report(typed_path(args.out), table)
        print(printable(f"Wrote {page}, with Markdown, CSV, LaTeX and PDF plots beside it"), file=sys.stderr)
