"""Accuracy, in float32, as counts that workers add up."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from fedco.data.dataset import Split
from fedco.engine import measures
from fedco.engine.job import Job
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

    def serve(self, worker: Worker, item: tuple[str, int, int], total: Sum) -> Work:
        name, start, stop = item
        job = worker.job
        model = worker.once("model", lambda: worker.exact(self.weights))
        if name == "validation":
            rows = job.validation[start:stop]
            total.add(
                "validation",
                int(_hits(_logits(worker, model, job.data.train, rows, start), job.data.train.y[rows]).sum()),
            )
        else:
            rows = np.arange(start, stop)
            logits, labels = _logits(worker, model, job.data.test, rows, start), job.data.test.y[rows]
            right = rows[_hits(logits, labels)]
            if self.final and len(job.data.classes) <= measures.MOST_CLASSES:
                for key, counts in measures.tally(logits, torch.from_numpy(labels)).items():
                    total.add(key, counts)
            total.add("classes", _count(job.data.test.y[right], len(job.data.classes)))
            if (owners := job.test_owners()) is not None:
                total.add("owners", _count(owners[right], len(job.data.owners)))
        yield len(rows)


@dataclass(frozen=True)
class EvaluateOwn:
    """Records the accuracy of each client's own model on its own mix of classes. Its items are clients."""

    weights: Weights
    round: int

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
            hits = _hits(_logits(worker, model, job.data.test, rows, item), labels[rows])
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
    job: Job
    counts: Sum

    def headline(self) -> dict[str, float]:
        scores = {"test_accuracy": float(self.counts.read("classes").sum()) / len(self.job.data.test.y)}
        if len(self.job.validation):
            scores["validation_accuracy"] = float(self.counts.read("validation")) / len(self.job.validation)
        return scores

    def further(self) -> dict[str, Any]:
        """Balanced accuracy, AUC and the confusion matrix, unless the classes are too many."""
        if "confusion" not in self.counts.values:
            return {}
        found = measures.figures(self.counts.read("confusion"), measures.auc(self.counts.read("odds")))
        return {key: value for key, value in found.items() if key != "accuracy"}

    def details(self) -> dict[str, list[float | None]]:
        """Accuracy by class and by client, with None where there is no test row to judge by."""
        data = self.job.data
        with np.errstate(invalid="ignore"):
            by_class = (self.counts.read("classes") / _count(data.test.y, len(data.classes))).numpy()
            if (owners := self.job.test_owners()) is not None:
                by_client = (self.counts.read("owners") / _count(owners, len(data.owners))).numpy()
            else:
                tested = ~np.isnan(by_class)
                counts = self.job.class_counts()[:, tested]
                by_client = counts @ by_class[tested] / counts.sum(1)
        found = {"class_accuracy": by_class, "client_accuracy": by_client}
        return {key: [None if np.isnan(value) else float(value) for value in found[key]] for key in found}


def rows_to_evaluate(job: Job) -> int:
    return len(job.data.test.y) + len(job.validation)


def evaluate(job: Job, executor: Executor, weights: Weights, final: bool, advance: Advance) -> Scores:
    sizes = {"test": len(job.data.test.y), "validation": len(job.validation)}
    chunks = [(name, *span) for name, size in sizes.items() for span in pairwise(batch_bounds(size, CHUNK))]
    return Scores(job, executor.exchange(Evaluate(weights, final), chunks, advance))


def evaluate_own(job: Job, executor: Executor, weights: Weights, round: int, listener: Listener) -> list[float | None]:
    clients = list(range(len(job.shards)))
    listener.begin("Testing each client's own model", len(clients))
    found = executor.exchange(EvaluateOwn(weights, round), clients, listener.advance).records
    return [found.get(client) for client in clients]


def _logits(worker: Worker, model: Frozen, split: Split, rows: np.ndarray, position: int) -> torch.Tensor:
    with global_generators(stream(worker.config.seed, Purpose.EVALUATION, position), worker.device):
        return worker.outputs(model, split.x, rows).logits.cpu()


def _hits(logits: torch.Tensor, labels: np.ndarray) -> np.ndarray:
    return logits.argmax(1).numpy() == labels


def _count(indices: np.ndarray, size: int) -> torch.Tensor:
    return torch.from_numpy(np.bincount(indices, minlength=size))
