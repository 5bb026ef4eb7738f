"""The round loop."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from time import perf_counter
from typing import Any

import numpy as np
import torch

from fedco.callbacks import Callback
from fedco.engine import frozen, sites
from fedco.engine.evaluation import Scores, evaluate, evaluate_own, rows_to_evaluate
from fedco.engine.finishing import Finishing
from fedco.engine.folder import RunFolder
from fedco.engine.measures import MOST_CLASSES
from fedco.engine.store import as_tensors
from fedco.engine.summary import summarise
from fedco.engine.sums import Sum
from fedco.engine.training import SENT, Train
from fedco.engine.worker import Executor, Worker
from fedco.errors import Diverged
from fedco.events import Listener
from fedco.methods.context import Server, Total
from fedco.models.weights import Weights
from fedco.seeds import Purpose, stream

BYTES_PER_NUMBER = 4


class Federation:
    """Takes a run from its last checkpoint to its end."""

    def __init__(self, worker: Worker, executor: Executor, folder: RunFolder, listener: Listener) -> None:
        self.worker, self.executor, self.folder, self.listener = worker, executor, folder, listener
        self.config, self.method = worker.config, worker.method
        self.sizes = np.diff(worker.shards.bounds)
        self.per_round = min(self.config.per_round or len(self.sizes), len(self.sizes))

    def run(self, server: Server, callbacks: Sequence[Callback] = ()) -> None:
        rounds = self.config.rounds
        self.listener.begin("Training", self._work_left(server.round))
        scores = delivered = None
        while server.round < rounds:
            clients = self.sample(server.round + 1)
            metrics = self.train_round(server, clients)
            if self._evaluates(server.round):
                delivered = self._finish(server, metrics) if server.round == rounds else self.method.deliver(server)
                began = perf_counter()
                scores = self._evaluate(delivered, server.round == rounds)
                metrics |= scores.headline() | {"eval_seconds": perf_counter() - began}
            self.folder.commit(server, metrics)
            self.folder.store.settle(clients, server.round)
            self.listener.round(metrics, rounds)
            for callback in callbacks:
                callback(deepcopy(metrics))
        if not (scores and delivered):
            delivered, scores = self._finish_again(server)
        self._conclude(server, delivered, {**scores.headline(), **scores.details(), **scores.further()})

    def _conclude(self, server: Server, delivered: Weights, found: dict[str, Any]) -> None:
        job = self.worker.job
        owned = self.config.partition == "natural" and job.test_owners() is not None
        if self.config.alone or (owned and max(len(job.shards), len(job.data.classes)) <= MOST_CLASSES):
            found["sites"] = sites.judge(job, self.executor, delivered, self.listener)
        if self.worker.kept and self.method.reference != "pooled":
            # The layers that clients keep were trained with the model as it was before any finishing step.
            shared = self.method.deliver(server)
            found["own_accuracy"] = evaluate_own(job, self.executor, shared, server.round, self.listener)
        self.worker.load(delivered)
        summary = summarise(self.worker, found, self.folder.metrics())
        model, shape = self.worker.replica.network.model, tuple(job.inputs["input_shape"])
        tensors = frozen.whole(model, job.data, shape, self.config) if self.config.freeze else model.state_dict()
        self.folder.finish(tensors, summary)

    def sample(self, round: int) -> list[int]:
        """The round's clients, largest first so that no worker starts a long one late."""
        rng = stream(self.config.seed, Purpose.SAMPLING, round)
        chosen = np.sort(rng.choice(len(self.sizes), self.per_round, replace=False))
        return chosen[np.argsort(-self.sizes[chosen], kind="stable")].tolist()

    def train_round(self, server: Server, clients: list[int]) -> dict[str, Any]:
        began = perf_counter()
        samples = int(self.sizes[clients].sum())
        request = Train(server.round + 1, server.weights, dict(server.shared), samples)
        total = self.executor.exchange(request, list(enumerate(clients)), self.listener.advance)
        if total.read("weight") == 0:
            self.listener.note(
                f"Every client has weight zero in round {request.round}. It runs again, weighted by size."
            )
            total = self.executor.exchange(replace(request, by_size=True), list(enumerate(clients)), lambda _: None)
        weight = float(total.read("weight"))
        server.weights = self._aggregate(server, total, weight, len(clients))
        server.round += 1
        sent = 0 if self.method.reference else BYTES_PER_NUMBER * len(clients)
        metrics: dict[str, Any] = {
            "round": server.round,
            "seconds": perf_counter() - began,
            "train_samples": samples * self.config.epochs,
            "train_loss": float(total.read("loss")),
            "bytes_down": sent * sum(tensor.numel() for tensor in [*request.weights, *request.shared.values()]),
            "bytes_up": sent * sum(value.size for value in total.values.values()),
        }
        if self.method.weighs:
            metrics["weights"] = {
                str(client): float(f"{total.records[client] / weight:.6g}") for client in sorted(clients)
            }
        return metrics

    def _aggregate(self, server: Server, total: Sum, weight: float, clients: int) -> Weights:
        sums = {
            key.removeprefix(SENT): total.read(key, 1, torch.float32) for key in total.values if key.startswith(SENT)
        }
        delta = total.read("parameters", weight, torch.float32)
        old = server.weights
        parameters = old.parameters + self.method.step(server, Total(delta, weight, clients, sums))
        server.state, server.shared = as_tensors(server.state), as_tensors(server.shared)
        if not parameters.sum().isfinite():
            raise Diverged(f"Training diverged in round {server.round + 1}: the server's step is not finite.")
        statistics = (old.statistics + total.read("statistics", weight)).float()
        return Weights(parameters.float(), statistics, old.counters + total.read("counters", weight).round().long())

    def _finish(self, server: Server, metrics: dict[str, Any]) -> Weights:
        """The model to hand over. What its finishing steps cost is added to the last round's `metrics`."""
        weights = self.method.deliver(server)
        if not self.method.finishers:
            return weights
        began, finishing = perf_counter(), Finishing(self.worker, self.executor, self.listener, self.per_round)
        with self.folder.store.fresh_notes():
            weights = finishing.run(server, weights)
        size = 0 if self.method.reference else BYTES_PER_NUMBER
        metrics["seconds"] += perf_counter() - began
        metrics["bytes_down"] += size * finishing.numbers_down
        metrics["bytes_up"] += size * finishing.numbers_up
        metrics["finishing_exchanges"] = finishing.questions
        return weights

    def _finish_again(self, server: Server) -> tuple[Weights, Scores]:
        """For a run that was stopped after its last checkpoint, or told to end there."""
        *earlier, last = self.folder.metrics()
        charged = dict(last)
        weights = self._finish(server, charged)
        scores = self._evaluate(weights, True)
        if "finishing_exchanges" in charged.keys() - last.keys():
            self.folder.rewrite([*earlier, charged | scores.headline()])
        return weights, scores

    def _evaluate(self, weights: Weights, final: bool) -> Scores:
        # A forward pass is about a third of a training step, in whose samples progress is counted.
        advance = self.listener.advance
        return evaluate(self.worker.job, self.executor, weights, final, lambda rows: advance(rows // 3))

    def _evaluates(self, round: int) -> bool:
        every = self.config.eval_every
        return round == self.config.rounds or (every > 0 and round % every == 0)

    def _work_left(self, done: int) -> int:
        left = range(done + 1, self.config.rounds + 1)
        training = len(left) * self.config.epochs * self.per_round * self.sizes.mean()
        return int(training) + sum(map(self._evaluates, left)) * (rows_to_evaluate(self.worker.job) // 3)
