"""The program of a local worker process."""

import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from time import monotonic
from typing import Any

from fedco.engine import machine
from fedco.engine.store import ClientStore
from fedco.engine.sums import Sum
from fedco.engine.worker import Worker
from fedco.errors import FedcoError, RunError, describe
from fedco.executors.board import Board

TICK = 0.2
"""Seconds between reports of progress."""


def serve(parent: Connection, jobs: int, requests: int, replies: int) -> None:
    """Answer the parent's messages until it ends this process. The numbers are descriptors of boards."""
    try:
        receipt, states = parent.recv()
        job = Board(jobs).get(receipt)
        with machine.tuned(job.config.engine.threads):
            worker = Worker(job, lambda _: None)
            worker.store = ClientStore(Path(states))
            parent.send(("ready", 0))
            while True:
                _exchange(parent, worker, Board(requests), Board(replies))
    except FedcoError as error:
        parent.send(("error", error))
    except Exception as error:
        parent.send(("error", RunError(f"A worker failed. {describe(error)}")))
    sys.exit(1)


def _exchange(parent: Connection, worker: Worker, requests: Board, replies: Board) -> None:
    request, total = requests.get(parent.recv()), Sum()
    while (item := parent.recv()) is not None:
        progress = _Progress(parent.send)
        for amount in worker.serve(request, item, total):
            progress.advance(amount)
        parent.send(("served", progress.unsent))
    parent.send(("sum", replies.put(total)))


class _Progress:
    def __init__(self, send: Callable[[Any], None]) -> None:
        self._send, self._last, self.unsent = send, monotonic(), 0

    def advance(self, amount: int) -> None:
        self.unsent += amount
        if monotonic() - self._last > TICK:
            self._send(("progress", self.unsent))
            self._last, self.unsent = monotonic(), 0
