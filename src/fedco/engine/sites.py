"""What federation does for each client: the delivered model on its test rows, beside a model that it trains alone."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fedco.config import Config
from fedco.engine import measures
from fedco.engine.census import Census, largest_first
from fedco.engine.job import Job
from fedco.engine.sums import Sum
from fedco.engine.training import Train, train_client
from fedco.engine.worker import Executor, Work, Worker
from fedco.events import Listener
from fedco.models.weights import Weights
from fedco.seeds import Purpose, global_generators, stream


@dataclass(frozen=True)
class Judge:
    """Its items are clients that have test rows."""

    weights: Weights

    def owner(self, item: int) -> int:
        return item

    def serve(self, worker: Worker, item: int, total: Sum) -> Work:
        test, rows, models = worker.job.data.test, _test_rows(worker.job, item), {"federated": self.weights}
        if worker.config.alone and (own := (yield from _alone(worker.once("plain", worker.plain), item))):
            models["alone"] = own
        for name, weights in models.items():
            with global_generators(stream(worker.config.seed, Purpose.EVALUATION, item), worker.device):
                logits = worker.outputs(worker.exact(weights), test.x, rows).logits
            counts = measures.tally(logits, torch.from_numpy(test.y[rows]))
            total.add(f"{item} {name}", counts["confusion"])
            if (area := measures.auc(counts["odds"])) is not None:
                total.add(f"{item} {name} auc", area)


def _alone(worker: Worker, index: int) -> Generator[int, None, Weights | None]:
    """From the run's initial weights, in the run's rounds, on plain cross-entropy. None if that diverges."""
    client = Train(0, worker.initial, {}, 1, 1).client(worker, 0, index)
    worker.load(client.start)
    try:
        for round in range(1, worker.config.rounds + 1):
            rng = stream(worker.config.seed, Purpose.TRAINING, round, index)
            with global_generators(rng, worker.device):
                yield from train_client(worker, client, rng)
    except OverflowError:
        return None
    return worker.weights()


def judge(
    config: Config, census: Census, executor: Executor, delivered: Weights, listener: Listener
) -> list[dict[str, Any]]:
    sizes = census.sizes
    tests = np.full(len(sizes), census.test_rows) if census.own_tests is None else census.own_tests
    tested = largest_first(np.flatnonzero(tests), sizes)
    if config.alone:
        listener.begin("Training each site alone", int(sizes[tested].sum()) * config.rounds * config.epochs)
    total = executor.exchange(Judge(delivered), tested, listener.advance)

    def figures(key: str) -> Any:
        area = float(total.read(f"{key} auc")) if f"{key} auc" in total.values else None
        return measures.figures(total.read(key), area) if key in total.values else None

    return [
        {"name": name, "train_rows": int(sizes[client]), "test_rows": int(tests[client])}
        | {model: figures(f"{client} {model}") for model in ("federated", "alone")[: 1 + config.alone]}
        for client, name in enumerate(census.names)
    ]


def _test_rows(job: Job, client: int) -> np.ndarray:
    owners = job.test_owners()
    return np.arange(len(job.data.test.y)) if owners is None else np.flatnonzero(owners == client)
