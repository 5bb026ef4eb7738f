"""Columns from which a model would learn the training rows by heart, or read off the answer."""

import re

import numpy as np

_IDENTIFIER = re.compile(
    r"(?i:(^|[^a-z])(id|uid|uuid|mrn)$|^(id[^a-z].*|index|row|unnamed: ?0)$)|[a-z](Id|ID)$"
    r"|(?i:^(patient|subject|participant|record|case)[ _]?(no|nr|num|number)?$)"
)
_DATE = re.compile(r"(?i:(^|[^a-z])(date|timestamp)($|[^a-z]))|[a-z]Date$")
CONSTANT = "it has one value at most"
ENOUGH_ROWS = 20
"""Fewer may look like anything by chance."""


def reason_to_drop(name: str, values: np.ndarray, is_text: bool, labels: np.ndarray) -> str | None:
    """`values` are the training rows' numbers, or the codes of their texts."""
    distinct, pairs = _counts(values, labels)
    if distinct < 2:
        return CONSTANT
    if len(values) < ENOUGH_ROWS:
        return None
    if distinct == pairs == len(np.unique(labels)):
        return "it is a copy of the label"
    # A spreadsheet counts days from 1900, and an age_at_index_date is no date.
    if _DATE.search(name) and distinct > ENOUGH_ROWS / 2 and (is_text or np.nanmin(values) > 10_000):
        return "it looks like a date"
    # Numbered rows keep a near-even step, though the test rows are gone from between them.
    whole = not is_text and bool((values == values.round()).all())
    numbered = whole and distinct == len(values) and np.ptp(values) < 1.5 * len(values)
    named = bool(_IDENTIFIER.search(name)) and distinct > ENOUGH_ROWS / 2 and (is_text or whole)
    if numbered or named or (is_text and distinct > max(ENOUGH_ROWS, len(values) / 2)):
        return "it looks like an identifier" + " (give it to --group?)" * (named and distinct < len(values))
    return None


def decides_label(values: np.ndarray, labels: np.ndarray) -> bool:
    """Whether each of a few values occurs with one class alone."""
    distinct, pairs = _counts(values, labels)
    return len(values) >= ENOUGH_ROWS and distinct == pairs and 10 * distinct <= len(values)


def _counts(values: np.ndarray, labels: np.ndarray) -> tuple[int, int]:
    """Of distinct values, and of distinct pairs of a value and a label."""
    distinct, codes = np.unique(values, return_inverse=True)
    return len(distinct), len(np.unique(codes * (labels.max() + 1) + labels))
