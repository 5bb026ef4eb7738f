"""The two kinds of chart that recur: values by round, and a value for each class or client."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from fedco.records import Result
from fedco.report.canvas import COLOURS, GREY, INK, fit, legend_above, panel, ticks

NAMED = 24
"""The most classes or clients that a figure names one by one."""
MARKED = 20
"""The most points of a curve that get a marker each."""
_DASHES = ("-", "--", ":", "-.")


def by_round(run: Result, key: str, scale: float = 1) -> dict[int, float]:
    return {line["round"]: scale * line[key] for line in run.metrics if key in line}


def stroke(index: int) -> dict[str, Any]:
    """Lines differ in dash as well as colour, so that they stay apart in grey print."""
    return {"color": COLOURS[index % len(COLOURS)], "linestyle": _DASHES[index % len(_DASHES)]}


def along_rounds(axes: Axes, rounds: int) -> None:
    margin = max(0.03 * rounds, 0.15)
    axes.set_xlim(1 - margin, rounds + margin)
    axes.xaxis.set_major_locator(ticks(whole=True))
    axes.yaxis.set_major_locator(ticks())
    axes.grid(axis="y")


def curves(series: Mapping[str, Mapping[int, float]], rounds: int, label: str) -> Axes:
    """A line for each of `series` that has a value. A series maps rounds to values."""
    axes = panel()
    series = {name: values for name, values in series.items() if values}
    for index, (name, values) in enumerate(series.items()):
        marker = "o" if len(values) <= MARKED else None
        axes.plot(list(values), list(values.values()), marker=marker, label=name, clip_on=False, **stroke(index))
    along_rounds(axes, rounds)
    axes.set(xlabel="Round", ylabel=label)
    if len(series) > 1:
        legend_above(axes)
    return axes


def profile(
    names: Sequence[str],
    series: Mapping[str, np.ndarray],
    *,
    of: tuple[str, str],
    label: str,
    mark: tuple[str, float] | None = None,
    most: float | None = None,
) -> Axes:
    """Named bars for a few things, and for many their values in rising order. `of` is what one and several are."""
    few = len(names) <= NAMED
    axes = _bars(names, series, of[0]) if few else _ranked(series, of[1])
    values, line = (axes.xaxis, axes.axvline) if few else (axes.yaxis, axes.axhline)
    if mark:
        line(mark[1], color=INK, linestyle="--", linewidth=0.7, label=mark[0], clip_on=False)
    (axes.set_xlim if few else axes.set_ylim)(0, most)
    values.set_label_text(label)
    values.set_major_locator(ticks())
    values.grid(True)
    if mark or len(series) > 1:
        legend_above(axes)
    return axes


def how_to_read(count: int, plural: str) -> str:
    """The sentence that a caption needs when `profile` ranks."""
    return "" if count <= NAMED else f" The {count:,} {plural} are in rising order."


def _bars(names: Sequence[str], series: Mapping[str, np.ndarray], noun: str) -> Axes:
    labels, width = fit(names, 1.0)
    axes = panel(max(1.55, 0.125 * len(names)), left=max(0.52, width + 0.3))
    rows, thickness = np.arange(len(names)), 0.76 / len(series)
    for index, (name, values) in enumerate(series.items()):
        # One outline for all the bars draws in a tenth of the time that a patch for each takes.
        starts = rows - 0.38 + index * thickness
        heights = np.column_stack([values, np.full(len(names), np.nan)]).ravel()[:-1]
        axes.stairs(
            heights,
            np.column_stack([starts, starts + thickness]).ravel(),
            orientation="horizontal",
            fill=True,
            color=COLOURS[index],
            label=name if len(series) > 1 else None,
        )
    for row in np.flatnonzero(np.isnan(list(series.values())).all(0)):
        axes.text(0, int(row), " no test rows", va="center", color=GREY, style="italic")
    axes.set_yticks(rows, labels)
    axes.set(ylim=(len(names) - 0.4, -0.6), ylabel=noun)
    axes.tick_params(axis="y", length=0)
    return axes


def _ranked(series: Mapping[str, np.ndarray], plural: str) -> Axes:
    axes = panel()
    for index, (name, values) in enumerate(series.items()):
        ordered = np.sort(values[~np.isnan(values)])
        shown = ordered[spread(len(ordered), 500)]
        label = name if len(series) > 1 else None
        axes.plot(np.linspace(0, 100, len(shown)), shown, label=label, clip_on=False, **stroke(index))
    axes.set(xlim=(0, 100), xlabel=f"{plural}, lowest first (%)")
    return axes


def spread(count: int, most: int) -> np.ndarray:
    """At most `most` evenly spaced indices below `count`, with the first and the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)
