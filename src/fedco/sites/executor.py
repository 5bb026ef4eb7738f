"""Real sites as an executor: each serves its own client, and the coordinator adds up what comes in time."""

from collections.abc import Callable
from typing import Any

from fedco.engine import outgoing
from fedco.engine.census import Census
from fedco.engine.evaluation import EvaluateOwn
from fedco.engine.finishing import Question
from fedco.engine.sites import Judge
from fedco.engine.sums import Sum
from fedco.engine.training import Train
from fedco.engine.worker import Advance, Request, Worker
from fedco.errors import Diverged, RunError
from fedco.protect import combinations, robust
from fedco.records import read_metrics
from fedco.sites import messages, results
from fedco.sites.masking import Gathering
from fedco.sites.messages import Unsound
from fedco.sites.post import Office, Own, limit_for
from fedco.sites.trust import Peers

DEADLINE = 3600.0


class SitesExecutor:
    def __init__(self, office: Office, census: Census, peers: Peers | None, begin: Callable[[Worker], None]) -> None:
        """With `peers`, every sum is a secure one. `begin` is called once the run has its folder."""
        self._office, self._census, self._peers, self._begin = office, census, peers, begin
        self._clients = {name: client for client, name in enumerate(census.names)}
        self._answered: dict[int, int] = {}

    def start(self, worker: Worker, note: Callable[[str], None]) -> None:
        self._worker, self._note, self._limit = worker, note, limit_for(worker)
        self._deadline = worker.config.deadline or DEADLINE
        self._begin(worker)

    def exchange(self, request: Request, items: list[Any], advance: Advance) -> Sum:
        names, config = self._census.names, self._worker.config
        # Rows to evaluate on have no owner among the items: every site has its own.
        owners = [client for item in items if (client := request.owner(item)) is not None] or range(len(names))
        counted = self._counted(request)
        sites = {names[one]: Own(rank=rank, counted=counted.get(one, 0)) for rank, one in enumerate(owners)}
        quorum = config.quorum or len(sites if isinstance(request, Train) else names) // 2 + 1
        if config.robust != "none" and isinstance(request, Train | Question):
            quorum = max(quorum, robust.fewest(config.robust, combinations.tolerated(config)))
        total, present = (self._securely if self._peers else self._plainly)(request, sites, quorum)
        if total.failed and not isinstance(request, Question):
            when = f" in round {request.round}" if isinstance(request, Train) else ""
            raise Diverged(f"Training diverged{when} at {present[0]}.")
        clients = total.facts["clients"] = sorted(self._clients[site] for site in present)
        if isinstance(request, Question):
            self._answered |= dict.fromkeys(clients, request.number)
        if isinstance(request, Train):
            advance(int(self._census.sizes[clients].sum()) * config.epochs)
        return total

    def _plainly(self, request: Request, sites: dict[str, Own], quorum: int) -> tuple[Sum, list[str]]:
        """With the sites that are in the sum, and first any at which it has failed."""
        config, task, total, failed = self._worker.config, messages.of_request(request), Sum(), set()

        def read(site: str, message: bytes) -> tuple[Sum, float | None]:
            try:
                own, record = messages.as_sum(message)
                if not own.failed:
                    self._check(request, site, results.shapes_of(own), results.shapes_of(total))
                results.check_values(request, own, len(sites))
            except Unsound:
                if config.robust == "none" or not isinstance(request, Train | Question):
                    raise
                return Sum(failed=True), None  # one of those that the rule allows for
            return own, record

        def accept(site: str, message: bytes) -> None:
            client, (own, record) = self._clients[site], read(site, message)
            if own.failed:
                failed.add(site)
            if isinstance(request, EvaluateOwn) and record is not None:
                total.records[client] = min(record, 1)
            if isinstance(request, Train) and not (own.failed or config.private):
                total.records[client] = float(own.read("weight"))
            if isinstance(request, Train | Question):
                outgoing.hand_in(config, client, own, total)
            else:
                total.merge(own)

        rounds = config.rounds if config.alone and isinstance(request, Judge) else 1  # which it trains at one go
        sizes = self._office.ask(task, sites, accept, quorum, rounds * self._deadline, self._limit)
        total.facts = {"bytes_down": len(task) * len(sizes), "bytes_up": sum(sizes.values())}
        return total, sorted(sizes, key=lambda site: site not in failed)

    def _securely(self, request: Request, sites: dict[str, Own], quorum: int) -> tuple[Sum, list[str]]:
        assert self._peers
        gathering = Gathering(self._office, self._peers, quorum, self._deadline, self._limit, self._note)
        task = messages.of_request(request)
        total, present = gathering.collect(task, sites, lambda site, shapes: self._check(request, site, shapes, {}))
        try:
            results.check_values(request, total, 1)
        except Unsound as fault:
            raise RunError(f"A secure sum is refused, and no one site can be named for it. {fault}.") from None
        total.facts = dict(gathering.traffic)
        return total, present

    def _check(self, request: Request, site: str, shapes: results.Shapes, earlier: results.Shapes) -> None:
        results.check_shapes(request, self._clients[site], shapes, earlier, self._census, self._worker)

    def _counted(self, request: Request) -> dict[int, int]:
        """A site goes back to its state of then, which undoes a round whose update came too late."""
        if isinstance(request, Question):
            self._answered = self._answered if request.number > 1 else {}
            return self._answered
        lines = read_metrics(self._worker.store.root.parent) if isinstance(request, Train | EvaluateOwn) else []
        # Under privacy for clients nobody records who took part. Their state then has no counterpart at the server.
        return {client: line["round"] for line in lines for client in line.get("clients", self._clients.values())}
