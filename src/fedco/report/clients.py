"""The figures of a split."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm

from fedco.report.canvas import INK, POINTS, fit, panel, ticks
from fedco.report.charts import NAMED, how_to_read, profile, spread
from fedco.report.page import Fact, Listing, Page, Plate, Section
from fedco.report.skew import Split
from fedco.report.words import percent, shorten

CLIENT = ("Client", "Clients")
LISTED = 200
"""The most rows of a table on the page."""
_MOST_CELLS = 400
"""Along each side of the heatmap, which has about as many pixels on a screen."""


def partition_page(split: Split, settings: Mapping[str, Any]) -> Page:
    facts = [
        Fact("Clients", f"{len(split.names):,}", f"with {split.sizes.sum():,} training rows"),
        Fact("Rows a client", f"{np.median(split.sizes):,.0f}", f"median; {_span(split.sizes)}"),
        Fact("Classes a client", f"{np.median(split.held):g}", f"median of {len(split.classes)}; {_span(split.held)}"),
        Fact("Label entropy", f"{split.entropy.mean():.2f}", f"nats, mean; pooled {split.pooled_entropy:.2f}"),
        Fact("KL divergence", f"{split.divergence.mean():.2f}", "nats, mean; 0 without skew"),
    ]
    title = f"A split of {data_name(settings)}" if settings else "A split"
    return Page(title, split_words(settings) if settings else "", facts, [split_section(split)], settings)


def data_name(settings: Mapping[str, Any]) -> str:
    return shorten(str(settings["data"]).rstrip("/").rpartition("/")[2], 60)


def split_words(settings: Mapping[str, Any]) -> str:
    skew = f" with α = {settings['alpha']:g}" if settings["partition"] in ("dirichlet", "quantity") else ""
    return f"{settings['partition']} split{skew}, seed {settings['seed']}"


def split_section(split: Split, accuracies: Mapping[str, Sequence[float | None]] | None = None) -> Section:
    """`accuracies` are more columns for the table of clients."""
    names, ranked = split.names, how_to_read(len(split.names), "clients")
    pooled = ("Pooled labels", split.pooled_entropy)
    plates = [
        _heatmap(split),
        Plate(
            "sizes",
            profile(names, {"": split.sizes.astype(float)}, of=CLIENT, label="Training rows"),
            "Size",
            f"FedAvg counts each client in proportion to its rows.{ranked}",
        ),
        Plate(
            "entropy",
            profile(names, {"": split.entropy}, of=CLIENT, label="Label entropy (nats)", mark=pooled),
            "Label entropy",
            f"0 is a client with one class, and {np.log(len(split.classes)):.2f} one with all "
            f"{len(split.classes):,} in equal numbers.{ranked}",
        ),
        Plate(
            "divergence",
            profile(names, {"": split.divergence}, of=CLIENT, label="KL divergence (nats)"),
            "KL divergence from the pooled labels",
            f"0 is a client with the same mix of classes as all clients together. Higher is more skewed.{ranked}",
        ),
    ]
    return Section("The clients' data", plates, [_listing(split, accuracies or {})])


def _span(values: np.ndarray) -> str:
    return f"{values.min():,} to {values.max():,}"


def _listing(split: Split, accuracies: Mapping[str, Sequence[float | None]]) -> Listing:
    every = len(split.names) <= LISTED
    rows = [
        [split.names[client], *split.figures(client), *(percent(values[client]) for values in accuracies.values())]
        for client in (range(len(split.names)) if every else np.argsort(-split.divergence, kind="stable")[:LISTED])
    ]
    title = "Each client in numbers" if every else f"The {LISTED} most skewed clients in numbers"
    return Listing(title, ["Client", "Rows", "Classes", "Entropy", "KL divergence", *accuracies], rows)


def _heatmap(split: Split) -> Plate:
    clients, classes = split.counts.shape
    caption = "A row is a client. Darker is a larger share of its training rows, and white a class that it lacks."
    shares = split.shares
    if clients > NAMED:
        shares = shares[np.lexsort((-shares.max(1), shares.argmax(1)))]
        caption += " Clients are in the order of their largest class."
    if clients > _MOST_CELLS:
        # A mean of neighbours would look less skewed than any of them is.
        shares = shares[spread(clients, _MOST_CELLS)]
        caption += f" {_MOST_CELLS} of the {clients:,} are drawn, evenly spaced."
    if classes > _MOST_CELLS:
        shares = np.add.reduceat(shares, spread(classes + 1, _MOST_CELLS + 1)[:-1], axis=1)
        caption += " Neighbouring classes are added up."
    axes = _frame(split)
    image = axes.imshow(
        np.ma.masked_equal(100 * shares, 0),
        cmap=colormaps["Blues"].with_extremes(bad="white"),
        # The root keeps a class of a few rows apart from one of none.
        norm=PowerNorm(0.5, 0, 100 * shares.max()),
        aspect="auto",
        interpolation="none",
        extent=(-0.5, classes - 0.5, clients - 0.5, -0.5),
    )
    box = axes.get_position()
    bar = axes.figure.colorbar(image, cax=axes.figure.add_axes((box.x1 + 0.02, box.y0, 0.025, box.height)))
    bar.set_ticks(ticks())
    bar.ax.set_title("%", size=POINTS)
    bar.outline.set_linewidth(0.4)
    digits = len(str(split.counts.max()))
    size = min(POINTS - 1, box.width * axes.figure.bbox.width / axes.figure.dpi * 72 / classes / (0.68 * digits))
    if clients <= NAMED and size >= 4.5:
        caption += " Numbers count rows."
        for client, label in np.argwhere(split.counts):
            colour = "white" if shares[client, label] > 0.4 * shares.max() else INK
            axes.text(label, client, split.counts[client, label], ha="center", va="center", size=size, color=colour)
    return Plate("heatmap", axes, "Clients × classes", caption)


def _frame(split: Split) -> Axes:
    clients, classes = split.counts.shape
    rows, left = fit(split.names, 0.7) if clients <= NAMED else ([], 0.3)
    columns, below = fit(split.classes, 0.7) if classes <= 20 else ([], 0.0)
    upright = below > 1.9 / classes
    height = max(1.55, 0.125 * len(rows)) if rows else 2.0
    axes = panel(height, left=max(0.42, left + 0.3), right=0.48, bottom=below + 0.3 if upright else 0.4)
    if rows:
        axes.set_yticks(range(clients), rows)
    else:
        axes.yaxis.set_major_locator(ticks(whole=True))
    if columns:
        axes.set_xticks(range(classes), columns, rotation=90 if upright else 0)
    else:
        axes.xaxis.set_major_locator(ticks(whole=True))
    axes.set(xlabel="Class" if columns else "Class number", ylabel="Client" if rows else "Clients, sorted")
    axes.tick_params(length=0)
    axes.spines[:].set(visible=True, color="#bbbbbb")
    return axes
