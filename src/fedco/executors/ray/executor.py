"""Deals each exchange's items over the nodes of a cluster, and deals them again when a node is lost."""

import heapq
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain, islice, zip_longest
from time import monotonic, sleep
from typing import Any

import numpy as np

from fedco.engine.job import GPU_WORKERS
from fedco.engine.sums import Sum
from fedco.engine.worker import Advance, Request, Worker
from fedco.errors import FedcoError, RunError, WorkerLost, describe, extra
from fedco.executors.ray import cluster
from fedco.executors.ray.node import Node, States
from fedco.executors.ray.parcel import Parcel, Samples, loaded
from fedco.records import write_whole

ATTEMPTS = 3
"""An item that has been on so many nodes as they died is taken for the cause."""
TICK, LOOK_AROUND = 1.0, 5.0
"""Seconds between reports of progress, and between searches for a node that has become free."""


@dataclass(eq=False)
class _Hand:
    """The actor on one node."""

    node: str
    actor: Any
    workers: int
    starting: Any
    """The reference to its start, until that is over."""
    progress: int = 0


class RayExecutor:
    """The run folder holds every client's state, and lends it to a node for one exchange. A node holds nothing."""

    def __init__(self) -> None:
        self._ray = extra("ray")
        self._hands: list[_Hand] = []
        self._unfit: dict[str, FedcoError] = {}
        self._manner: Any = None
        self._looked = 0.0

    def start(self, worker: Worker, note: Callable[[str], None]) -> None:
        job, self._note, self._store = worker.job, note, worker.store
        self._config, self._sizes = job.config, np.diff(worker.shards.bounds)
        bare = replace(job, data=None, **loaded(job.model, job.method))  # type: ignore[arg-type]
        self._parcels = self._ray.put(Parcel.of(bare)), self._ray.put(Samples.of(job.data))
        nodes = len(self._ready(wait_for_all=True))
        note(f"Ray      {nodes} node{'s' * (nodes > 1)}")
        worker.config = worker.config.model_copy(update={"precision": self._manner[0]})

    def exchange(self, request: Request, items: list[Any], advance: Advance) -> Sum:
        total, sent = Sum(), self._ray.put(request)
        running: dict[Any, tuple[_Hand, list[Any], int]] = {}

        def send(items: list[Any], attempt: int) -> None:
            for hand, own in self._deal(request, items).items():
                running[hand.actor.exchange.remote(sent, own, self._lend(request, own))] = hand, own, attempt

        send(items, 1)
        while running:
            done = self._ray.wait(list(running), timeout=TICK)[0]
            if not done:
                self._follow({hand for hand, _, _ in running.values()}, advance)
                continue
            hand, own, attempt = running.pop(done[0])
            try:
                part, states, progress = self._get(done[0])
                self._take_back(states)
            except WorkerLost as loss:
                if attempt == ATTEMPTS:
                    raise WorkerLost(f"The same clients were on {ATTEMPTS} workers as those died. {loss}") from None
                self._dismiss(hand)
                self._note(f"A node was lost, and its work runs again. {loss}")
                send(own, attempt + 1)
            else:
                total.merge(part)
                _report(hand, progress, advance)
        return total

    def close(self) -> None:
        if closing := [hand.actor.close.remote() for hand in self._hands]:
            self._ray.wait(closing, num_returns=len(closing), timeout=TICK)
        for hand in list(self._hands):
            self._dismiss(hand)

    def _deal(self, request: Request, items: list[Any]) -> dict[_Hand, list[Any]]:
        """Each item, largest first, to the worker that has the least so far."""
        hands, dealt = self._ready(), dict[_Hand, list[Any]]()
        seats = [(0, seat, index) for index, hand in enumerate(hands) for seat in range(hand.workers)]
        heapq.heapify(seats)
        for item in items:
            (load, seat, index), client = seats[0], request.owner(item)
            # Under `central` all rows are one client's, and the others are only judged.
            size = 1 if client is None or client >= len(self._sizes) else int(self._sizes[client])
            heapq.heapreplace(seats, (load + size, seat, index))
            dealt.setdefault(hands[index], []).append(item)
        return dealt

    def _lend(self, request: Request, items: list[Any]) -> States:
        clients = [client for item in items if (client := request.owner(item)) is not None]
        root = self._store.root
        return {str(file.relative_to(root)): self._ray.put(file.read_bytes()) for file in self._store.files(clients)}

    def _take_back(self, states: States) -> None:
        for name, content in states.items():
            (path := self._store.root / name).parent.mkdir(parents=True, exist_ok=True)
            write_whole(path, self._get(content))

    def _follow(self, hands: set[_Hand], advance: Advance) -> None:
        asked = {hand.actor.progress.options(concurrency_group="beside").remote(): hand for hand in hands}
        for answer in self._ray.wait(list(asked), num_returns=len(asked), timeout=0.05)[0]:
            try:
                _report(asked[answer], self._get(answer), advance)
            except WorkerLost:  # which its exchange will say
                continue

    def _ready(self, wait_for_all: bool = False) -> list[_Hand]:
        """At least one. A node that comes later joins in once it has started."""
        began, told = monotonic(), False
        while True:
            if not self._hands or monotonic() - self._looked > LOOK_AROUND:
                self._hire()
            for hand in [hand for hand in self._hands if hand.starting]:
                if self._ray.wait([hand.starting], timeout=0)[0]:
                    self._admit(hand)
            ready = [hand for hand in self._hands if not hand.starting]
            waited = monotonic() - began
            if ready and (len(ready) == len(self._hands) or not wait_for_all or waited > 12 * LOOK_AROUND):
                return ready
            if self._unfit and not self._hands and self._offers().keys() <= self._unfit.keys():
                raise next(iter(self._unfit.values()))
            if not self._hands and not told and (told := waited > LOOK_AROUND):
                self._note(f"Waiting for a node with a free {'GPU' if self._config.device == 'cuda' else 'CPU'}.")
            sleep(0.05)

    def _offers(self) -> dict[str, tuple[int, int]]:
        """The free cores and GPUs of the nodes that have what the run needs."""
        on_gpu = self._config.device == "cuda"
        found = {
            node: (int(has.get("CPU", 0)), int(has.get("GPU", 0)) * on_gpu) for node, has in cluster.free().items()
        }
        return {node: offer for node, offer in found.items() if offer[on_gpu]}

    def _hire(self) -> None:
        self._looked, threads = monotonic(), self._config.engine.threads or 1
        if not (wanted := (self._config.workers or 1) - sum(hand.workers for hand in self._hands)):
            return
        taken = {hand.node for hand in self._hands} | self._unfit.keys()
        offers = {node: offer for node, offer in self._offers().items() if node not in taken}
        seats = [[node] * (GPU_WORKERS * gpus or max(1, cores // threads)) for node, (cores, gpus) in offers.items()]
        actor = self._ray.remote(concurrency_groups={"beside": 1})(Node)
        for node, workers in Counter(islice(filter(None, chain(*zip_longest(*seats))), wanted)).items():
            cores, gpus = offers[node][0], min(offers[node][1], workers)
            place = self._ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, soft=False)
            claim = {"num_cpus": min(cores, gpus or workers * threads), "num_gpus": gpus}
            made = actor.options(**claim, scheduling_strategy=place).remote()
            self._hands.append(_Hand(node, made, workers, made.start.remote(*self._parcels, workers)))

    def _admit(self, hand: _Hand) -> None:
        try:
            manner = self._get(hand.starting)
            if manner != (self._manner or manner):
                raise RunError("It computes otherwise than the first node. Try --precision fp32.")
        except FedcoError as error:
            self._unfit[hand.node] = error
            self._dismiss(hand)
            self._note(f"Going on without a node that cannot take part. {error}")
        else:
            self._manner, hand.starting = manner, None

    def _dismiss(self, hand: _Hand) -> None:
        self._ray.kill(hand.actor)
        self._hands = [other for other in self._hands if other is not hand]

    def _get(self, reference: Any) -> Any:
        errors = self._ray.exceptions
        try:
            return self._ray.get(reference)
        except errors.RayTaskError as error:
            cause = error.cause
            raise cause if isinstance(cause, FedcoError) else RunError(f"A node failed. {describe(cause)}") from None
        except errors.RayError as error:
            raise WorkerLost(describe(error)) from None


def _report(hand: _Hand, progress: int, advance: Advance) -> None:
    if progress > hand.progress:
        advance(progress - hand.progress)
        hand.progress = progress
