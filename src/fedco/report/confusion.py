"""Confusion matrices, and the section on sites."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedco.report.canvas import INK, fit, panel
from fedco.report.charts import NAMED
from fedco.report.page import Listing, Plate, Section
from fedco.study.sites import MODELS, sites_table

WRITTEN = 12
"""The most classes whose cells show their counts."""


def confusion_plate(confusion: list[list[int]], classes: Sequence[str]) -> Plate:
    names, widest = fit(classes[:NAMED], 0.75)
    turned = widest * len(classes) > 2 and len(classes) <= NAMED
    counts, axes = np.array(confusion), panel(2.2, left=1.05, bottom=1.05 if turned else 0.4)
    shares = counts / counts.sum(1, keepdims=True).clip(1)
    edges = np.arange(len(classes) + 1) - 0.5
    axes.pcolormesh(edges, edges, shares, cmap="Blues", vmin=0, vmax=1, rasterized=len(classes) > NAMED)
    axes.invert_yaxis()
    if len(classes) <= NAMED:
        axes.set_xticks(range(len(classes)), names, rotation=90 * turned)
        axes.set_yticks(range(len(classes)), names)
    for (row, column), count in np.ndenumerate(counts) if len(classes) <= WRITTEN else ():
        colour = "white" if shares[row, column] > 0.55 else INK
        axes.text(column, row, str(count), ha="center", va="center", color=colour, size=min(8, 55 / len(classes)))
    axes.set(xlabel="Predicted class", ylabel="True class")
    return Plate("confusion", axes, "Confusion", "Test rows. A darker cell holds more of its true class's rows.")


def sites_section(sites: list[Mapping[str, Any]], classes: Sequence[str]) -> Section:
    if not sites:
        return Section("Sites")
    table = sites_table(sites)
    listings = [Listing("Each site on its test rows", table.headings, table.rows, table.notes, folded=False)]
    if len(classes) <= NAMED:
        rows = [
            [site["name"], name, true, *map(str, counts)]
            for site in sites
            for model, name in MODELS.items()
            for true, counts in zip(classes, (site.get(model) or {}).get("confusion", ()), strict=False)
        ]
        headings = ["Site", "Model", "True class", *(f"Predicted {name}" for name in classes)]
        listings.append(Listing("Each site's confusion", headings, rows, numeric=[False] * 3 + [True] * len(classes)))
    return Section("Sites", listings=listings)
