"""Runs whole cells side by side: the calling process is one lane, and the others are child processes."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from itertools import cycle, islice
from multiprocessing.connection import Connection
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

from fedco.config import Config
from fedco.engine import machine
from fedco.errors import Diverged, FedcoError, describe
from fedco.events import Listener
from fedco.executors.board import Board, Receipt
from fedco.process import Child
from fedco.runner import execute

Objects = Mapping[str, Mapping[str, Any]]
"""For each method, the data, model or parts that came as Python objects."""
Failure = dict[str, str]


class Task(NamedTuple):
    method: str
    config: Config
    """Its `workers` is the most processes that the cell has use for, or None on a GPU, where workers are streams."""
    folder: Path


class Watcher(NamedTuple):
    """Any thread may call these."""

    note: Callable[[str], None]
    round: Callable[[Task], None]
    ended: Callable[[Task, Failure | None], None]


def run_all(tasks: list[Task], objects: Objects, workers: int, gpus: list[dict[str, str]], watcher: Watcher) -> None:
    """Begin the tasks in order, with at most `workers` processes in all, which are dealt over the GPUs."""
    queue, lanes = deque(tasks), min(workers, len(tasks))
    with ExitStack() as stack:
        helping = []
        if lanes > 1:
            board = stack.enter_context(closing(Board()))
            try:
                receipt = board.put(objects)
            except Exception as error:
                watcher.note(f"Running one cell at a time, since an object cannot be sent on. {describe(error)}")
                lanes = 1
            for environment in islice(cycle(gpus or [None]), 1, lanes):
                lane = stack.enter_context(closing(_Lane(board, receipt, environment, watcher)))
                helping.append(lane.help(queue, workers // lanes))
        for task in _take(queue, workers - (lanes - 1) * (workers // max(lanes, 1))):
            watcher.ended(task, attempt(task, objects, watcher.round))
        for future in helping:
            if not future.cancel():
                future.result()


def serve(parent: Connection, board: int) -> None:
    """The program of a child. It answers tasks until the parent ends it."""
    receipt, on_gpu = parent.recv()
    try:
        if on_gpu:
            machine.require_free_gpu()
        objects = Board(board).get(receipt)
    except Exception as error:
        parent.send(describe(error))
        return
    parent.send(None)
    while True:
        parent.send(attempt(parent.recv(), objects, lambda _: parent.send("round")))


class _Rounds(Listener):
    def __init__(self, task: Task, report: Callable[[Task], None]) -> None:
        self._task, self._report = task, report

    def round(self, metrics: dict[str, Any], rounds: int) -> None:
        self._report(self._task)


def attempt(task: Task, objects: Objects, report: Callable[[Task], None]) -> Failure | None:
    try:
        execute(task.config, objects[task.method], task.folder, _Rounds(task, report), fresh=False, one_gpu=True)
    except Exception as error:
        # The lines after the first tell how to go on with a single run.
        cause = str(error).partition("\n")[0] if isinstance(error, FedcoError) else describe(error)
        return {"status": "diverged" if isinstance(error, Diverged) else "failed", "error": cause}
    return None


def _take(queue: deque[Task], workers: int) -> Iterator[Task]:
    """Tasks, each with at most `workers`, while other threads take from the same queue."""
    with suppress(IndexError):
        while task := queue.popleft():
            most = task.config.workers and min(workers, task.config.workers)
            yield task._replace(config=task.config.model_copy(update={"workers": most}))


class _Lane:
    """A child and the thread that feeds it. It takes tasks once it has started, so a short job never waits for it."""

    def __init__(self, board: Board, receipt: Receipt, environment: dict[str, str] | None, watcher: Watcher) -> None:
        """`environment` gives the child its GPU."""
        self._board, self._receipt, self._environment, self._watcher = board, receipt, environment, watcher
        self._child: Child | None = None
        self._closed, self._lock = False, Lock()
        self._thread = ThreadPoolExecutor(1)
        self._first = self._thread.submit(self._start)

    def help(self, queue: deque[Task], workers: int) -> Future[None]:
        return self._thread.submit(self._help, queue, workers)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._child:
                self._child.kill()
        self._thread.shutdown(cancel_futures=True)
        if self._child:
            self._child.close()

    def _start(self) -> Child | None:
        """A child that is ready, in place of the one before."""
        with self._lock:
            if self._closed:
                return None
            if self._child:
                self._child.close()
            child = self._child = Child(f"{__name__}:serve", [self._board.descriptor], self._environment or {})
        try:
            child.connection.send((self._receipt, self._environment is not None))
            problem = child.connection.recv()
        except (EOFError, ConnectionError):
            problem = f"It {child.ending()}."
        if problem and not self._closed:
            self._watcher.note(f"Going on without a worker that could not start. {problem}")
        return None if problem else child

    def _help(self, queue: deque[Task], workers: int) -> None:
        child, tasks = self._first.result(), _take(queue, workers)
        while child and (task := next(tasks, None)):
            try:
                child.connection.send(task)
                while (reply := child.connection.recv()) == "round":
                    self._watcher.round(task)
            except (EOFError, ConnectionError):
                if self._closed:
                    return
                cause = f"Its worker {child.ending()}. If memory ran out, use fewer --workers."
                self._watcher.ended(task, {"status": "failed", "error": cause})
                child = self._start() if queue else None
            else:
                self._watcher.ended(task, reply)
