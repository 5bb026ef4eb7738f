"""What the server knows of the clients' rows: how many there are, and never the rows themselves."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedco.config import Config
from fedco.engine.job import Job


@dataclass(frozen=True)
class Census:
    names: list[str]
    classes: tuple[str, ...]
    sizes: np.ndarray
    counts: np.ndarray | None
    """Training rows as clients × classes, unless a protection hides those."""
    test_rows: int
    validation_rows: int
    own_tests: np.ndarray | None
    """Each client's test rows, where those have owners."""

    @classmethod
    def of(cls, job: Job) -> "Census":
        data, clients, classes = job.data, len(job.shards), len(job.data.classes)
        cells = np.repeat(np.arange(clients), np.diff(job.shards.bounds)) * classes + data.train.y[job.shards.rows]
        counts = np.bincount(cells, minlength=clients * classes).reshape(clients, classes)
        own = None if (owners := job.test_owners()) is None else np.bincount(owners, minlength=clients)
        whole = cls(job.client_names(), data.classes, counts.sum(1), counts, len(data.test.y), len(job.validation), own)
        return whole.under(job.config)

    def under(self, config: Config) -> "Census":
        """Without what the protections hide. Under a secure sum, all clients pass for equally large."""
        if not config.hides_clients:
            return self
        sizes = evenly(int(self.sizes.sum()), len(self.names)) if config.secure_sum else self.sizes
        return replace(self, sizes=sizes, counts=None, own_tests=None)

    def describe(self) -> dict[str, Any]:
        """As `clients.json` holds it."""
        counts = {} if self.counts is None else {"counts": self.counts.tolist()}
        return {"names": self.names, "classes": list(self.classes), **counts}


def evenly(rows: int, clients: int) -> np.ndarray:
    return (rows + np.arange(clients)) // clients


def largest_first(clients: np.ndarray, sizes: np.ndarray) -> list[int]:
    """So that no worker starts a long one late."""
    return clients[np.argsort(-sizes[clients], kind="stable")].tolist()
