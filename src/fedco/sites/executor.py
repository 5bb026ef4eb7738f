"""Real sites as an executor: each serves its own client, and the coordinator adds up what comes in time."""

from collections.abc import Callable
from typing import Any

from fedco.engine.census import Census
from fedco.engine.evaluation import EvaluateOwn
from fedco.engine.finishing import Question
from fedco.engine.sums import Sum
from fedco.engine.training import Train
from fedco.engine.worker import Advance, Request, Worker
from fedco.errors import Diverged
from fedco.records import read_metrics
from fedco.sites import messages, results
from fedco.sites.messages import Result, Unsound
from fedco.sites.post import Office, Own, limit_for

DEADLINE = 3600.0


class SitesExecutor:
    def __init__(self, office: Office, census: Census, begin: Callable[[Worker], None]) -> None:
        """`begin` is called once the run has its folder."""
        self._office, self._census, self._begin = office, census, begin
        self._clients = {name: client for client, name in enumerate(census.names)}
        self._answered: dict[int, int] = {}

    def start(self, worker: Worker, note: Callable[[str], None]) -> None:
        self._config, self._folder, self._limit = worker.config, worker.store.root.parent, limit_for(worker)
        self._begin(worker)

    def exchange(self, request: Request, items: list[Any], advance: Advance) -> Sum:
        names, config = self._census.names, self._config
        # Rows to evaluate on have no owner among the items: every site has its own.
        owners = [client for item in items if (client := request.owner(item)) is not None] or range(len(names))
        counted, task = self._counted(request), messages.of_request(request)
        sites = {names[one]: Own(rank=rank, counted=counted.get(one, 0)) for rank, one in enumerate(owners)}
        total, diverged = Sum(), list[str]()

        def accept(site: str, message: bytes) -> None:
            client, (head, body) = self._clients[site], messages.unpack(Result, message)
            if head.diverged:
                return diverged.append(site)
            results.check(request, client, result := messages.as_sum(body), total, self._census)
            if isinstance(request, Train):
                result.records[client] = float(result.read("weight"))
                advance(int(self._census.sizes[client]) * config.epochs)
            elif isinstance(request, EvaluateOwn) and head.record is not None:
                if head.record > 1:
                    raise Unsound("Its accuracy is above 1")
                result.records[client] = head.record
            total.merge(result)

        quorum = config.quorum or len(sites) // 2 + 1
        sizes = self._office.ask(task, sites, accept, quorum, config.deadline or DEADLINE, self._limit)
        if diverged:
            when = f" in round {request.round}" if isinstance(request, Train) else ""
            raise Diverged(f"Training diverged{when} at {diverged[0]}.")
        present = sorted(self._clients[site] for site in sizes)
        if isinstance(request, Question):
            self._answered |= dict.fromkeys(present, request.number)
        total.facts = {"clients": present, "bytes_down": len(task) * len(sizes), "bytes_up": sum(sizes.values())}
        return total

    def _counted(self, request: Request) -> dict[int, int]:
        """A site goes back to its state of then, which undoes a round whose update came too late."""
        if isinstance(request, Question):
            self._answered = self._answered if request.number > 1 else {}
            return self._answered
        lines = read_metrics(self._folder) if isinstance(request, Train | EvaluateOwn) else []
        return {client: line["round"] for line in lines for client in line["clients"]}
