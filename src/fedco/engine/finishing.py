"""Runs a method's finishing steps, which put questions to the clients after the last round."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fedco.data.resident import upload
from fedco.engine import outgoing
from fedco.engine.census import largest_first
from fedco.engine.store import as_tensors, on_device
from fedco.engine.sums import BYTES_PER_NUMBER, Sum, traffic
from fedco.engine.worker import Executor, Work, Worker, batch_bounds
from fedco.errors import Diverged
from fedco.events import Listener
from fedco.methods.context import Batch, Server
from fedco.methods.safeguards import count_right
from fedco.methods.survey import Respondent, Sums, Survey
from fedco.models.network import Outputs
from fedco.models.weights import Weights
from fedco.seeds import Purpose, global_generators, stream

SAMPLE = 100
"""The clients in a sample, unless a round has more."""
ANSWER = "answer "


@dataclass(frozen=True)
class Question:
    """Its items are clients."""

    part: str | None
    """None for the check of `Survey.right`."""
    text: str
    weights: Weights
    given: Sums
    population: int
    number: int

    def owner(self, item: int) -> int:
        return item

    def serve(self, worker: Worker, item: int, total: Sum) -> Work:
        device, store = worker.device, worker.store.notes()
        parts = {part.name: part for part in worker.method.parts}
        rng = stream(worker.config.seed, Purpose.FINISHING, self.number, item)
        weights, given = worker.once("sent", lambda: (self.weights.to(device), on_device(self.given, device)))
        rows = _Rows(worker, item, rng)
        notes = on_device(store.load(item, self.number), device) if self.part else {}
        client = Respondent(worker.anatomy, weights, given, rows.labels, self.population, notes, rng, rows)
        with global_generators(rng, device), torch.no_grad():
            answer = parts[self.part].answer(self.text, client) if self.part else count_right(client)
        tensors = {ANSWER + key: torch.as_tensor(value) for key, value in answer.items()}
        try:
            outgoing.answer(worker.config, item, self.number, tensors, total)
        except OverflowError:  # raised here, it would end the worker and cost the run its last round
            outgoing.failure(worker.config, item, total)
        total.sent += BYTES_PER_NUMBER * sum(value.numel() for value in tensors.values())
        if notes:
            store.save(item, self.number, as_tensors(notes))
        yield 1


class _Rows:
    def __init__(self, worker: Worker, client: int, rng: np.random.Generator) -> None:
        self._worker, self._x, self._rows, self._rng = worker, worker.job.data.train.x, worker.shards[client], rng
        self.labels = worker.labels(client)

    def infer(self, weights: Weights, rows: np.ndarray) -> Outputs:
        return self._worker.outputs(self._worker.exact(weights), self._x, self._rows[rows])

    def rehearse(self, weights: Weights, rows: np.ndarray, see: Callable[[Batch], object]) -> None:
        for batch in self._batches(weights, rows, self._worker.batcher.plain):
            see(batch)

    def gradient(self, weights: Weights, rows: np.ndarray, loss: Callable[[Batch], Tensor]) -> Tensor:
        for batch in self._batches(weights, rows, partial(self._worker.batcher.augmented, rng=self._rng)):
            with torch.enable_grad():
                (loss(batch) * (len(batch.labels) / len(rows))).backward()
        pieces = []
        for parameter in self._worker.replica.binding.trained:
            pieces.append((torch.zeros_like(parameter) if parameter.grad is None else parameter.grad).reshape(-1))
            parameter.grad = None
        return torch.cat(pieces)

    def _batches(
        self, weights: Weights, rows: np.ndarray, cut: Callable[[np.ndarray, np.ndarray], Tensor]
    ) -> Iterator[Batch]:
        """Of nearly equal sizes, since a small one's moments would be noise."""
        worker = self._worker
        worker.load(weights)
        for some in np.array_split(rows, len(batch_bounds(len(rows), max(worker.config.batch_size, 16))) - 1):
            x, positions = cut(self._x, self._rows[some]), upload(some, worker.device)
            logits, features, moments = worker.replica.network.train(x, moments=True)
            yield Batch(x, self.labels[positions], positions, logits, features, moments)  # type: ignore[arg-type]


class _Changed(Exception):
    """A client that has answered before is absent, so this sum does not compare with the earlier ones."""


class Finishing:
    """Changes nothing that a checkpoint holds, so a run can go on for more rounds."""

    def __init__(
        self, worker: Worker, executor: Executor, listener: Listener, sizes: np.ndarray, per_round: int
    ) -> None:
        self._worker, self._executor, self._listener = worker, executor, listener
        self._clients, self._population = largest_first(np.arange(len(sizes)), sizes), int(sizes.sum())
        drawn = stream(worker.config.seed, Purpose.FINISHING).permutation(len(sizes)) < max(SAMPLE, per_round)
        self._sample, self._share = np.array(self._clients)[drawn].tolist(), (per_round, len(sizes))
        self._checked: list[tuple[Weights, int]] = []
        self._heard, self._gone = set[int](), set[int]()
        self.traffic = Counter[str]()
        self.questions = 0

    def run(self, server: Server, weights: Weights) -> Weights:
        while True:
            self._checked, self._heard, self.questions = [], set(), 0
            with self._worker.store.fresh_notes(), suppress(_Changed):
                return self._run(server, weights)
            self._listener.note("The finishing steps begin again, without a site that has missed a question.")

    def _run(self, server: Server, weights: Weights) -> Weights:
        worker, note = self._worker, self._listener.note
        rounds = server.round * self._share[0] / self._share[1]
        for part in worker.method.finishers:
            self._listener.begin(f"Finishing with {part.name}", 0)
            survey = Survey(worker.anatomy, partial(self._ask, part.name), self._right, note, self._population, rounds)
            try:
                weights = part.finish(server, weights, survey)
            except (Diverged, torch.linalg.LinAlgError):
                note(f"{part.name} is undone: what the clients sent for it became too large or not a number.")
        return weights

    def _right(self, weights: Weights) -> int:
        """A step starts from a model that the step before it has checked."""
        for known, count in self._checked:
            if all(map(torch.equal, known, weights)):
                return count
        count = int(self._ask(None, "right", weights, sample=True)["right"])
        self._checked.append((Weights(*(vector.clone() for vector in weights)), count))
        return count

    def _ask(
        self, part: str | None, question: str, weights: Weights, given: Sums | None = None, sample: bool = False
    ) -> Sums:
        clients = [client for client in (self._sample if sample else self._clients) if client not in self._gone]
        self.questions += 1
        request = Question(part, question, weights, as_tensors(given or {}), self._population, self.questions)
        total = self._executor.exchange(request, clients, lambda _: None)
        self._worker.store.notes().settle(clients, self.questions)
        down = len(clients) * sum(one.numel() for one in [*weights, *request.given.values()])
        self.traffic.update(traffic(total, down, 0))
        if total.failed:
            raise Diverged
        self._heard |= (present := set(total.facts.get("clients", clients)))
        self._gone |= set(clients) - present  # for good, or a slow site could have the steps begin again for ever
        if self._heard & self._gone:
            raise _Changed
        return {key.removeprefix(ANSWER): total.read(key) for key in total.values if key.startswith(ANSWER)}
