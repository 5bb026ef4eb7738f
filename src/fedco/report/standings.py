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
from fedco.report.words import byte_unit
from fedco.study.results import Cell, Comparison, spell
from fedco.study.statistics import Estimate, Row

_ROW = 0.15
"""Inches."""


def standing_plates(comparison: Comparison, rows: Sequence[Row]) -> list[Plate]:
    plates = []
    if any(row.accuracy for row in rows):
        figure, panels = _ladder(comparison, comparison.methods, "Test accuracy (%)")
        for axes, here in zip(panels, _by_point(comparison, rows), strict=True):
            for place, row in enumerate(here):
                seeds = [100 * cell.summary["test_accuracy"] for cell in row.cells if cell.summary]
                axes.plot(seeds, [place] * len(seeds), "|", color=GREY, ms=6, markeredgewidth=0.7)
                _interval(axes, place, row.accuracy, INK if row.method == comparison.baseline else BLUE)
            _remarks(axes, [_absent(row.cells) for row in here])
        low, high = panels[0].get_xlim()
        panels[0].set_xlim(max(low, 0), min(high, 100))
        caption = "A dot is the mean of the finished seeds, a bar its 95% interval, and a grey tick one seed."
        plates.append(Plate("last-round", figure, "Accuracy after the last round", caption))
    if any(row.difference for row in rows):
        rivals = [method for method in comparison.methods if method != comparison.baseline]
        figure, panels = _ladder(comparison, rivals, "Gain over the baseline (points)")
        for axes, here in zip(panels, _by_point(comparison, [r for r in rows if r.method in rivals]), strict=True):
            axes.axvline(0, color=INK, linewidth=0.7)
            for place, row in enumerate(here):
                _interval(axes, place, row.difference, *_verdict(row.difference))
            _remarks(axes, [_pairs(row) for row in here])
        caption = (
            f"Each seed's accuracy less that of {comparison.baseline} on the same seed: the mean and its 95% interval. "
            "A filled dot's interval excludes 0. Intervals are not widened for the number of methods."
        )
        plates.append(Plate("differences", figure, "Paired differences", caption))
    return plates


def weakest_plates(comparison: Comparison, rows: Sequence[Row]) -> list[Plate]:
    if not any(row.accuracy for row in rows):
        return []
    label = "Worst client's accuracy (%)"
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


def _by_point(comparison: Comparison, rows: Sequence[Row]) -> list[list[Row]]:
    return [[row for row in rows if row.point == point] for point in comparison.points]


def _ladder(
    comparison: Comparison, methods: Sequence[str], label: str, same_x: bool = True
) -> tuple[Figure, list[Axes]]:
    titles = [spell(point) for point in comparison.points]
    figure, panels = grid(titles, max(0.7, _ROW * len(methods)), label, same_x=same_x)
    panels[0].set_yticks(range(len(methods)), fit(methods, 1.25)[0])
    panels[0].set_ylim(len(methods) - 0.5, -0.5)
    for axes in panels:
        axes.tick_params(axis="y", length=0)
        axes.xaxis.set_major_locator(ticks())
        axes.grid(axis="x", visible=same_x)
    return figure, panels


def _interval(axes: Axes, place: int, value: Estimate | None, colour: str, filled: bool = True) -> None:
    if value:
        middle, margin = 100 * value.mean, 100 * (value.margin or 0)
        look = {"color": colour, "markerfacecolor": colour if filled else "white", "ms": 4, "solid_capstyle": "butt"}
        axes.plot([middle - margin, middle, middle + margin], [place] * 3, marker="o", markevery=[1], **look)  # type: ignore[arg-type]


def _verdict(difference: Estimate | None) -> tuple[str, bool]:
    if difference and difference.margin is not None and abs(difference.mean) > difference.margin:
        return BLUE if difference.mean > 0 else ORANGE, True
    return GREY, False


def _absent(cells: Sequence[Cell]) -> str:
    counts = Counter(cell.status for cell in cells if cell.status != "finished")
    return ", ".join(f"{count} {status}" for status, count in counts.items())


def _pairs(row: Row) -> str:
    count = row.difference.count if row.difference else 0
    return _absent(row.cells) or ("" if count == len(row.cells) else f"{count} of {len(row.cells)} pairs")


def _remarks(axes: Axes, remarks: Sequence[str]) -> None:
    for place, remark in enumerate(remarks):
        if remark:
            look = {"va": "center", "size": POINTS - 1, "style": "italic", "color": "#595959"}
            axes.annotate(remark, (1, place), (3, 0), axes.get_yaxis_transform(), "offset points", **look)  # type: ignore[arg-type]


def _bars(comparison: Comparison, rows: Sequence[Row], label: str, value: Callable[[Row], float | None]) -> Figure:
    figure, panels = _ladder(comparison, comparison.methods, label)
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
    figure, panels = _ladder(comparison, comparison.methods, "Class number", same_x=False)
    # A sweep over data sets gives each panel classes of its own.
    for axes, here in zip(panels, _by_point(comparison, rows), strict=True):
        classes = next((cell.summary["classes"] for row in here for cell in row.cells if cell.summary), None)
        if not classes:
            axes.set(xticks=[], xlabel="")
            continue
        means = np.full((len(here), len(classes)), np.nan)
        for place, row in enumerate(here):
            if seeds := [cell.summary["class_accuracy"] for cell in row.cells if cell.summary]:
                means[place] = 100 * np.array(seeds, float).mean(0)
        image = axes.imshow(means, colormaps["cividis"], vmin=0, vmax=100, aspect="auto", interpolation="none")
        if len(classes) <= 12:
            axes.set_xticks(range(len(classes)), fit(classes, 0.7)[0], rotation=90)
            axes.set_xlabel("")
    figure.set_figheight(figure.get_figheight() + 0.4 * panels[0].get_gridspec().nrows)  # type: ignore[union-attr]
    figure.colorbar(image, ax=panels, label="Test accuracy (%)", fraction=0.04, pad=0.02, aspect=25)
    caption = "The mean over the finished seeds. Dark is a class that the method has lost, and white has no result."
    return Plate("class-accuracy", figure, "Accuracy by class", caption)
