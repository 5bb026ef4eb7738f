"""What the server knows of the clients' rows: how many there are, and never the rows themselves."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fedco.engine.job import Job


@dataclass(frozen=True)
class Census:
    names: list[str]
    classes: tuple[str, ...]
    counts: np.ndarray
    """Training rows, as clients × classes."""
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
        return cls(job.client_names(), data.classes, counts, len(data.test.y), len(job.validation), own)

    @cached_property
    def sizes(self) -> np.ndarray:
        return self.counts.sum(1)

    def describe(self) -> dict[str, Any]:
        """As `clients.json` holds it."""
        return {"names": self.names, "classes": list(self.classes), "counts": self.counts.tolist()}


def largest_first(clients: np.ndarray, sizes: np.ndarray) -> list[int]:
    """So that no worker starts a long one late."""
    return clients[np.argsort(-sizes[clients], kind="stable")].tolist()
