"""This machine's cores or GPUs, with a process for each: the calling one, and its children."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain
from typing import Any

from fedco.engine.sums import Sum
from fedco.engine.worker import Advance, Request, Worker
from fedco.errors import FedcoError, RunError, WorkerLost, describe
from fedco.executors.board import Board, Receipt
from fedco.executors.seats import seat_for
from fedco.process import Child


class LocalExecutor:
    """A child joins in once it has started, so a short run never waits for one. Who serves an item changes nothing."""

    def __init__(self, workers: int, device: str, other_gpus: Sequence[Mapping[str, str]]) -> None:
        """`other_gpus` are the environments of processes that each see one GPU. They share the workers."""
        children = other_gpus[: workers - 1] if device == "cuda" else [{}] * (workers - 1)
        own, *self._streams = (len(range(i, workers, 1 + len(children))) for i in range(1 + len(children)))
        self._seat, self._jobs, self._requests = seat_for(device, own), Board(), Board()
        self._remotes = [_Remote(self._jobs, self._requests, environment) for environment in children]

    def start(self, worker: Worker, note: Callable[[str], None]) -> None:
        try:
            receipt = self._jobs.put(worker.job if self._remotes else None)
        except Exception as error:
            note(f"Training in one process, since the model or method cannot be sent to another. {describe(error)}")
            self._dismiss()
        for remote, streams in zip(self._remotes, self._streams, strict=False):
            remote.start(receipt, streams, worker, note)
        self._seat.start(worker)

    def exchange(self, request: Request, items: list[Any], advance: Advance) -> Sum:
        queue = deque(items)
        first = queue.popleft()
        helping = []
        if queue and self._remotes:
            receipt = self._requests.put(request)
            helping = [remote.help(receipt, queue, advance) for remote in self._remotes]
        total = self._seat.exchange(request, chain([first], _drain(queue)), advance)
        for future in helping:
            if not future.cancel() and (part := future.result()) is not None:
                total.merge(part)
        return total

    def close(self) -> None:
        self._dismiss()
        self._seat.close()
        self._jobs.close()
        self._requests.close()

    def _dismiss(self) -> None:
        while self._remotes:
            self._remotes.pop().close()


class _Remote:
    """A child, and the thread that feeds it."""

    def __init__(self, jobs: Board, requests: Board, environment: Mapping[str, str]) -> None:
        self._replies = Board()
        boards = jobs.descriptor, requests.descriptor, self._replies.descriptor
        self._child = Child("fedco.executors.child:serve", boards, environment)
        self._thread, self._closed = ThreadPoolExecutor(1), False

    def start(self, job: Receipt, streams: int, like: Worker, note: Callable[[str], None]) -> None:
        def join() -> bool:
            try:
                if self._ask((job, str(like.store.root), streams), lambda _: None) != like.replica.network.manner():
                    raise RunError("A worker's check of the fast path ended otherwise than this process's.")
            except FedcoError as error:
                # The user did not ask for a further GPU, which may be someone else's.
                if like.device != "cuda":
                    raise
                if not self._closed:
                    note(f"Going on without one of the GPUs. {error}")
                return False
            return True

        self._started = self._thread.submit(join)

    def help(self, request: Receipt, queue: deque[Any], advance: Advance) -> Future[Sum | None]:
        return self._thread.submit(self._help, request, queue, advance)

    def close(self) -> None:
        self._closed = True
        self._child.kill()
        self._thread.shutdown(cancel_futures=True)
        self._child.close()
        self._replies.close()

    def _help(self, request: Receipt, queue: deque[Any], advance: Advance) -> Sum | None:
        try:
            if not self._started.result():
                return None
            began = False
            for item in _drain(queue):
                if not began:
                    with self._alive():
                        self._child.connection.send(request)
                    began = True
                advance(self._ask(item, advance))  # which returns when the child has room for another
            return self._replies.get(self._ask(None, advance)) if began else None
        except BaseException:
            queue.clear()  # the others stop after their present item
            raise

    def _ask(self, message: object, advance: Advance) -> Any:
        with self._alive():
            self._child.connection.send(message)
            while (reply := self._child.connection.recv())[0] == "progress":
                advance(reply[1])
        if reply[0] == "error":
            raise reply[1]
        return reply[1]

    @contextmanager
    def _alive(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, ConnectionError):
            raise WorkerLost(f"A worker {self._child.ending()}. If memory ran out, use fewer --workers.") from None


def _drain(queue: deque[Any]) -> Iterator[Any]:
    """Items until there are none, while other threads take from the same queue."""
    while True:
        try:
            item = queue.popleft()
        except IndexError:
            return
        yield item
