"""The round loop."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from time import perf_counter
from typing import Any

import numpy as np
import torch

from fedco.callbacks import Callback
from fedco.engine import sites
from fedco.engine.census import Census, largest_first
from fedco.engine.evaluation import Scores, evaluate, evaluate_own
from fedco.engine.finishing import Finishing
from fedco.engine.folder import RunFolder
from fedco.engine.measures import MOST_CLASSES
from fedco.engine.store import as_tensors
from fedco.engine.summary import model_tensors, summarise
from fedco.engine.sums import Sum, traffic
from fedco.engine.training import SENT, Train
from fedco.engine.worker import Executor, Worker
from fedco.errors import Diverged
from fedco.events import Listener
from fedco.methods.context import Server, Total
from fedco.models.weights import Weights
from fedco.seeds import Purpose, stream


class Federation:
    """Takes a run from its last checkpoint to its end."""

    def __init__(
        self, worker: Worker, census: Census, executor: Executor, folder: RunFolder, listener: Listener
    ) -> None:
        self.worker, self.executor, self.folder, self.listener = worker, executor, folder, listener
        self.config, self.method, self.census = worker.config, worker.method, census
        self.sizes = census.sizes.sum(keepdims=True) if self.method.reference == "pooled" else census.sizes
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
        census = self.census
        owned = self.config.partition == "natural" and census.own_tests is not None
        if self.config.alone or (owned and max(census.counts.shape) <= MOST_CLASSES):
            found["sites"] = sites.judge(self.config, census, self.executor, delivered, self.listener)
        if self.worker.kept and self.method.reference != "pooled":
            # The layers that clients keep were trained with the model as it was before any finishing step.
            shared = self.method.deliver(server)
            found["own_accuracy"] = evaluate_own(census, self.executor, shared, server.round, self.listener)
        self.worker.load(delivered)
        self.folder.finish(model_tensors(self.worker), summarise(self.worker, found, self.folder.metrics()))

    def sample(self, round: int) -> list[int]:
        rng = stream(self.config.seed, Purpose.SAMPLING, round)
        return largest_first(np.sort(rng.choice(len(self.sizes), self.per_round, replace=False)), self.sizes)

    def train_round(self, server: Server, clients: list[int]) -> dict[str, Any]:
        began = perf_counter()
        samples = int(self.sizes[clients].sum())
        request = Train(server.round + 1, server.weights, dict(server.shared), samples, int(self.sizes.sum()))
        total = self.executor.exchange(request, list(enumerate(clients)), self.listener.advance)
        if total.read("weight") == 0:
            self.listener.note(
                f"Every client has weight zero in round {request.round}. It runs again, weighted by size."
            )
            total = self.executor.exchange(replace(request, by_size=True), list(enumerate(clients)), lambda _: None)
        asked, clients = clients, total.facts.get("clients", clients)
        weight = float(total.read("weight"))
        server.weights = self._aggregate(server, total, weight, len(clients))
        server.round += 1
        trained, sent = int(self.sizes[clients].sum()), 0 if self.method.reference else len(clients)
        down = sum(tensor.numel() for tensor in [*request.weights, *request.shared.values()])
        metrics: dict[str, Any] = {
            "round": server.round,
            "seconds": perf_counter() - began,
            "train_samples": trained * self.config.epochs,
            "train_loss": float(total.read("loss", trained / samples)),
            **traffic(total, sent * down, sent * sum(value.size for value in total.values.values())),
            **total.facts,
        }
        if absent := sorted({*asked} - {*clients}):
            metrics["absent"] = absent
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
        began = perf_counter()
        finishing = Finishing(self.worker, self.executor, self.listener, self.sizes, self.per_round)
        weights = finishing.run(server, weights)
        metrics["seconds"] += perf_counter() - began
        for key, size in finishing.traffic.items():
            metrics[key] += 0 if self.method.reference else size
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
        return evaluate(self.census, self.executor, weights, final, lambda rows: advance(rows // 3))

    def _evaluates(self, round: int) -> bool:
        every = self.config.eval_every
        return round == self.config.rounds or (every > 0 and round % every == 0)

    def _work_left(self, done: int) -> int:
        left = range(done + 1, self.config.rounds + 1)
        training = len(left) * self.config.epochs * self.per_round * self.sizes.mean()
        tested = self.census.test_rows + self.census.validation_rows
        return int(training) + sum(map(self._evaluates, left)) * (tested // 3)
