"""A comparison's figures that have a row for each method."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedco.report.canvas import BLUE, GREY, INK, ORANGE, POINTS, fit, ticks
from fedco.report.grids import grid
from fedco.report.page import Plate
from fedco.report.words import byte_unit, shorten
from fedco.study.results import Cell, Comparison, spell
from fedco.study.statistics import Estimate, Row

_ROW = 0.15
"""Inches."""


def absent(cells: Sequence[Cell]) -> str:
    """How many of `cells` have no result, and why."""
    counts = Counter(cell.status for cell in cells if cell.status != "finished")
    return ", ".join(f"{count:,} {status}" for status, count in counts.items())


def standing_plates(comparison: Comparison, rows: Sequence[Row]) -> list[Plate]:
    plates = [_last_round(comparison, rows)] if any(row.accuracy for row in rows) else []
    return [*plates, _differences(comparison, rows)] if any(row.difference for row in rows) else plates


def weakest_plates(comparison: Comparison, rows: Sequence[Row]) -> list[Plate]:
    if not any(row.accuracy for row in rows):
        return []
    label = "Worst client (%)"
    figure = _bars(comparison, rows, label, lambda row: row.worst_client and 100 * row.worst_client.accuracy)
    worst = Plate("worst-client", figure, "The worst client", "The mean over seeds of the lowest client's accuracy.")
    return [_by_class(comparison, rows), worst]


def cost_plates(comparison: Comparison, rows: Sequence[Row]) -> list[Plate]:
    costs = [row.per_round for row in rows if row.per_round]
    if not costs:
        return []
    figure = _bars(comparison, rows, "Seconds a round", lambda row: row.per_round and row.per_round.seconds)
    caption = "Of training, by the clock, so whatever else the machine was doing counts too."
    plates = [Plate("seconds", figure, "Time", caption)]
    if most := max(cost.bytes for cost in costs):
        size, unit = byte_unit(most)
        figure = _bars(comparison, rows, f"{unit} a round", lambda row: row.per_round and row.per_round.bytes / size)
        plates.append(Plate("bytes", figure, "Traffic", "To and from all of a round's clients."))
    return plates


def _last_round(comparison: Comparison, rows: Sequence[Row]) -> Plate:
    figure, panels = _ladder(comparison, "Test accuracy (%)")
    shown = []
    for axes, here in zip(panels, _by_point(comparison, rows), strict=True):
        for place, row in enumerate(here):
            seeds = [100 * cell.summary["test_accuracy"] for cell in row.cells if cell.summary]
            axes.plot(seeds, [place] * len(seeds), "|", color=GREY, ms=6, markeredgewidth=0.7)
            _interval(axes, place, row.accuracy, INK if row.method == comparison.baseline else BLUE)
            _remark(axes, place, absent(row.cells))
            shown += seeds
    _focus(panels[0], [row.accuracy for row in rows if row.accuracy], shown, least=0)
    caption = "A dot is the mean of the finished seeds, a bar its 95% interval, and a grey tick one seed."
    return Plate("last-round", figure, "Accuracy after the last round", caption)


def _differences(comparison: Comparison, rows: Sequence[Row]) -> Plate:
    figure, panels = _ladder(comparison, "Difference (points)")
    for axes, here in zip(panels, _by_point(comparison, rows), strict=True):
        axes.axvline(0, color=INK, linewidth=0.7)
        for place, row in enumerate(here):
            if row.method == comparison.baseline and row.finished:
                _interval(axes, place, Estimate(0, None, row.finished), INK)
            _interval(axes, place, row.difference, *_verdict(row.difference))
            _remark(axes, place, absent(row.cells))
    _focus(panels[0], [row.difference for row in rows if row.difference], [0], least=-100)
    caption = (
        f"Each seed's accuracy less that of {shorten(comparison.baseline, 60)} on the same seed: the mean and its 95% "
        "interval. A filled dot's interval excludes 0. Intervals are not widened for the number of methods."
    )
    return Plate("differences", figure, "Paired differences", caption)


def _focus(axes: Axes, estimates: Sequence[Estimate], kept: Sequence[float], least: float) -> None:
    """Let a far wider interval than the rest, as two seeds give, run off the edge instead of squeezing them."""
    cap = 3 * float(np.median([each.margin for each in estimates if each.margin] or [0]))
    ends = [100 * (each.mean + side * min(each.margin or 0, cap)) for each in estimates for side in (-1, 1)]
    low, high = max(min(*ends, *kept), least), min(max(*ends, *kept), 100)
    margin = 0.05 * (high - low) or 1
    axes.set_xlim(low - margin, high + margin)


def _by_point(comparison: Comparison, rows: Sequence[Row]) -> list[list[Row]]:
    return [[row for row in rows if row.point == point] for point in comparison.points]


def _ladder(comparison: Comparison, label: str, same_x: bool = True) -> tuple[Figure, list[Axes]]:
    methods = comparison.methods
    titles = [spell(point) for point in comparison.points]
    figure, panels = grid(titles, max(0.7, _ROW * len(methods)), label, same_x=same_x)
    panels[0].set_yticks(range(len(methods)), fit(methods, 1.25)[0])
    panels[0].set_ylim(len(methods) - 0.5, -0.5)
    for axes in panels:
        axes.tick_params(axis="y", length=0)
        axes.xaxis.set_major_locator(ticks())
        if same_x:
            axes.grid(axis="x")
            # Stripes lead the eye from a name to its row in the last panel.
            striped = range(1, len(methods), 2)
            axes.barh(striped, 1, 1, color="#f3f5f7", zorder=0, transform=axes.get_yaxis_transform())
    return figure, panels


def _interval(axes: Axes, place: int, value: Estimate | None, colour: str, filled: bool = True) -> None:
    if value:
        middle, margin = 100 * value.mean, 100 * (value.margin or 0)
        across, face = [middle - margin, middle, middle + margin], colour if filled else "white"
        axes.plot(across, [place] * 3, "o-", markevery=[1], color=colour, mfc=face, ms=4, solid_capstyle="butt")


def _verdict(difference: Estimate | None) -> tuple[str, bool]:
    if difference and difference.margin is not None and abs(difference.mean) > difference.margin:
        return BLUE if difference.mean > 0 else ORANGE, True
    return GREY, False


def _remark(axes: Axes, place: int, text: str) -> None:
    if text:
        beside = axes.get_yaxis_transform()
        axes.annotate(text, (1, place), (3, 0), beside, "offset points", va="center", size=POINTS - 1, style="italic")


def _bars(comparison: Comparison, rows: Sequence[Row], label: str, value: Callable[[Row], float | None]) -> Figure:
    figure, panels = _ladder(comparison, label)
    for axes, here in zip(panels, _by_point(comparison, rows), strict=True):
        known = [(place, found) for place, row in enumerate(here) if (found := value(row)) is not None]
        colours = [INK if here[place].method == comparison.baseline else BLUE for place, _ in known]
        bars = axes.barh([place for place, _ in known], [found for _, found in known], 0.7, color=colours)
        axes.bar_label(
            bars, fmt=lambda found: f"{found:,.0f}" if found >= 100 else f"{found:.3g}", padding=2, size=POINTS - 1
        )
    panels[0].set_xlim(0, 1.2 * max(value(row) or 0 for row in rows) or 1)
    return figure


def _by_class(comparison: Comparison, rows: Sequence[Row]) -> Plate:
    figure, panels = _ladder(comparison, "Class number", same_x=False)
    # A sweep over data sets gives each panel classes of its own.
    for axes, here in zip(panels, _by_point(comparison, rows), strict=True):
        classes = next((cell.summary["classes"] for row in here for cell in row.cells if cell.summary), None)
        if not classes:
            axes.set(xticks=[], xlabel="")
            continue
        means = np.full((len(here), len(classes)), np.nan)
        for place, row in enumerate(here):
            if seeds := [cell.summary["class_accuracy"] for cell in row.cells if "class_accuracy" in cell.summary]:
                means[place] = 100 * np.array(seeds, float).mean(0)
        image = axes.imshow(means, colormaps["cividis"], vmin=0, vmax=100, aspect="auto", interpolation="none")
        if len(classes) <= 12:
            axes.set_xticks(range(len(classes)), fit(classes, 0.7)[0], rotation=90)
            axes.set_xlabel("")
    figure.set_figheight(figure.get_figheight() + 0.4 * panels[0].get_gridspec().nrows)  # type: ignore[union-attr]
    figure.colorbar(image, ax=panels, label="Test accuracy (%)", fraction=0.04, pad=0.02, aspect=25)
    caption = "The mean over the finished seeds. Dark is a class that the method has lost, and white has no result."
    return Plate("class-accuracy", figure, "Accuracy by class", caption)
