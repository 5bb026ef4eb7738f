"""The figures' common look, and turning one into SVG for the page or PDF for a paper."""

import io
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from threading import RLock
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, fontManager
from matplotlib.textpath import text_to_path
from matplotlib.ticker import MaxNLocator

from fedco.report.words import shorten

COLUMN, WIDE = 3.3, 6.8
"""Inches: one column of a two-column paper, and both."""
POINTS = 7
BLUE, ORANGE, GREY, INK = "#0072b2", "#d55e00", "#8c8c8c", "#222222"
COLOURS = (BLUE, ORANGE, "#009e73", "#cc79a7", "#e69f00", "#56b4e9", INK)
"""Okabe and Ito's palette for colour-blind readers, less its yellow, which is faint on white."""

_FALLBACKS = ("Noto Sans CJK SC", "Noto Sans CJK JP", "Noto Sans Devanagari", "Noto Sans Thai", "Arial Unicode MS")
_STYLE = {
    "font.size": POINTS,
    "axes.titlesize": POINTS + 1,
    "axes.titley": 1.0,  # a title that places itself measures every tick again
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e6e6e6",
    "grid.linewidth": 0.5,
    "lines.linewidth": 1.2,
    "lines.markersize": 3,
    "xtick.major.size": 2.5,
    "ytick.major.size": 2.5,
    "xtick.major.width": 0.6,
    "ytick.major.width": 0.6,
    "legend.frameon": False,
    "legend.columnspacing": 1.2,
    "legend.handletextpad": 0.5,
    "text.parse_math": False,
    "pdf.fonttype": 42,
    # The browser then draws the text, with its fonts for every script.
    "svg.fonttype": "none",
}
_drawing = RLock()


@contextmanager
def styled() -> Iterator[None]:
    """Matplotlib's defaults and our style, whatever the caller has set. The caller's settings come back after."""
    defaults = {key: value for key, value in matplotlib.rcParamsDefault.items() if key != "backend"}
    installed = {font.name for font in fontManager.ttflist}
    fonts = {"font.family": ["DejaVu Sans", *(name for name in _FALLBACKS if name in installed)]}
    settings: Any = defaults | _STYLE | fonts
    with _drawing, matplotlib.rc_context(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        yield


def panel(
    height: float = 1.55, *, left: float = 0.52, right: float = 0.14, bottom: float = 0.4, top: float = 0.22
) -> Axes:
    """Axes of `height` in a figure one column wide, with margins in inches.

    Margins are given because a layout engine would double the time that drawing takes.
    """
    total = bottom + height + top
    axes = Figure((COLUMN, total)).add_axes(
        (left / COLUMN, bottom / total, 1 - (left + right) / COLUMN, height / total)
    )
    axes.xaxis.set_label_coords(0.5, -(bottom - 0.16) / height)
    axes.yaxis.set_label_coords(-(left - 0.14) / (COLUMN - left - right), 0.5)
    return axes


def ticks(whole: bool = False) -> MaxNLocator:
    return MaxNLocator(6, steps=[1, 2, 5, 10], integer=whole, min_n_ticks=1 if whole else 2)


def legend_above(axes: Axes) -> None:
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, borderaxespad=0.2, borderpad=0.1)


def fit(names: Iterable[str], inches: float) -> tuple[list[str], float]:
    """Names as labels no wider than `inches`, and the width of the widest."""
    labels, widest = [], 0.0
    for name in names:
        most = int(inches * 25)
        while (width := _width(label := shorten(name, most))) > inches and most > 3:
            most = max(3, int(len(label) * inches / width))
        labels.append(label)
        widest = max(widest, width)
    return labels, widest


def _width(text: str) -> float:
    return float(text_to_path.get_text_width_height_descent(text, FontProperties(size=POINTS), False)[0]) / 72


def as_svg(figure: Figure, name: str) -> str:
    """An element for a page that holds several, so its ids are its own."""
    buffer = io.StringIO()
    with matplotlib.rc_context({"svg.hashsalt": name}):
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = buffer.getvalue()
    return re.sub(r'<g id="[^"]*"', "<g", svg[svg.index("<svg") :])


def as_pdf(figure: Figure, creator: str) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="pdf", dpi=300, metadata={"Creator": creator, "CreationDate": None})
    return buffer.getvalue()
