"""What privacy changes at a client: local training for records, and the test on private rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from fedco.data.resident import upload
from fedco.engine.evaluation import hits_on
from fedco.engine.optimizer import Optimizer
from fedco.engine.sums import Sum
from fedco.engine.worker import Work, Worker
from fedco.methods.context import Batch, Client
from fedco.models.weights import Weights
from fedco.protect import budget, chance
from fedco.protect.budget import Budget


@dataclass(frozen=True)
class Grade:
    """The test on clients' own rows, which tells two accuracies and no more. Its items are clients."""

    weights: Weights

    def owner(self, item: int) -> int:
        return item

    def serve(self, worker: Worker, item: int, total: Sum) -> Work:
        job, config, model = worker.job, worker.config, worker.exact(self.weights)
        train, test = job.data.train, job.data.test
        assert train.owner is not None
        own = (test, np.flatnonzero(test.owner == item)), (train, job.validation[train.owner[job.validation] == item])
        hits = [hits_on(worker, model, split, rows, item) if len(rows) else np.zeros(0, bool) for split, rows in own]
        right, rows = torch.tensor([[found.sum(), len(found)] for found in hits], dtype=torch.float64).T
        if config.private == "record":
            right = right + budget.test_noise(config) * chance.normal(right.shape)
        else:
            right, rows = right / rows.clamp(min=1), torch.zeros_like(rows)
        total.add("grades", torch.stack([right, rows]))
        yield 1


def accuracies(grades: Tensor, worker: Worker) -> list[float]:
    """Of the test and the validation rows. For clients, each is the mean over the clients, and gets its noise here."""
    config, (right, rows) = worker.config, grades
    if config.private == "client":
        right = right + budget.test_noise(config) * 2**0.5 * chance.normal(right.shape)
        rows = torch.full_like(rows, config.clients or 1)
    return (right / rows.clamp(min=1)).clamp(0, 1).tolist()[: 1 + bool(config.validation)]


def train_records(worker: Worker, client: Client, plan: Budget, rng: np.random.Generator) -> Work:
    """Local training in which each step takes each row by chance, clips its gradient, and adds noise to their sum."""
    config, gradients, (network, binding) = worker.config, worker.row_gradients, worker.replica
    x, rows, optimizer = worker.job.data.train.x, worker.shards[client.index], Optimizer(binding, config)

    def loss(some: np.ndarray) -> Tensor:
        inputs, positions = worker.batcher.augmented(x, rows[some], rng), upload(some, worker.device)
        logits, features, _ = network.train(inputs)
        with torch.enable_grad():
            batch = Batch(inputs, client.labels[positions], positions, logits, cast(Tensor, features), {})
            return worker.method.loss(batch, client)

    for _ in range(plan.steps):
        drawn = chance.poisson(client.size, plan.rate)
        pieces: Sequence[np.ndarray] = np.split(drawn, range(gradients.most_rows, len(drawn), gradients.most_rows))
        sums = [
            gradients.clipped_sum(partial(loss, some), len(some), config.protect.clip) for some in pieces if len(some)
        ]
        gradients.release(sums, plan.noise * config.protect.clip, plan.rate * client.size)
        optimizer.step(worker.method.corrections(client))
        yield round(plan.rate * client.size)
