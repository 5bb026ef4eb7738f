"""What a site does for a request: only what the agreed run has, and under privacy only within its own ledger."""

from pathlib import Path
from typing import Any

import torch

from fedco.engine.census import Census
from fedco.engine.evaluation import Evaluate, EvaluateOwn, chunks
from fedco.engine.finishing import Question
from fedco.engine.private import Grade
from fedco.engine.sites import Judge
from fedco.engine.sums import Sum
from fedco.engine.training import Train
from fedco.engine.worker import Executor, Request, Worker
from fedco.protect.budget import Ledger
from fedco.protect.clipping import CLIPS
from fedco.sites.messages import Unsound
from fedco.sites.post import Own


class Duty:
    def __init__(self, worker: Worker, executor: Executor, client: int, folder: Path) -> None:
        self.worker, self._executor, self._client, self._folder = worker, executor, client, folder

    def serve(self, request: Request, own: Own) -> Sum:
        self._require_agreed(request)
        worker, client = self.worker, self._client
        if isinstance(request, Train | EvaluateOwn | Question):
            (worker.store.notes() if isinstance(request, Question) else worker.store).rewind(client, own.counted)
        items: list[Any] = [(own.rank, client) if isinstance(request, Train) else client]
        items = chunks(Census.of(worker.job)) if isinstance(request, Evaluate) else items
        if worker.config.private == "record":
            return self._on_ledger(request, items)
        return self._exchange(request, items)

    def _exchange(self, request: Request, items: list[Any]) -> Sum:
        total = self._executor.exchange(request, items, lambda _: None)
        return total.singles.get(self._client, total)

    def _on_ledger(self, request: Request, items: list[Any]) -> Sum:
        """However often the coordinator asks, the site spends no more than its ε."""
        ledger, total = Ledger.read(self._folder), Sum()
        if isinstance(request, Grade):
            ledger.test = ledger.test or self._exchange(request, items).read("grades").flatten().tolist()
            ledger.write(self._folder)
            total.add("grades", torch.tensor(ledger.test, dtype=torch.float64).view(2, 2))
            return total
        assert isinstance(request, Train)
        if request.population != (ledger.population or request.population):
            raise Unsound("It changes the number of rows for which the noise was chosen")
        if ledger.rounds >= self.worker.config.rounds:
            for key, vector in (request.weights._asdict() | {"weight": torch.zeros(())}).items():
                total.add(key, torch.zeros_like(vector))
            return total
        ledger.rounds, ledger.population = ledger.rounds + 1, request.population
        ledger.write(self._folder)
        return self._exchange(request, items)

    def _require_agreed(self, request: Request) -> None:
        config, finishers = self.worker.config, self.worker.method.finishers
        if isinstance(request, Train | EvaluateOwn) and not 1 <= request.round <= config.rounds:
            raise Unsound(f"It asks for round {request.round}, and the run has {config.rounds}")
        if isinstance(request, Train) and config.private == "client" and CLIPS not in request.shared:
            raise Unsound("It gives no bound on the update")
        if isinstance(request, Question) and request.part not in {key for one in finishers for key in (one.name, None)}:
            raise Unsound("It asks a question that the method does not have")
        hidden = config.hides_clients and isinstance(request, Judge | EvaluateOwn)
        if hidden or isinstance(request, Evaluate if config.private else Grade):
            raise Unsound("It asks for a test that this run does not have")
