"""The inputs' scale under privacy: constants for pixels, and otherwise an estimate from a noisy histogram.

The bins are 0 and ±2^(k/2), so nothing need be known of a column's range.
"""

from collections.abc import Mapping, Sequence
from math import sqrt
from typing import Any

import numpy as np

from fedco.config import Config
from fedco.errors import UserError
from fedco.protect import budget, chance

PIXELS = 0.5, 0.25
_MAGNITUDES = 2 ** (np.arange(-40, 81) / 2)
CENTRES = np.concatenate([[0], _MAGNITUDES, -_MAGNITUDES])
SURE, REACH = 4, 16
"""A bin counts if it is so many deviations above the noise, and at most so many times as far out as the fullest."""
UNKNOWN = 0.0, 1e30
"""Makes the model all but ignore the input."""


def histograms(columns: Sequence[np.ndarray], config: Config) -> np.ndarray:
    """One client's, as columns × bins. Each row of a column counts once in all, or else each client does."""
    found = np.zeros((len(columns), len(CENTRES)))
    for counts, column in zip(found, columns, strict=True):
        for rows in np.array_split(column, 1 + column.size // (1 << 22)):
            values = rows[~np.isnan(rows)]
            with np.errstate(divide="ignore"):
                steps = np.rint(2 * np.log2(np.abs(values))).clip(-41, 80).astype(np.int64) + 41
            counts += np.bincount(
                np.where((values < 0) & (steps > 0), steps + len(_MAGNITUDES), steps), None, len(counts)
            )
        counts /= max(1, column.size) / (len(column) if config.private == "record" else 1)
    return noisy(found, config) if config.private == "record" else found


def noisy(counts: np.ndarray, config: Config) -> np.ndarray:
    return counts + _deviation(len(counts), config) * chance.normal(counts.shape).numpy()


def estimate(total: np.ndarray, clients: int, config: Config) -> list[list[float]]:
    """Each column's mean and deviation, from the sum of the clients' histograms."""
    by_record = config.private == "record"
    floor = SURE * _deviation(len(total), config) * sqrt(clients if by_record else 1)
    found = []
    for counts in total if by_record else noisy(total, config):
        counts = np.where(counts > floor, counts, 0)
        counts[np.abs(CENTRES) > REACH * abs(CENTRES[1 + counts[1:].argmax()])] = 0
        if not counts[1:].any():
            found.append([0.0, 1.0] if counts[0] else list(UNKNOWN))
            continue
        mean = float(np.average(CENTRES, weights=counts))
        # A bin's own values deviate from its centre by a tenth.
        found.append([mean, sqrt(np.average((CENTRES - mean) ** 2 + (CENTRES / 10) ** 2, weights=counts))])
    if found and all(tuple(one) == UNKNOWN for one in found):
        advice = "Raise --dp-epsilon" + ", or use --dp-unit record" * (not by_record)
        raise UserError(f"There are too few {config.private}s to learn the inputs' scale in private. {advice}.")
    return found


def width(kind: str, dtype: str, numbers: int) -> int:
    """How many scales are estimated: none for pixels, one for other arrays, and one for each column of `numbers`."""
    return numbers if kind == "table" else int(dtype != "uint8")


def described(columns: Sequence[Mapping[str, Any]], scale: Sequence[Sequence[float]]) -> list[dict[str, Any]]:
    """A table's columns with no figure of its rows but `scale`, which has one entry for each column of numbers."""
    found, numbers = [], iter(scale)
    for column in columns:
        inputs = len(column["categories"]) if "categories" in column else 1 + column["flagged"]
        mean, std = [0.0] * inputs, [1.0] * inputs
        if "categories" not in column:
            mean[0], std[0] = next(numbers)
        found.append({**column, "mean": mean, "std": std})
    return found


def _deviation(columns: int, config: Config) -> float:
    return budget.scale_noise(config) * sqrt(columns)
