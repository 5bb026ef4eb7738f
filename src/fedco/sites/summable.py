"""What sites say of their data, as whole numbers that a secure sum can add."""

from fractions import Fraction

import numpy as np
import torch

from fedco.engine.sums import Sum
from fedco.sites.agreement import Spread, Tally

UNIT, LIMBS = 2**256, 18
"""A column's sum and its sum of squares, of any float32 values, are exact enough in so many pieces of 32 bits."""


def of(report: Tally | Spread) -> Sum:
    total = Sum()
    if isinstance(report, Tally):
        total.put("rows", np.array([report.rows, report.validation_rows, report.test_rows]))
        total.put("classes", np.array(report.classes, np.int64))
        total.add("histograms", torch.tensor(report.histograms, dtype=torch.float64), factor=2**-16)
        for index, counts in enumerate(report.categories):
            total.put(f"categories {index}", np.array(counts, np.int64))
    for index, spread in enumerate(report.spreads if isinstance(report, Tally) else [report]):
        pairs = zip(map(Fraction, spread.mean), map(Fraction, spread.variance), strict=True)
        sums = [round(UNIT * spread.rows * moment) for mean, variance in pairs for moment in (mean, variance + mean**2)]
        total.put(f"spread {index}", np.array([spread.rows, *(limb for value in sums for limb in _limbs(value))]))
    return total


def tally(total: Sum) -> Tally:
    rows, validation_rows, test_rows = total.values["rows"].tolist()
    return Tally(
        rows=rows,
        validation_rows=validation_rows,
        test_rows=test_rows,
        classes=total.values["classes"].tolist(),
        spreads=spreads(total),
        categories=_numbered(total, "categories"),
        histograms=total.read("histograms", 2**-16).tolist(),
    )


def spreads(total: Sum) -> list[Spread]:
    found = []
    for rows, *limbs in _numbered(total, "spread"):
        wholes = [
            sum(limb << 32 * i for i, limb in enumerate(limbs[at : at + LIMBS])) for at in range(0, len(limbs), LIMBS)
        ]
        means, squares = ([Fraction(whole, UNIT * max(rows, 1)) for whole in wholes[first::2]] for first in (0, 1))
        variance = [max(float(square - mean**2), 0.0) for mean, square in zip(means, squares, strict=True)]
        found.append(Spread(rows=rows, mean=list(map(float, means)), variance=variance))
    return found


def _limbs(value: int) -> list[int]:
    """The last has the sign."""
    return [(value >> 32 * i) % 2**32 for i in range(LIMBS - 1)] + [value >> 32 * (LIMBS - 1)]


def _numbered(total: Sum, name: str) -> list[list[int]]:
    count = sum(key.startswith(f"{name} ") for key in total.values)
    return [total.values[f"{name} {index}"].tolist() for index in range(count)]
