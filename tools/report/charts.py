"""Line charts: as SVG for the page, which has the captions and legends, and as PDF with its own, for a paper."""

import base64
import io
import re
import textwrap
import warnings
from dataclasses import dataclass

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, MaxNLocator

from .curves import Curve
from .text import printable

# Okabe and Ito's, which stay apart for colour-blind readers, with a violet in place of their yellow.
COLOURS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#333333"
MARKERS = "osD^vPX*"
MARKED_POINTS = 12  # more markers would hide the lines
LEGEND_CHARACTERS = 48  # across a PDF
STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "onward",  # the same runs give the same bytes
    "font.size": 9,
    "font.sans-serif": ["Inter", "Helvetica", "Arial", "DejaVu Sans"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.edgecolor": "#b8c0cc",
    "axes.labelcolor": "#5b6575",
    "axes.grid": True,
    "axes.grid.axis": "y",
    "grid.color": "#e8ebf0",
    "xtick.color": "#5b6575",
    "ytick.color": "#5b6575",
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "lines.linewidth": 1.5,
    "lines.markersize": 4,
}
PRINT_STYLE = {
    "pdf.fonttype": 42,  # publishers refuse Type 3
    "font.size": 8,
    "font.sans-serif": ["DejaVu Sans"],
    "text.parse_math": False,
    **dict.fromkeys(["axes.labelcolor", "xtick.color", "ytick.color"], "black"),
}


@dataclass(frozen=True)
class Kind:
    title: str
    explanation: str
    y_label: str = ""  # in a PDF. Charts that have none are only on the page
    x_label: str = "Task"
    log: bool = False
    by_epoch: bool = False
    is_term: bool = False
    spans: tuple[float, ...] = ()  # values that the y axis must reach


def as_svg(kind: Kind, curves: dict[int, Curve]) -> str:
    """A data URI. Each curve's key is its place in `COLOURS`."""
    with matplotlib.style.context(["default", STYLE]):
        figure, svg = Figure(figsize=(3.1, 2.5)), io.BytesIO()
        draw(figure.add_axes((0.155, 0.17, 0.825, 0.8)), kind, curves)
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    shortened = re.sub(rb"(?<=[0-9]\.[0-9]{2})[0-9]{3,4}(?= )", b"", svg.getvalue())  # coordinates, to 0.01 pt
    return "data:image/svg+xml;base64," + base64.b64encode(shortened).decode()


def as_pdf(kind: Kind, curves: dict[int, Curve], names: dict[int, str]) -> bytes:
    """As wide as one column of a two-column paper."""
    with matplotlib.style.context(["default", STYLE, PRINT_STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure, pdf = Figure(figsize=(3.25, 2.2)), io.BytesIO()
        axes = figure.add_axes((0.155, 0.17, 0.825, 0.8), ylabel=kind.y_label)
        draw(axes, kind, curves)
        labels = [textwrap.fill(printable(names[place]), LEGEND_CHARACTERS) for place in curves]
        columns = min(3, max(1, LEGEND_CHARACTERS // (max(map(len, labels)) + 6)))
        figure.legend(axes.lines, labels, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=columns, frameon=False)
        figure.savefig(pdf, format="pdf", bbox_inches="tight", pad_inches=0.02, metadata={"CreationDate": None})
    return pdf.getvalue()


def draw(axes: Axes, kind: Kind, curves: dict[int, Curve]) -> None:
    for place, curve in curves.items():
        draw_curve(axes, kind, place, curve)
    axes.update_datalim([(1, y) for y in kind.spans], updatex=False)
    axes.margins(x=0.01 if kind.by_epoch else 0.04)
    axes.set_xlabel(kind.x_label)
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    if kind.log:
        axes.set_yscale("log")
        axes.minorticks_off()
    else:
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    thousands = EngFormatter(sep="")
    axes.yaxis.set_major_formatter(FuncFormatter(lambda y, _: thousands(y) if abs(y) >= 1000 else f"{y:.4g}"))


def draw_curve(axes: Axes, kind: Kind, place: int, curve: Curve) -> None:
    x, mean, colour = curve.x, curve.mean, COLOURS[place]
    # Each task's epochs are a curve of their own.
    gaps = np.flatnonzero(np.diff(np.round(x))) + 1 if kind.by_epoch else np.zeros(0, int)
    marker = MARKERS[place] if len(x) <= (len(gaps) + 1 if kind.by_epoch else MARKED_POINTS) else None
    axes.plot(np.insert(x, gaps, np.nan), np.insert(mean, gaps, np.nan), color=colour, marker=marker)
    if curve.std.any() and not kind.log:
        # Pinched shut across the gaps: one polygon draws much faster than one for each task.
        at, ends = gaps.repeat(2), np.stack([gaps - 1, gaps], 1).ravel()
        x, mean, std = np.insert(x, at, x[ends]), np.insert(mean, at, mean[ends]), np.insert(curve.std, at, 0)
        axes.fill_between(x, mean - std, mean + std, color=colour, alpha=0.13, linewidth=0)
