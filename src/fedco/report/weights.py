"""The figures of a method that weighs clients in its own way."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fedco.report.canvas import BLUE, COLUMN, GREY, fit, legend_above, panel, ticks
from fedco.report.charts import MARKED, along_rounds, spread, stroke
from fedco.report.page import Plate
from fedco.report.skew import Split

_LINES = 10


class Round(NamedTuple):
    number: int
    clients: np.ndarray
    weights: np.ndarray
    by_size: np.ndarray
    """The weights that FedAvg would have given the same clients."""

    @classmethod
    def of(cls, line: Mapping[str, Any], split: Split) -> "Round":
        clients = np.array(list(line["weights"]), int)
        sizes = split.sizes[clients]
        return cls(line["round"], clients, np.array(list(line["weights"].values())), sizes / sizes.sum())

    @property
    def ratios(self) -> np.ndarray:
        return self.weights / self.by_size


def weight_plates(metrics: Sequence[Mapping[str, Any]], split: Split, rounds: int) -> list[Plate]:
    lines = [line for line in metrics if line.get("weights")]
    if not lines:
        return []
    shown = [Round.of(lines[index], split) for index in spread(len(lines), 250)]
    few = len(shown[0].clients) == len(split.names) <= _LINES
    return [_lines(shown, split, rounds) if few else _bands(shown, rounds), _against_entropy(shown[-1], split)]


def _lines(shown: list[Round], split: Split, rounds: int) -> Plate:
    labels, width = fit((split.names[client] for client in shown[0].clients), 0.7)
    right = 0.8 + max(width, 0.1)
    axes = panel(right=right)
    weights = 100 * np.array([each.weights for each in shown])
    marker = "o" if len(shown) <= MARKED else None
    handles = []
    for index, share in enumerate(100 * shown[0].by_size):
        style = stroke(index)
        handles += axes.plot([each.number for each in shown], weights[:, index], marker=marker, ms=2, **style)
        # Beyond the last round, each line leads to the client's share by size.
        beyond = 1 + 0.22 / (COLUMN - 0.52 - right)
        place = {"transform": axes.get_yaxis_transform(), "clip_on": False, "color": style["color"]}
        axes.plot([1, beyond], [weights[-1, index], share], lw=0.5, marker="D", ms=2.5, markevery=[1], **place)
    axes.text(beyond, -0.045, "by\nsize", transform=axes.transAxes, ha="center", va="top")
    along_rounds(axes, rounds)
    axes.set(xlabel="Round", ylabel="Weight (%)", ylim=(0, 105 * max(weights.max() / 100, shown[0].by_size.max())))
    axes.figure.legend(handles, labels, title="Client", loc="upper right", labelspacing=0.35, borderpad=0)
    caption = "Each client's share of the average. The diamond at a line's end is its share by size, as under FedAvg."
    return Plate("weights", axes, "Aggregation weights", caption)


def _bands(shown: list[Round], rounds: int) -> Plate:
    axes = panel()
    numbers = [each.number for each in shown]
    low, lower, median, upper, high = np.array([np.percentile(each.ratios, [5, 25, 50, 75, 95]) for each in shown]).T
    axes.plot(numbers, median, color=BLUE, marker="o" if len(shown) <= MARKED else None, label="Median")
    # A band over a single round would have no width.
    across = numbers if len(shown) > 1 else [numbers[0] - 0.05, numbers[0] + 0.05]
    axes.fill_between(across, lower, upper, color=BLUE, alpha=0.3, linewidth=0, label="25–75%")
    axes.fill_between(across, low, high, color=BLUE, alpha=0.13, linewidth=0, label="5–95%")
    axes.axhline(1, color=GREY, linestyle="--", linewidth=0.9)
    along_rounds(axes, rounds)
    axes.set(xlabel="Round", ylabel="Weight ÷ share by size")
    legend_above(axes)
    caption = "Over each round's clients. At 1 a client counts as under FedAvg, and at 2 twice as much."
    return Plate("weights", axes, "Aggregation weights", caption)


def _against_entropy(last: Round, split: Split) -> Plate:
    axes = panel()
    shown = spread(len(last.clients), 1000)
    look = {"ms": 4} if len(shown) <= 50 else {"ms": 2.5, "alpha": 0.4}
    axes.plot(split.entropy[last.clients[shown]], last.ratios[shown], "o", color=BLUE, markeredgewidth=0, **look)
    axes.axhline(1, color=GREY, linestyle="--", linewidth=0.9)
    axes.xaxis.set_major_locator(ticks())
    axes.yaxis.set_major_locator(ticks())
    axes.set(xlabel="Label entropy (nats)", ylabel="Weight ÷ share by size")
    axes.grid(axis="y")
    caption = f"A dot is a client in round {last.number:,}. Above the dashed line it counts for more than under FedAvg."
    if len(shown) < len(last.clients):
        caption += f" {len(shown):,} of the {len(last.clients):,} are drawn."
    return Plate("weights-by-entropy", axes, "Who gains weight", caption)
