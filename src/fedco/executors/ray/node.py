"""The program of a cluster's node: a local executor, whose one sum is all of the training that leaves the node."""

import shutil
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock
from typing import Any

from fedco.engine import machine
from fedco.engine.store import ClientStore
from fedco.engine.sums import Sum
from fedco.engine.worker import Request, Worker
from fedco.errors import extra
from fedco.executors.local import LocalExecutor
from fedco.executors.ray.parcel import Parcel, Samples

States = dict[str, Any]
"""Ray's references to files of clients' state, by their paths in the store."""


class Node:
    def __init__(self) -> None:
        self._stack, self._lock, self._done = ExitStack(), Lock(), 0

    def start(self, parcel: Parcel, samples: Samples, workers: int) -> tuple[str, tuple[bool, ...]]:
        """Returns what two nodes must have alike to give the same bytes."""
        job, enter = replace(parcel.open(), data=samples.open()), self._stack.enter_context
        device = job.config.device
        self._executor = enter(closing(LocalExecutor(workers, device, machine.gpus()[1:] if device == "cuda" else [])))
        enter(machine.tuned(job.config.engine.threads, device))
        worker = Worker(job, lambda _: None)
        self._store = worker.store = ClientStore(Path(enter(TemporaryDirectory(prefix="fedco")), "state"))
        self._executor.start(worker, lambda _: None)
        return worker.config.precision, worker.replica.network.manner()

    def exchange(self, request: Request, items: list[Any], states: States) -> tuple[Sum, States, int]:
        """The sum, the files that the items have written, and the progress. The node keeps none of them."""
        ray, root = extra("ray"), self._store.root
        try:
            for name, content in states.items():
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                (root / name).write_bytes(ray.get(content))
            given = {(root / name).stat().st_ino: root / name for name in states}
            total = self._executor.exchange(request, items, self._advance)
            written = [file for file in root.rglob("*.safetensors") if given.get(file.stat().st_ino) != file]
            return total, {str(file.relative_to(root)): ray.put(file.read_bytes()) for file in written}, self._done
        finally:
            shutil.rmtree(root, ignore_errors=True)

    def progress(self) -> int:
        """Since the start. It is called beside `exchange`."""
        return self._done

    def close(self) -> None:
        self._stack.close()

    def _advance(self, amount: int) -> None:
        with self._lock:
            self._done += amount
