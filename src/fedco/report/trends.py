"""A comparison's lines: by round, and against a swept setting."""

import re
from collections.abc import Iterator, Sequence
from math import ceil
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fedco.report.canvas import COLOURS, INK, fit, ticks
from fedco.report.charts import along_rounds, by_round, spread, stroke
from fedco.report.grids import grid, legend_below
from fedco.report.page import Plate
from fedco.study.results import Cell, Comparison, spell, spell_value
from fedco.study.statistics import Row

Looks = dict[str, dict[str, Any]]
"""The methods of one figure, each with the style of its line."""
_MARKERS = "s^vDPX"
_MOST_POINTS = 120


def groups(comparison: Comparison) -> list[Looks]:
    """As many figures as it takes for no colour to repeat in one. Each has the baseline, in black."""
    rivals = [method for method in comparison.methods if method != comparison.baseline]
    count = max(1, ceil(len(rivals) / (len(COLOURS) - 1)))
    baseline = {comparison.baseline: {"color": INK, "linestyle": "-", "marker": "o"}}
    return [
        baseline | {rivals[index]: stroke(place) | {"marker": _MARKERS[place]} for place, index in enumerate(group)}
        for group in np.array_split(np.arange(len(rivals)), count)
    ]


def accuracy_curves(comparison: Comparison) -> list[Plate]:
    figures = list(_curves(comparison, "test_accuracy", 100, "Test accuracy (%)"))
    caption = "A line is the mean of the finished seeds, and its band runs from the lowest seed to the highest."
    if any(cell.result and not cell.summary for cell in comparison.cells):
        caption += " A thin line is one unfinished seed, with a cross where it diverged or failed."
    return _numbered("accuracy", _same_scale(figures), "Accuracy", caption)


def loss_curves(comparison: Comparison) -> list[Plate]:
    caption = "Each method has its own objective, so compare the lines' shapes and not their heights."
    return _numbered("loss", list(_curves(comparison, "train_loss", 1, "Training loss")), "Loss", caption)


def sweep_curves(comparison: Comparison, rows: Sequence[Row]) -> list[Plate]:
    caption = "The last round's mean with its 95% interval over seeds. The setting's values are evenly spaced."
    plates: list[Plate] = []
    for key in comparison.swept:
        values = list({spell_value(point[key]): point[key] for point in comparison.points}.values())
        if len(values) > 1 and any(row.accuracy for row in rows):
            values = sorted(values) if all(isinstance(value, int | float) for value in values) else values
            figures = [_against(key, values, rows, looks) for looks in groups(comparison)]
            name = re.sub(r"[^\w.]+", "-", f"accuracy by {key}")
            plates += _numbered(name, _same_scale(figures), f"Accuracy against {key}", caption)
    return plates


def _numbered(name: str, figures: Sequence[Figure], title: str, caption: str) -> list[Plate]:
    if len(figures) == 1:
        return [Plate(name, figures[0], title, caption)]
    return [
        Plate(f"{name}-{number}", figure, f"{title}, {number} of {len(figures)}", caption if number == 1 else "")
        for number, figure in enumerate(figures, 1)
    ]


def _same_scale(figures: list[Figure]) -> list[Figure]:
    limits = [figure.axes[0].get_ylim() for figure in figures if any(axes.has_data() for axes in figure.axes)]
    for figure in figures:
        figure.axes[0].set_ylim(max(np.min(limits), 0), min(np.max(limits), 100))
    return figures


def _finish(figure: Figure, looks: Looks) -> Figure:
    for axes in figure.axes:
        if not np.isfinite(axes.dataLim.intervaly).all():
            axes.text(0.5, 0.5, "No result", transform=axes.transAxes, ha="center", style="italic")
    legend_below(figure, [Line2D([], [], **look) for look in looks.values()], list(looks))
    return figure


def _curves(comparison: Comparison, key: str, scale: float, label: str) -> Iterator[Figure]:
    begun = [cell.result for cell in comparison.cells if cell.result]
    if not any(by_round(run, key) for run in begun):
        return
    for looks in groups(comparison):
        figure, panels = grid([spell(point) for point in comparison.points], 1.6, "Round", label)
        unfinished = []
        for axes, point in zip(panels, comparison.points, strict=True):
            for method, look in looks.items():
                cells = comparison.select(method, point)
                _band(axes, [by_round(cell.result, key, scale) for cell in cells if cell.result and cell.summary], look)
                unfinished += [(axes, cell, look) for cell in cells if not cell.summary]
            here = [cell.result for cell in comparison.cells if cell.result and cell.point == point]
            along_rounds(axes, max(run.config["rounds"] for run in here or begun))
        if key == "train_loss" and any(axes.has_data() for axes in panels):
            # A loss on its way to infinity would flatten every other line.
            panels[0].set_ylim(panels[0].get_ylim())
        for axes, cell, look in unfinished:
            _thread(axes, cell, key, scale, look)
        yield _finish(figure, looks)


def _band(axes: Axes, seeds: list[dict[int, float]], look: dict[str, Any]) -> None:
    if not seeds:
        return
    common = sorted(set(seeds[0]).intersection(*seeds))
    rounds = [common[index] for index in spread(len(common), _MOST_POINTS)]
    values = np.array([[seed[round] for round in rounds] for seed in seeds])
    axes.plot(rounds, values.mean(0), markevery=slice(None, None, -max(1, len(rounds) // 4)), lw=1, **look)
    if len(rounds) == 1:
        axes.vlines(rounds, values.min(0), values.max(0), color=look["color"], alpha=0.3)
    elif len(seeds) > 1:
        axes.fill_between(rounds, values.min(0), values.max(0), color=look["color"], alpha=0.13, linewidth=0)


def _thread(axes: Axes, cell: Cell, key: str, scale: float, look: dict[str, Any]) -> None:
    if cell.result and (values := by_round(cell.result, key, scale)):
        points = np.array(list(values.items()))[spread(len(values), _MOST_POINTS)]
        look = look | {"marker": "." if cell.status == "pending" else "x"}
        axes.plot(*points.T, lw=0.5, ms=4.5, markevery=[-1], **look)


def _against(key: str, values: list[Any], rows: Sequence[Row], looks: Looks) -> Figure:
    def others(row: Row) -> str:
        return spell({name: value for name, value in row.point.items() if name != key})

    titles = list(dict.fromkeys(map(others, rows)))
    figure, panels = grid(titles, 1.6, key, "Test accuracy (%)")
    labels = fit(map(spell_value, values), (2.6 if len(titles) == 1 else 1.9) / min(len(values), 4))[0]
    for axes, title in zip(panels, titles, strict=True):
        for place, (method, look) in enumerate(looks.items()):
            means, margins = np.full((2, len(values)), np.nan)
            for row in rows:
                if row.accuracy and (row.method, others(row)) == (method, title):
                    at = values.index(row.point[key])
                    means[at], margins[at] = 100 * row.accuracy.mean, 100 * (row.accuracy.margin or 0)
            # Side by side, so that the intervals do not hide each other.
            across = np.arange(len(values)) + 0.04 * (place - (len(looks) - 1) / 2)
            axes.errorbar(across, means, margins, lw=1, elinewidth=0.5, **look)
        axes.set_xticks(range(len(values)), labels, rotation=90 if len(values) > 5 else 0)
        axes.set_xlim(-0.4, len(values) - 0.6)
        axes.yaxis.set_major_locator(ticks())
        axes.grid(axis="y")
    return _finish(figure, looks)
