"""Runs whole cells on a Ray cluster, each in a scratch folder whose files come back to the comparison's."""

from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from queue import SimpleQueue
from tempfile import TemporaryDirectory
from time import monotonic
from typing import Any

from fedco.data import sources
from fedco.data.raw import Reading
from fedco.engine import suiting
from fedco.errors import describe, extra
from fedco.events import Listener
from fedco.executors.ray.executor import ATTEMPTS
from fedco.executors.ray.parcel import Parcel, Samples, loaded
from fedco.records import CHECKPOINT, STATES, SUMMARY, write_whole
from fedco.study.pool import Objects, Task, Watcher, attempt

KEEP_EVERY = 60.0
"""Seconds between the checkpoints that a cell sends back. A lost node costs no more than that, and a round."""
Files = dict[str, bytes]


def run_all(tasks: list[Task], objects: Objects, workers: int, on_gpu: bool, watcher: Watcher) -> None:
    """Begin the tasks in order, at most `workers` at once."""
    ray, queue, losses = extra("ray"), deque(tasks), Counter[Path]()
    cell, running = ray.remote(max_retries=0, num_gpus=int(on_gpu))(_cell), dict[Any, Task]()

    @cache
    def samples(data: str, reading: Reading) -> Any:
        return ray.put(Samples.of(sources.load(objects[tasks[0].method].get("data", data), Listener(), reading)))

    @cache
    def parcel(model: str | None, method: str) -> Any:
        own = objects[method]
        named = next(task.config.method for task in tasks if task.method == method)
        found = loaded(own.get("model", model), own.get("method", named))
        return ray.put(Parcel.of({key: value for key, value in found.items() if value is not None}))

    try:
        while queue or running:
            while queue and len(running) < workers:
                config = (task := queue.popleft()).config
                given = parcel(config.model, task.method), samples(config.data, suiting.reading(config))
                running[cell.options(num_cpus=config.engine.threads).remote(task, *given, _read(task.folder))] = task
            task = running[stream := ray.wait(list(running))[0][0]]
            try:
                ended, failure, files = ray.get(next(stream))
            except ray.exceptions.RayError as error:
                losses[task.folder] += 1
                if losses[task.folder] < ATTEMPTS and not isinstance(error, ray.exceptions.RayTaskError):
                    watcher.note("A node was lost, and its cell goes on elsewhere.")
                    queue.appendleft(running.pop(stream))
                    continue
                cause = describe(getattr(error, "cause", error))
                ended, failure, files = True, {"status": "failed", "error": f"Its worker failed. {cause}"}, {}
            _write(task.folder, files)
            if ended:
                watcher.ended(running.pop(stream), failure)
            else:
                watcher.round(task)
    finally:
        for stream in running:
            ray.cancel(stream, force=True)


def _cell(task: Task, parcel: Parcel, samples: Samples, files: Files) -> Iterator[tuple[bool, Any, Files]]:
    """The program of a worker. After each round and at the end: whether it has ended, how it failed, and its files."""
    objects, news, kept = parcel.open() | {"data": samples.open()}, SimpleQueue[Files | None](), monotonic()
    here = {"executor": "local", "ray_address": None, "workers": task.config.workers and 1}

    def report(task: Task) -> None:
        nonlocal kept
        due = monotonic() - kept > KEEP_EVERY
        kept = monotonic() if due else kept
        news.put(_read(task.folder) if due else {})

    with TemporaryDirectory(prefix="fedco") as scratch, ThreadPoolExecutor(1) as thread:
        task = task._replace(config=task.config.model_copy(update=here), folder=Path(scratch))
        _write(task.folder, files)
        outcome = thread.submit(attempt, task, {task.method: objects}, report)
        outcome.add_done_callback(lambda _: news.put(None))
        while (found := news.get()) is not None:
            yield False, None, found
        yield True, outcome.result(), _read(task.folder)


def _read(folder: Path) -> Files:
    files = [file.relative_to(folder) for file in folder.rglob("*") if file.is_file()]
    return {str(file): (folder / file).read_bytes() for file in files if not any(p[0] == "." for p in file.parts)}


def _write(folder: Path, files: Files) -> None:
    """In the order in which a run writes them, so that the folder can be resumed from wherever this is cut off."""
    for name in sorted(files, key=lambda name: (name == SUMMARY, name == CHECKPOINT)):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_whole(folder / name, files[name])
    for file in list((folder / STATES).rglob("*.safetensors")) if files else []:
        if str(file.relative_to(folder)) not in files:
            file.unlink()
