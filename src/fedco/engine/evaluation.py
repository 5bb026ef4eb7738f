"""Accuracy, in float32, as counts that workers add up."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from fedco.data.dataset import Split
from fedco.engine import measures
from fedco.engine.census import Census
from fedco.engine.sums import Sum
from fedco.engine.worker import Advance, Executor, Work, Worker, batch_bounds
from fedco.events import Listener
from fedco.methods.context import Frozen
from fedco.models.weights import Weights
from fedco.seeds import Purpose, global_generators, stream

CHUNK = 512
"""Rows that a worker takes at a time. Fixed, so that batches do not depend on the number of workers."""
OWN_PASSES = 10
"""The clients' own models together read about this many test sets, however many clients there are."""


@dataclass(frozen=True)
class Evaluate:
    """Counts right answers. Its items are ("test" or "validation", a chunk's start, its end)."""

    weights: Weights
    final: bool
    """Whether to count what the further measures need as well."""

    def owner(self, item: tuple[str, int, int]) -> None:
        return None

    def serve(self, worker: Worker, item: tuple[str, int, int], total: Sum) -> Work:
        name, start, stop = item
        job = worker.job
        model = worker.once("model", lambda: worker.exact(self.weights))
        if name == "validation":
            rows = job.validation[start:stop]
            hits = hits_on(worker, model, job.data.train, rows, start)
            total.add("validation", _count(hits, np.zeros_like(rows), 1))
        else:
            rows = np.arange(start, stop)
            logits, labels = _logits(worker, model, job.data.test, rows, start), job.data.test.y[rows]
            hits = _hits(logits, labels)
            if self.final and len(job.data.classes) <= measures.MOST_CLASSES:
                for key, counts in measures.tally(logits, torch.from_numpy(labels)).items():
                    total.add(key, counts)
            total.add("classes", _count(hits, labels, len(job.data.classes)))
            if (owners := job.test_owners()) is not None and not worker.config.hides_clients:
                total.add("owners", _count(hits, owners[rows], len(job.data.owners)))
        yield len(rows)


@dataclass(frozen=True)
class EvaluateOwn:
    """Records the accuracy of each client's own model on its own mix of classes. Its items are clients."""

    weights: Weights
    round: int

    def owner(self, item: int) -> int:
        return item

    def serve(self, worker: Worker, item: int, total: Sum) -> Work:
        job = worker.job
        labels, classes = job.data.test.y, len(job.data.classes)
        counts = np.bincount(job.data.train.y[job.shards[item]], minlength=classes)
        if (owners := job.test_owners()) is not None:
            rows = np.flatnonzero(owners == item)
        else:
            most = max(10, OWN_PASSES * len(labels) // (len(job.shards) * np.count_nonzero(counts)))
            rows = np.concatenate([np.flatnonzero(labels == c)[:most] for c in np.flatnonzero(counts)])
        if len(rows):
            model = worker.exact(worker.personal(self.weights, worker.store.load(item, self.round + 1)))
            hits = hits_on(worker, model, job.data.test, rows, item)
            # Without owners, each class counts by its share of the client's training rows.
            shares = (
                None
                if owners is not None
                else (counts / np.bincount(labels[rows], None, classes).clip(1))[labels[rows]]
            )
            total.records[item] = float(np.average(hits, weights=shares))
        yield 1


@dataclass(frozen=True)
class Scores:
    """Of the rows that were counted, which leaves out those of an absent site."""

    census: Census
    counts: Sum

    def headline(self) -> dict[str, float]:
        keys = {"test_accuracy": "classes", "validation_accuracy": "validation"}
        totals = {name: self.counts.read(key).sum(1) for name, key in keys.items() if key in self.counts.values}
        scores = {name: float(right / rows) for name, (right, rows) in totals.items()}
        tested = int(totals["test_accuracy"][1])
        return scores | ({"test_rows": tested} if tested != self.census.test_rows else {})

    def everything(self) -> dict[str, Any]:
        return {**self.headline(), **self.details(), **self.further()}

    def further(self) -> dict[str, Any]:
        """Balanced accuracy, AUC and the confusion matrix, unless the classes are too many."""
        if "confusion" not in self.counts.values:
            return {}
        found = measures.figures(self.counts.read("confusion"), measures.auc(self.counts.read("odds")))
        return {key: value for key, value in found.items() if key != "accuracy"}

    def details(self) -> dict[str, list[float | None]]:
        """Accuracy by class and by client, with None where there is no test row to judge by."""
        with np.errstate(invalid="ignore"):
            by_class = torch.div(*self.counts.read("classes")).numpy()
            found = {"class_accuracy": by_class}
            if "owners" in self.counts.values:
                found["client_accuracy"] = torch.div(*self.counts.read("owners")).numpy()
            elif self.census.counts is not None:
                tested = ~np.isnan(by_class)
                counts = self.census.counts[:, tested]
                found["client_accuracy"] = counts @ by_class[tested] / counts.sum(1)
        return {key: [None if np.isnan(value) else float(value) for value in found[key]] for key in found}


def chunks(census: Census) -> list[tuple[str, int, int]]:
    sizes = {"test": census.test_rows, "validation": census.validation_rows}
    return [(name, *span) for name, size in sizes.items() for span in pairwise(batch_bounds(size, CHUNK))]


def evaluate(census: Census, executor: Executor, weights: Weights, final: bool, advance: Advance) -> Scores:
    return Scores(census, executor.exchange(Evaluate(weights, final), chunks(census), advance))


def evaluate_own(
    census: Census, executor: Executor, weights: Weights, round: int, listener: Listener
) -> list[float | None]:
    clients = list(range(len(census.names)))
    listener.begin("Testing each client's own model", len(clients))
    found = executor.exchange(EvaluateOwn(weights, round), clients, listener.advance).records
    return [found.get(client) for client in clients]


def hits_on(worker: Worker, model: Frozen, split: Split, rows: np.ndarray, position: int) -> np.ndarray:
    return _hits(_logits(worker, model, split, rows, position), split.y[rows])


def _logits(worker: Worker, model: Frozen, split: Split, rows: np.ndarray, position: int) -> torch.Tensor:
    with global_generators(stream(worker.config.seed, Purpose.EVALUATION, position), worker.device):
        return worker.outputs(model, split.x, rows).logits.cpu()


def _hits(logits: torch.Tensor, labels: np.ndarray) -> np.ndarray:
    return logits.argmax(1).numpy() == labels


def _count(hits: np.ndarray, kinds: np.ndarray, size: int) -> torch.Tensor:
    """For each kind of row: the right answers, and then the rows."""
    return torch.from_numpy(np.stack([np.bincount(rows, minlength=size) for rows in (kinds[hits], kinds)]))
