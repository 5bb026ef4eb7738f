"""Local training: a pure function of the broadcast, the client's state and data, and a seed."""

from collections.abc import Generator
from dataclasses import dataclass
from math import isfinite

import numpy as np
import torch
from torch import Tensor

from fedco.data.resident import upload
from fedco.engine import outgoing
from fedco.engine.private import train_records
from fedco.engine.store import as_tensors, on_device
from fedco.engine.sums import Sum, on_grid
from fedco.engine.worker import Work, Worker, batch_bounds
from fedco.errors import Diverged
from fedco.methods.context import Client
from fedco.models.weights import Weights
from fedco.seeds import Purpose, global_generators, stream


@dataclass(frozen=True)
class Train:
    """A round's broadcast. Its items are (rank by size, client)."""

    round: int
    weights: Weights
    shared: dict[str, Tensor]
    samples: int
    """Of the round's clients together. Weights are divided by it, which keeps the sums in range."""
    population: int
    """The samples of all clients."""
    by_size: bool = False
    """Weight by size, whatever the method says."""

    def owner(self, item: tuple[int, int]) -> int:
        return item[1]

    def serve(self, worker: Worker, item: tuple[int, int], total: Sum) -> Work:
        rank, index = item
        client = self.client(worker, rank, index)
        worker.load(client.start)
        config, loss = worker.config, 0.0
        # With a known seed, one record would shift the crops and the dropout of all that follow it.
        by_record = config.private == "record"
        rng = np.random.default_rng() if by_record else stream(config.seed, Purpose.TRAINING, self.round, index)
        try:
            with global_generators(rng, worker.device):
                if by_record:
                    yield from train_records(worker, client, worker.budget(self.population), rng)
                else:
                    loss = yield from train_client(worker, client, rng)
                self._contribute(worker, client, loss, total)
        except OverflowError as error:
            if config.private == "client":  # it sends nothing, since to stop the run would tell of it
                return
            if config.robust != "none":
                return outgoing.failure(config, index, total)
            where = f"in round {self.round} on client {worker.job.client_names()[index]}"
            raise Diverged(f"Training diverged {where}: its {error} became too large or not a number.") from None
        if client.state:
            worker.store.save(index, self.round, as_tensors(client.state))

    def client(self, worker: Worker, rank: int, index: int) -> Client:
        config, data, device = worker.config, worker.job.data, worker.device
        rows = worker.shards[index]
        labels, steps = worker.labels(index), config.epochs * (len(batch_bounds(len(rows), config.batch_size)) - 1)
        state = on_device(worker.store.load(index, self.round), device)
        worker.global_weights = self._weights(worker)
        shared = worker.once("shared", lambda: on_device(self.shared, device))
        start = worker.personal(worker.global_weights, state)
        if worker.method.reference == "alone":  # whatever its other parts ask for, it hears of no other client
            worker.global_weights, shared = start, {}
        return Client(
            index=index,
            round=self.round,
            rank=rank,
            config=config,
            labels=labels,
            counts=torch.bincount(labels, minlength=len(data.classes)).float(),
            population=self.population,
            steps=worker.budget(self.population).steps if config.private == "record" else steps,
            start=start,
            shared=shared,
            state=state,
            models=worker,
            outputs=lambda model: worker.outputs(model, data.train.x, rows),
        )

    def _weights(self, worker: Worker) -> Weights:
        return worker.once("weights", lambda: self.weights.to(worker.device))

    @torch.no_grad()
    def _contribute(self, worker: Worker, client: Client, loss: float, total: Sum) -> None:
        method, start = worker.method, self._weights(worker)
        weight = client.weight = on_grid((client.size if self.by_size else method.weighting(client)) / self.samples)
        end, config = worker.weights(), worker.config
        changes = {
            "parameters": (end.parameters, start.parameters, method.rescale(client)),
            "statistics": (end.statistics, start.statistics, 1.0),
            "counters": (end.counters - start.counters, torch.zeros_like(end.counters), 1.0),
        }
        others = {"loss": torch.tensor(loss * client.size / self.samples, dtype=torch.float64)}
        others |= {SENT + key: torch.as_tensor(value) for key, value in method.send(client).items()}
        if outgoing.alters(config, client.index):
            plain = {key: outgoing.difference(*pair) * factor for key, (*pair, factor) in changes.items()}
            weight = outgoing.update(worker, client, plain, others, start.statistics, total)
        else:
            for key, (after, before, factor) in changes.items():
                total.add(key, after, before, weight * factor)
            for key, value in (others | {"weight": weight}).items():
                total.add(key, value)
        if not config.hides_clients:
            total.records[client.index] = weight
        client.state |= worker.keep(end)


MODEL = Weights._fields
SENT = "sent "
"""Marks the keys of a sum that belong to the method's parts."""


def train_client(worker: Worker, client: Client, rng: np.random.Generator) -> Generator[int, None, float]:
    """Train the worker's model on the client's rows, and return the mean loss. Yields as `Work` does."""
    config, step = worker.config, worker.step
    x, rows = worker.job.data.train.x, worker.shards[client.index]
    sizes = np.diff(batch_bounds(client.size, config.batch_size)).tolist()
    step.begin(client, sizes)
    for _ in range(config.epochs):
        order = rng.permutation(client.size)
        positions = upload(order, worker.device)
        inputs = worker.batcher.epoch(x, rows[order], sizes, rng)
        for batch in zip(inputs, client.labels[positions].split(sizes), positions.split(sizes), strict=True):
            step.take(*batch)
            yield len(batch[0])
        yield 0
        if not isfinite(step.losses):
            raise OverflowError("loss")
    return float(step.losses) / (config.epochs * client.size)
