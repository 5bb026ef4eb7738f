"""From cells to a row of figures for each method at each point of the sweep."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from math import sqrt
from statistics import fmean, stdev
from typing import Any, NamedTuple

from scipy.special import stdtrit

from fedco.study.results import Cell, Comparison, Point

TARGET_SHARE = 0.9
"""Unless the user sets one, the target is this share of the baseline's mean accuracy at the same point."""


class Estimate(NamedTuple):
    """A mean, and half the width of its 95% confidence interval. One value gives no interval."""

    mean: float
    margin: float | None
    count: int  # type: ignore[assignment]


class Cost(NamedTuple):
    rounds: float
    seconds: float
    """Of training, without evaluation."""
    bytes: float
    """Sent down and up."""


class Worst(NamedTuple):
    name: str
    accuracy: float


@dataclass(frozen=True)
class Row:
    """One method at one point. Figures are over the finished seeds, and None where there is none."""

    method: str
    point: Point
    cells: list[Cell]
    finished: int
    accuracy: Estimate | None
    validation: Estimate | None
    difference: Estimate | None
    """From the baseline, over the seeds that both finished. None for the baseline itself."""
    target: float | None
    reached: int
    to_target: Cost | None
    """The mean over the seeds that reached the target."""
    worst_class: Worst | None
    """The mean of each seed's lowest accuracy, with the name that was lowest most often."""
    worst_client: Worst | None
    own_accuracy: Estimate | None
    per_round: Cost | None


def estimate(values: Iterable[float | None]) -> Estimate | None:
    """By Student's t, over the values that are not None."""
    known = [value for value in values if value is not None]
    if not known:
        return None
    count = len(known)
    margin = float(stdtrit(count - 1, 0.975)) * stdev(known) / sqrt(count) if count > 1 else None
    return Estimate(fmean(known), margin, count)


def rows(comparison: Comparison) -> list[Row]:
    return [_row(comparison, method, point) for point in comparison.points for method in comparison.methods]


def target(comparison: Comparison, point: Point) -> float | None:
    """None while the default has no finished cell of the baseline to go by."""
    if comparison.target is not None:
        return comparison.target
    baseline = estimate(_accuracies(comparison, comparison.baseline, point).values())
    return TARGET_SHARE * baseline.mean if baseline else None


def cost_to(cell: Cell, accuracy: float | None) -> Cost | None:
    """What a finished cell had spent at its first evaluation of at least `accuracy`."""
    if accuracy is not None and cell.result and cell.summary:
        for done, line in enumerate(cell.result.metrics, 1):
            if line.get("test_accuracy", -1) >= accuracy:
                return _spent(cell.result.metrics[:done])
    return None


def cost_per_round(cell: Cell) -> Cost | None:
    if not (cell.result and cell.summary):
        return None
    total = _spent(cell.result.metrics)
    return Cost(1, total.seconds / total.rounds, total.bytes / total.rounds) if total.rounds else None


def worst_class(cell: Cell) -> Worst | None:
    return _lowest(cell.summary.get("classes", []), cell.summary.get("class_accuracy", []))


def worst_client(cell: Cell) -> Worst | None:
    scores = cell.summary.get("client_accuracy")
    return _lowest(cell.result.clients()["names"], scores) if cell.result and scores else None


def own_accuracy(cell: Cell) -> float | None:
    """The mean over clients of their own models' accuracy, for methods that leave each client one."""
    known = [score for score in cell.summary.get("own_accuracy", []) if score is not None]
    return fmean(known) if known else None


def _row(comparison: Comparison, method: str, point: Point) -> Row:
    cells = comparison.select(method, point)
    ours, theirs = (_accuracies(comparison, name, point) for name in (method, comparison.baseline))
    paired = [ours[seed] - theirs[seed] for seed in ours if seed in theirs and method != comparison.baseline]
    goal = target(comparison, point)
    costs = [cost for cell in cells if (cost := cost_to(cell, goal))]
    return Row(
        method=method,
        point=point,
        cells=cells,
        finished=len(ours),
        accuracy=estimate(ours.values()),
        validation=estimate(cell.summary.get("validation_accuracy") for cell in cells),
        difference=estimate(paired),
        target=goal,
        reached=len(costs),
        to_target=_mean_cost(costs),
        worst_class=_mean_worst(map(worst_class, cells)),
        worst_client=_mean_worst(map(worst_client, cells)),
        own_accuracy=estimate(map(own_accuracy, cells)),
        per_round=_mean_cost([cost for cell in cells if (cost := cost_per_round(cell))]),
    )


def _accuracies(comparison: Comparison, method: str, point: Point) -> dict[int, float]:
    return {cell.seed: cell.summary["test_accuracy"] for cell in comparison.select(method, point) if cell.summary}


def _spent(lines: list[dict[str, Any]]) -> Cost:
    sent = sum(line.get("bytes_down", 0) + line.get("bytes_up", 0) for line in lines)
    return Cost(len(lines), sum(line["seconds"] for line in lines), sent)


def _lowest(names: list[str], scores: list[float | None]) -> Worst | None:
    known = [Worst(name, score) for name, score in zip(names, scores, strict=False) if score is not None]
    return min(known, key=lambda found: found.accuracy, default=None)


def _mean_cost(costs: list[Cost]) -> Cost | None:
    return Cost(*map(fmean, zip(*costs, strict=True))) if costs else None


def _mean_worst(each_seed: Iterable[Worst | None]) -> Worst | None:
    known = sorted(filter(None, each_seed), key=lambda found: found.accuracy)
    if not known:
        return None
    # Among names that are as frequent, the one with the lowest accuracy comes first.
    name = Counter(found.name for found in known).most_common(1)[0][0]
    return Worst(name, fmean(found.accuracy for found in known))
