"""How long a comparison will take, from a few batches of each method on this machine."""

from contextlib import closing
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import NamedTuple

import numpy as np

from fedco.data.dataset import Split
from fedco.engine import job as jobs
from fedco.engine import machine
from fedco.engine.census import Census
from fedco.engine.evaluation import evaluate
from fedco.engine.folder import RunFolder
from fedco.engine.rounds import Federation
from fedco.engine.worker import Worker
from fedco.errors import Diverged
from fedco.events import Listener
from fedco.executors.local import LocalExecutor
from fedco.methods.context import Server
from fedco.study.grid import Grid
from fedco.study.results import Entry
from fedco.study.running import processes, unfinished

BATCHES = 4
TEST_ROWS = 128


class Pace(NamedTuple):
    """Seconds, if every client took part."""

    epoch: float
    round: float
    """What a round takes besides its epochs."""
    evaluation: float


def announce(grid: Grid, folder: Path | None, listener: Listener) -> None:
    cells = grid.plan.cells
    whole = {cell.folder: (cell, cell.resolved["rounds"]) for cell in cells}
    left = list((unfinished(cells, folder) if folder else whole).values())
    if not left:
        return
    alike = {_kind(cell): cell for cell, _ in left}
    listener.begin("Timing a few batches", len(alike))
    paces = {}
    for kind, cell in alike.items():
        paces[kind] = _measure(grid, cell)
        listener.advance(1)
    workers, cores = processes(grid), grid.cluster.cores if grid.cluster else machine.cores()
    total = sum(seconds(cell, rounds, paces[_kind(cell)]) for cell, rounds in left) / min(workers, cores)
    listener.note(f"Expected time: about {spoken(total)} for {len(left)} runs, workers: {workers}")


def seconds(cell: Entry, rounds: int, pace: Pace) -> float:
    """What one worker takes for `rounds` more rounds of the cell."""
    settings = cell.resolved
    training = (settings["epochs"] * pace.epoch + pace.round) * settings["per_round"] / settings["clients"]
    evaluations = max(1, rounds // settings["eval_every"]) if settings["eval_every"] else 1
    return float(rounds * training + evaluations * pace.evaluation)


def spoken(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(2, seconds):.0f} seconds"


def _kind(cell: Entry) -> tuple[object, ...]:
    """Cells of one kind have the same pace."""
    return cell.method, *(cell.resolved[key] for key in ("data", "tensors", "batch_size"))


class _Steps(Listener):
    def __init__(self) -> None:
        self.times: list[float] = []

    def advance(self, amount: int) -> None:
        if amount:
            self.times.append(perf_counter())


def _measure(grid: Grid, cell: Entry) -> Pace:
    job = jobs.plan(*grid.configure(cell.method, cell.seed, cell.point), Listener())
    brief = _shortened(job)
    device, threads = job.config.device, job.config.engine.threads or 1
    with (
        TemporaryDirectory() as scratch,
        closing(LocalExecutor(1, device, [])) as executor,
        machine.tuned(threads, device),
    ):
        folder, worker = RunFolder(Path(scratch)), Worker(brief, lambda _: None)
        worker.store = folder.store
        executor.start(worker, lambda _: None)
        server, census = Server(worker.initial), Census.of(brief)
        # The first pass loads kernels, and some methods do more from their second round on.
        for _ in range(2):
            steps, began = _Steps(), perf_counter()
            try:
                Federation(worker, census, executor, folder, steps).train_round(server, [0])
            except Diverged:
                return Pace(0, 0, 0)
            trained = perf_counter()
            evaluate(census, executor, server.weights, False, lambda _: None)
            evaluation = perf_counter() - trained
    step = min((later - earlier for earlier, later in pairwise(steps.times)), default=trained - began)
    epoch, scale = step * len(steps.times), len(job.shards.rows) / len(brief.shards.rows)
    tests = (len(job.data.test.y) + len(job.validation)) / len(brief.data.test.y)
    return Pace(epoch * scale, max(0, trained - began - epoch) * scale, evaluation * tests)


def _shortened(job: jobs.Job) -> jobs.Job:
    """One epoch of one client with a few batches. They come from a real client, since its classes decide some work."""
    rows = np.random.default_rng(0).choice(job.shards[0], BATCHES * job.config.batch_size)
    test = job.data.test
    return replace(
        job,
        config=job.config.model_copy(update={"epochs": 1, "clients": 1, "per_round": 1, "partition": "iid"}),
        data=replace(job.data, test=Split(test.x[:TEST_ROWS], test.y[:TEST_ROWS])),
        shards=jobs.Shards(rows, np.array([0, len(rows)])),
        validation=job.validation[:0],
    )
