"""What the finishing steps share: they hide small groups of samples, and are undone if they do harm."""

from math import ceil

import numpy as np
from torch import Tensor

from fedco.methods.survey import Respondent, Survey
from fedco.models.weights import Weights

LEAST, LEAST_DRAWN = 5, 20
"""The fewest samples over which a client sends a sum, and the fewest that it draws where it has more."""
CHECK_SHARE, CHECK_ROWS = 0.1, 5000


def checked_rows(client: Respondent) -> np.ndarray:
    """A tenth of its rows, or fewer where the clients together would check more than `CHECK_ROWS`."""
    count = ceil(client.size * min(CHECK_SHARE, CHECK_ROWS / client.population))
    # The same at every question, and shuffled, since a file's labels may repeat with a period.
    return np.random.default_rng(client.size).permutation(client.size)[:count]


def fitted_rows(client: Respondent) -> np.ndarray:
    """The others. A step that was fitted to the checked rows would seem better than it is."""
    return np.delete(np.arange(client.size), checked_rows(client))


def drawn_rows(client: Respondent, count: int) -> np.ndarray:
    """About `count` of the fitted rows, or none if they are too few."""
    rows, count = client.rng.permutation(fitted_rows(client)), max(count, LEAST_DRAWN)
    # Sums over nearly the same rows would differ by a sum over few, so it is all of them or at most half.
    return rows[: count if len(rows) >= 2 * count else len(rows) if len(rows) >= LEAST else 0]


def count_right(client: Respondent) -> dict[str, Tensor]:
    """A client's share of `Survey.right`."""
    rows = checked_rows(client)
    return {"right": (client.rows.infer(client.weights, rows).logits.argmax(1) == client.labels[rows]).sum()}


def better(name: str, survey: Survey, old: Weights, new: Weights, margin: int = 1) -> Weights:
    """`new`, if it gets `margin` more of the checked training rows right."""
    before, after = survey.right(old), survey.right(new)
    if after >= before + margin:
        return new
    survey.note(f"{name} is undone: the model got {after} of the checked rows right with it, and {before} without.")
    return old
