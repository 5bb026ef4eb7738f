"""Balanced accuracy, AUC and the confusion matrix, from counts that can be added up."""

from collections.abc import Mapping
from math import asinh
from typing import Any

import torch
from torch import Tensor

MOST_CLASSES = 100
BINS, MOST_ODDS = 4096, 40.0
"""Log-odds are counted in bins, which are narrowest around zero. Two rows in one bin are a tie."""


def tally(logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
    logits, classes = logits.cpu().double(), logits.shape[1]
    logs = logits.log_softmax(1)
    odds = (logs - (-logs.expm1()).log()).nan_to_num().clamp(-MOST_ODDS, MOST_ODDS)
    bins = ((odds.asinh() / asinh(MOST_ODDS) + 1) * ((BINS - 1) / 2)).round().long()
    each = torch.arange(classes)
    cells = (2 * each + (labels[:, None] == each)) * BINS + bins
    return {
        "confusion": torch.bincount(labels * classes + logits.argmax(1), minlength=classes**2).view(classes, classes),
        "odds": torch.bincount(cells.flatten(), minlength=classes * 2 * BINS).view(classes, 2, BINS),
    }


def auc(odds: Tensor) -> float | None:
    """The mean over the classes, each against the rest. None if the rows are all of one class."""
    others, own = odds.double().unbind(1)
    pairs = own.sum(1) * others.sum(1)
    won = (own * (others.cumsum(1) - others / 2)).sum(1)
    return float((won / pairs)[pairs > 0].mean()) if pairs.any() else None


def figures(confusion: Tensor, area: float | None) -> Mapping[str, Any]:
    right, rows = confusion.double().diagonal(), confusion.double().sum(1)
    return {
        "accuracy": float(right.sum() / rows.sum()),
        "balanced_accuracy": float((right / rows)[rows > 0].mean()),
        "auc": area,
        "confusion": confusion.long().tolist(),
    }
