"""How unevenly a split shares out the classes."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fedco.errors import UserError


@dataclass(frozen=True, repr=False, eq=False)
class Split:
    """Which client holds how many training rows of which class."""

    names: list[str]
    classes: list[str]
    counts: np.ndarray
    """Clients × classes."""

    @classmethod
    def of(cls, described: Mapping[str, Any]) -> "Split":
        """From the content of a run's `clients.json`."""
        try:
            names, classes = ([str(name) for name in described[key]] for key in ("names", "classes"))
            return cls(names, classes, np.array(described["counts"], np.int64).reshape(len(names), len(classes)))
        except (KeyError, TypeError, ValueError):
            raise UserError("This is no split: it needs names, classes, and counts as clients × classes.") from None

    @cached_property
    def sizes(self) -> np.ndarray:
        return self.counts.sum(1)

    @cached_property
    def held(self) -> np.ndarray:
        """How many classes each client has."""
        return np.count_nonzero(self.counts, axis=1)

    @cached_property
    def shares(self) -> np.ndarray:
        """Each class's share of each client's rows."""
        return self.counts / self.sizes.clip(1)[:, None]

    @cached_property
    def pooled(self) -> np.ndarray:
        """Each class's share of all rows."""
        return self.counts.sum(0) / self.sizes.sum()

    @cached_property
    def entropy(self) -> np.ndarray:
        """−Σ p ln p over each client's labels, in nats."""
        return _entropy(self.shares)

    @property
    def pooled_entropy(self) -> float:
        return float(_entropy(self.pooled))

    @cached_property
    def divergence(self) -> np.ndarray:
        """KL(client ‖ pooled) = Σ p ln(p / q), in nats. It is finite, since the pool has every client's classes."""
        return np.maximum(-self.entropy - self.shares @ _log(self.pooled), 0) + 0.0

    def figures(self, client: int) -> list[str]:
        """A client's rows, classes, entropy and divergence, for a table."""
        skew = self.entropy[client], self.divergence[client]
        return [f"{self.sizes[client]:,}", f"{self.held[client]:,}", *(f"{value:.3f}" for value in skew)]

    def __repr__(self) -> str:
        return f"Split(clients={len(self.names)}, classes={len(self.classes)}, rows={self.sizes.sum()})"


def _log(shares: np.ndarray) -> np.ndarray:
    return np.log(shares, out=np.zeros_like(shares), where=shares > 0)


def _entropy(shares: np.ndarray) -> np.ndarray:
    return np.abs((shares * _log(shares)).sum(-1))
