"""Figures with a panel for each point of a comparison's sweep."""

from collections.abc import Sequence
from math import ceil

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedco.report.canvas import COLUMN, WIDE, fit

_ACROSS = 3


def grid(
    titles: Sequence[str], height: float, xlabel: str, ylabel: str = "", *, same_x: bool = False
) -> tuple[Figure, list[Axes]]:
    """A panel of about `height` inches for each title, on one vertical scale. Empty titles take no room."""
    across = 2 if len(titles) == 4 else min(len(titles), _ACROSS)
    down, width = ceil(len(titles) / across), COLUMN if across == 1 else WIDE
    figure = Figure((width, down * (height + (0.65 if any(titles) else 0.45))), layout="constrained")
    panels = list(figure.subplots(down, across, sharey=True, squeeze=False, gridspec_kw={"hspace": 0.1}).flat)
    for spare in panels[len(titles) :]:
        spare.remove()
    for index, (axes, title) in enumerate(zip(panels, fit(titles, 0.65 * width / across)[0], strict=False)):
        axes.set(title=title, xlabel=xlabel, ylabel="" if index % across else ylabel)
        if same_x and index:
            axes.sharex(panels[0])
    return figure, panels[: len(titles)]


def legend_below(figure: Figure, handles: Sequence[Artist], names: Sequence[str]) -> None:
    """The figure grows by the legend's height, so that its panels keep theirs."""
    labels, widest = fit(names, 2.2)
    across = max(1, min(len(labels), int(figure.get_figwidth() / (widest + 0.5))))
    figure.set_figheight(figure.get_figheight() + 0.15 * ceil(len(labels) / across) + 0.1)
    figure.legend(handles, labels, loc="outside lower center", ncols=across, handlelength=2.4)
