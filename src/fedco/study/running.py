"""One comparison from its request to its finished folder."""

import json
import shlex
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from threading import Lock

import torch

from fedco.config import FROM_PYTHON
from fedco.engine import machine
from fedco.engine.folder import RunFolder, next_free
from fedco.errors import RunError, UserError
from fedco.events import Listener
from fedco.executors.ray.cluster import connected
from fedco.records import CHECKPOINT, REPORT, write_whole
from fedco.study import cluster, exports, pool, tuning
from fedco.study.design import design
from fedco.study.grid import Grid, Request, lay_out
from fedco.study.results import FAILURE, PLAN, Cell, Comparison, Entry, Plan, spell


def compare(
    request: Request, out: Path | None, listener: Listener, checked: Callable[[Grid], None] = lambda _: None
) -> Comparison:
    """Run what `out` lacks of the request. Without it, take the next numbered folder.

    `checked` is called before anything is written.
    """
    with ExitStack() as stack:
        if begun := out and Comparison.holds(out):
            stack.enter_context(RunFolder(out).locked())
        grid = stack.enter_context(prepared(request, out, listener))
        checked(grid)
        folder = out or next_free()
        if not begun:
            # Only now is the comparison known to be sound, so that a mistake leaves no folder behind.
            stack.enter_context(RunFolder(folder).locked())
            _refuse_if_used(folder)
        with _explained(folder):
            _Progress(grid, folder, listener).complete()
    comparison = Comparison.read(folder)
    if failed := sum(cell.status == "failed" for cell in comparison.cells):
        listener.note(f"{failed} of {len(comparison.cells)} cells failed. {_how_to_go_on(folder)}")
    return comparison


@contextmanager
def prepared(request: Request, folder: Path | None, listener: Listener) -> Iterator[Grid]:
    """Check every cell, against the folder too, and write nothing. The grid's cluster lasts until the end."""
    before = Plan.read(folder) if folder and Comparison.holds(folder) else None
    if folder and not before:
        _refuse_if_used(folder)
    grid = lay_out(request, before)
    config, _ = grid.configure(grid.plan.baseline, grid.plan.seeds[0], grid.points()[0])
    with connected(config.ray_address) if config.executor == "ray" else nullcontext() as room:
        grid = replace(grid, cluster=room)
        listener.begin("Checking the cells", 0)
        with machine.tuned(1):  # on a busy machine, threads wait far longer for each other than such small work takes
            design(grid, before, listener)
        yield grid


def _how_to_go_on(folder: Path) -> str:
    plan = Plan.read(folder)
    if FROM_PYTHON in (*plan.methods.values(), *plan.settings.values()):
        return "Continue by calling fedco.compare again with the same arguments."
    return f"Continue with: fedco resume {shlex.quote(str(folder))}"


def processes(grid: Grid) -> int:
    """How many may train at once."""
    if _on_gpu(grid):
        return grid.workers or (grid.cluster.gpus if grid.cluster else len(machine.gpus()))
    cores = grid.cluster.cores if grid.cluster else machine.cores()
    return grid.workers or max(1, cores // grid.plan.settings.get("engine.threads", 1))


def _on_gpu(grid: Grid) -> bool:
    has_one = grid.cluster.gpus > 0 if grid.cluster else torch.cuda.is_available()
    return grid.plan.settings.get("device") != "cpu" and has_one


def unfinished(entries: list[Entry], folder: Path) -> dict[str, tuple[Entry, int]]:
    """By folder, the computations that are still to do, with the rounds that each has left."""
    found: dict[str, tuple[Entry, int]] = {}
    for entry in entries:
        # A cell that diverged would do so again, at the same step.
        if (cell := Cell.read(folder, entry)).status in ("pending", "failed"):
            done = len(cell.result.metrics) if cell.result else 0
            found.setdefault(entry.folder, (entry, entry.resolved["rounds"] - done))
    return found


class _Progress:
    """Takes a folder from what it holds to what its plan asks for."""

    def __init__(self, grid: Grid, folder: Path, listener: Listener) -> None:
        self.grid, self.plan, self.folder, self.listener = grid, grid.plan, folder, listener
        self._lock = Lock()

    def complete(self) -> None:
        plan = self.plan
        self._save()
        self.listener.note(f"Folder   {self.folder}")
        chosen = {(cell.method, repr(cell.point)) for cell in plan.cells if cell.tuned}
        if trials := [trial for trial in plan.trials if (trial.method, repr(trial.point)) not in chosen]:
            # A choice is final, so a trial whose worker was killed gets a second chance first.
            for _ in range(2):
                self._run("Tuning", trials)
        tuning.choose(plan, self.folder)
        self._save()
        self._run("Comparing", plan.cells)

    def _save(self) -> None:
        write_whole(self.folder / PLAN, self.plan.model_dump_json(indent=1).encode())
        exports.write(Comparison.read(self.folder))

    def _run(self, stage: str, entries: list[Entry]) -> None:
        left = unfinished(entries, self.folder)
        if not left:
            return
        tasks, objects, waiting = [], {}, {}
        for entry, _ in left.values():
            trial = tuning.conditions(self.plan, entry.point) if entry.seed == tuning.SEED and self.plan.tune else {}
            config, objects[entry.method] = self.grid.configure(
                entry.method, entry.seed, entry.point | entry.tuned | trial
            )
            config = config.model_copy(update={"workers": None if _on_gpu(self.grid) else entry.resolved["per_round"]})
            tasks.append(pool.Task(entry.method, config, self.folder / entry.folder))
            waiting[tasks[-1].folder] = entry
            (tasks[-1].folder / FAILURE).unlink(missing_ok=True)
        total, workers = len({entry.folder for entry in entries}), processes(self.grid)

        def ended(task: pool.Task, failure: pool.Failure | None) -> None:
            with self._lock:
                if failure:
                    task.folder.mkdir(parents=True, exist_ok=True)
                    write_whole(task.folder / FAILURE, json.dumps(failure).encode())
                cell = Cell.read(self.folder, waiting.pop(task.folder))
                self.listener.note(f"{total - len(waiting):>{len(str(total))}}/{total}  {self._outcome(cell)}")
                exports.write(Comparison.read(self.folder))

        self.listener.note(f"{stage}: {len(tasks)} of {total} runs to do, workers: {workers}")
        self.listener.begin(stage, sum(rounds * entry.resolved["epochs"] for entry, rounds in left.values()))
        watcher = pool.Watcher(self.listener.note, lambda task: self.listener.advance(task.config.epochs), ended)
        if self.grid.cluster:
            cluster.run_all(tasks, objects, workers, _on_gpu(self.grid), watcher)
        else:
            pool.run_all(tasks, objects, workers, machine.gpus() if _on_gpu(self.grid) else [], watcher)

    def _outcome(self, cell: Cell) -> str:
        trial = self.plan.tune and cell.seed == tuning.SEED
        label = f"{cell.method}, {spell(cell.point | cell.tuned)}" if trial else cell.label
        if not cell.summary:
            return f"{label}  {cell.status}: {cell.error}"
        # Whoever watches the tuning is not shown test accuracy either.
        names = ["validation"] if trial else ["validation", "test"]
        scores = [f"{name} {cell.summary[key]:.2%}" for name in names if (key := f"{name}_accuracy") in cell.summary]
        return "  ".join([label, *scores, f"{cell.summary['seconds']:.1f} s"])


def _refuse_if_used(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Give --out a folder.")
    for name in (PLAN, CHECKPOINT, REPORT, "cells", "trials", *exports.FILES):
        if (folder / name).exists():
            raise UserError(f"{folder} already holds {name}, and is no comparison to extend. Choose another --out.")


@contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt as interrupt:
        # A cell's own note would send the user to that cell alone.
        interrupt.__notes__ = [_how_to_go_on(folder)] if Comparison.holds(folder) else []
        raise
    except OSError as error:
        raise RunError(f"The comparison stopped: {error}.\nThe same command goes on from here.") from None
