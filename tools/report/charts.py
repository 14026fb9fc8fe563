"""Line charts as SVG. They hold no names: captions and legends are the page's, where any text is just text."""

import base64
import io
import re
from dataclasses import dataclass

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, MaxNLocator

from .curves import Curve

# Okabe and Ito's, which stay apart for colour-blind readers, with a violet in place of their yellow.
COLOURS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#333333"
MARKERS = "osD^vPX*"
MARKED_POINTS = 12  # more markers would hide the lines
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


@dataclass(frozen=True)
class Kind:
    title: str
    explanation: str
    x_label: str = "Task"
    log: bool = False
    by_epoch: bool = False
    is_term: bool = False
    spans: tuple[float, ...] = ()  # values that the y axis must reach


def draw(kind: Kind, curves: dict[int, Curve]) -> str:
    """A data URI. Each curve's key is its place in `COLOURS`."""
    with matplotlib.style.context(["default", STYLE]):
        figure = Figure(figsize=(3.1, 2.5))
        axes = figure.add_axes((0.155, 0.17, 0.825, 0.8))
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
        svg = io.BytesIO()
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    shortened = re.sub(rb"(?<=[0-9]\.[0-9]{2})[0-9]{3,4}(?= )", b"", svg.getvalue())  # coordinates, to 0.01 pt
    return "data:image/svg+xml;base64," + base64.b64encode(shortened).decode()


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
