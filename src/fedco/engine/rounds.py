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
from fedco.engine.evaluation import evaluate, evaluate_own
from fedco.engine.finishing import Finishing
from fedco.engine.folder import RunFolder
from fedco.engine.incoming import Private, Robust
from fedco.engine.measures import MOST_CLASSES
from fedco.engine.store import as_tensors
from fedco.engine.summary import model_tensors, summarise
from fedco.engine.sums import Sum, traffic
from fedco.engine.training import SENT, Train
from fedco.engine.worker import Executor, Worker
from fedco.errors import Diverged, UserError
from fedco.events import Listener
from fedco.methods.context import Server, Total
from fedco.models.weights import Weights
from fedco.protect import chance, faults
from fedco.seeds import Purpose, stream


class Federation:
    """Takes a run from its last checkpoint to its end."""

    def __init__(
        self, worker: Worker, census: Census, executor: Executor, folder: RunFolder, listener: Listener
    ) -> None:
        self.worker, self.folder, self.listener = worker, folder, listener
        self.config, self.method, self.census = worker.config, worker.method, census
        self.sizes = census.sizes.sum(keepdims=True) if self.method.reference == "pooled" else census.sizes
        self.per_round = min(self.config.per_round or len(self.sizes), len(self.sizes))
        self.rounds = self.config.rounds
        executor = executor if self.config.robust == "none" else Robust(executor, worker, census)
        self.privacy = Private(executor, worker, census) if self.config.private else None
        self.executor = self.privacy or executor

    def run(self, server: Server, callbacks: Sequence[Callback] = ()) -> None:
        if self.privacy and (lost := self.privacy.ledger.rounds - server.round):
            if lost < 0:
                raise UserError(f"{self.folder.path} has more rounds than its ledger, so its ε is not known.")
            self.rounds -= lost
            self.listener.note(f"Rounds that were interrupted have spent their ε, so the run has {self.rounds} in all.")
        self.listener.begin("Training", self._work_left(server.round))
        found = delivered = None
        while server.round < self.rounds:
            clients = self.sample(server.round + 1)
            metrics = self.train_round(server, clients)
            if self._evaluates(server.round):
                final = server.round == self.rounds
                delivered = self._finish(server, metrics) if final else self.method.deliver(server)
                began = perf_counter()
                headline, found = self._evaluate(delivered, final)
                metrics |= headline | {"eval_seconds": perf_counter() - began}
            self.folder.commit(server, metrics)
            self.folder.store.settle(clients, server.round)
            self.listener.round(metrics, self.rounds)
            for callback in callbacks:
                callback(deepcopy(metrics))
        if not (found and delivered):
            delivered, found = self._finish_again(server)
        self._conclude(server, delivered, found)

    def _conclude(self, server: Server, delivered: Weights, found: dict[str, Any]) -> None:
        census, config = self.census, self.config
        owned = config.partition == "natural" and census.own_tests is not None
        if config.alone or (owned and max(len(census.names), len(census.classes)) <= MOST_CLASSES):
            found["sites"] = sites.judge(config, census, self.executor, delivered, self.listener)
        if self.worker.kept and self.method.reference != "pooled" and not config.hides_clients:
            # The layers that clients keep were trained with the model as it was before any finishing step.
            shared = self.method.deliver(server)
            found["own_accuracy"] = evaluate_own(census, self.executor, shared, server.round, self.listener)
        if self.privacy:
            found["privacy"] = self.privacy.report()
        if faulty := faults.faulty(config):
            found["faulty"] = sorted(faulty)
        self.worker.load(delivered)
        self.folder.finish(model_tensors(self.worker), summarise(self.worker, found, self.folder.metrics()))

    def sample(self, round: int) -> list[int]:
        count = len(self.sizes)
        if self.config.private == "client":
            chosen = chance.poisson(count, self.per_round / count)
        elif self.config.private:
            chosen = chance.subset(count, self.per_round)
        else:
            chosen = np.sort(stream(self.config.seed, Purpose.SAMPLING, round).choice(count, self.per_round, False))
        return largest_first(chosen, self.sizes)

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
        # Under privacy for clients, not even the number that took part may show.
        count = self.per_round if self.config.private == "client" else len(total.facts.get("clients", clients))
        server.weights = self._aggregate(server, total, float(total.read("weight")), count)
        server.round += 1
        return {
            "round": server.round,
            "seconds": perf_counter() - began,
            **self._figures(request, total, clients, count),
        }

    def _figures(self, request: Train, total: Sum, asked: list[int], count: int) -> dict[str, Any]:
        clients, found = total.facts.get("clients", asked), dict[str, Any]()
        rows = int(self.sizes[clients].sum())
        if self.config.private != "client" and not self.config.secure_sum:
            found["train_samples"] = rows * self.config.epochs
        # Under a secure sum the rows are known only of all sites together.
        if "loss" in total.values and not (self.config.secure_sum and len(clients) < len(self.sizes)):
            found["train_loss"] = float(total.read("loss", rows / request.samples))
        sent = 0 if self.method.reference else count
        down = sum(tensor.numel() for tensor in [*request.weights, *request.shared.values()])
        found |= traffic(total, sent * down, sent * sum(value.size for value in total.values.values())) | total.facts
        if absent := sorted({*asked} - {*clients}):
            found["absent"] = absent
        if self.method.weighs and total.records:
            weight = float(total.read("weight"))
            found["weights"] = {str(one): float(f"{total.records[one] / weight:.6g}") for one in sorted(clients)}
        return found | ({"epsilon": self.privacy.spent()} if self.privacy else {})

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

    def _finish_again(self, server: Server) -> tuple[Weights, dict[str, Any]]:
        """For a run that was stopped after its last checkpoint, or told to end there."""
        *earlier, last = self.folder.metrics() or [{}]
        charged = dict(last)
        weights = self._finish(server, charged)
        headline, found = self._evaluate(weights, True)
        if "finishing_exchanges" in charged.keys() - last.keys():
            self.folder.rewrite([*earlier, charged | headline])
        return weights, found

    def _evaluate(self, weights: Weights, final: bool) -> tuple[dict[str, float], dict[str, Any]]:
        """The figures for a round's line, and those for the summary if it is `final`."""
        if self.privacy and self.worker.job.tests_in_private():
            return (headline := self.privacy.grade(weights)), dict(headline)
        # A forward pass is about a third of a training step, in whose samples progress is counted.
        advance = self.listener.advance
        scores = evaluate(self.census, self.executor, weights, final, lambda rows: advance(rows // 3))
        return scores.headline(), scores.everything() if final else {}

    def _evaluates(self, round: int) -> bool:
        every = 0 if self.worker.job.tests_in_private() else self.config.eval_every
        return round == self.rounds or (every > 0 and round % every == 0)

    def _work_left(self, done: int) -> int:
        left = range(done + 1, self.rounds + 1)
        training = len(left) * self.config.epochs * self.per_round * self.sizes.mean()
        tested = self.census.test_rows + self.census.validation_rows
        return int(training) + sum(map(self._evaluates, left)) * (tested // 3)
