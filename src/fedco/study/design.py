"""Fills a grid with cells: each is checked, equal ones share a folder, and earlier ones must not have changed."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any

from fedco.config import FROM_PYTHON, PLACEMENT
from fedco.data import sources
from fedco.engine import job as jobs
from fedco.engine import suiting
from fedco.engine.worker import Worker
from fedco.errors import UserError
from fedco.events import Listener
from fedco.methods import registry
from fedco.protect import combinations
from fedco.study import tuning
from fedco.study.grid import Grid, flatten
from fedco.study.results import Entry, Plan, Point, spell, spell_value

_NO_EFFECT = ("method", "seed", "tensorboard", *PLACEMENT)
"""Settings that are left out when cells are matched. The method is matched by its parts."""
_CHANGED = {
    "data": "The data is not the data on which this comparison began",
    "tensors": "The model does not have the tensors with which this comparison began",
}


def design(grid: Grid, before: Plan | None, listener: Listener) -> None:
    """Give the grid's plan its cells and trials. Whatever a run would refuse at its start is refused here."""
    plan = grid.plan
    if before and before.tune != plan.tune:
        raise _refusal(f"This comparison began with --tune {before.tune}, and now has --tune {plan.tune}")
    cells = list(_cells(grid, listener))
    folders: dict[str, Entry] = {}
    fresh = {*plan.settings, *plan.sweep} - {*before.settings, *before.sweep} if before else set()
    for old in before.cells if before else []:
        successor = _successor(old, cells, fresh)
        successor.published, folders[_digest(successor)] = old.published, old
    for cell in cells:
        same = folders.setdefault(_digest(cell), cell)
        cell.folder, cell.tuned = same.folder or _folder(cell), same.tuned
    plan.cells = cells
    plan.trials = tuning.trials(grid)


def _cells(grid: Grid, listener: Listener) -> Iterator[Entry]:
    """Seed by seed, so that a table is of use before it is full."""
    plan, note = grid.plan, cache(listener.note)
    parts: dict[tuple[str, str], tuple[dict[str, Any], list[str]]] = {}
    if "data" in grid.objects:  # a Dataset is slow to read, and may never give the same rows twice
        config, _ = grid.configure(plan.baseline, plan.seeds[0], grid.points()[0])
        loaded = sources.load(grid.objects["data"], listener, suiting.reading(config))
        if loaded.kind != "table":  # whose settings may be swept
            grid.objects["data"] = loaded
    for seed in plan.seeds:
        for point in grid.points():
            job = jobs.plan(*grid.configure(plan.baseline, seed, point), listener, grid.cluster)
            listener = Listener()  # the data's notes and progress are wanted once
            # What suits the first cell's data holds for all, or a sweep would change more than its own setting.
            suited = job.config.model_fields_set - {*plan.settings, *plan.sweep}
            plan.settings |= {key: getattr(job.config, key) for key in ("batch_size", "rounds") if key in suited}
            shared = {key: value for key, value in flatten(job.config).items() if key not in _NO_EFFECT}
            shared["data"] = job.data.fingerprint
            for method in plan.methods:
                if (key := (method, repr(point))) not in parts:
                    parts[key] = _try_out(grid, method, point, job, note)
                own, tunable = parts[key]
                yield Entry(method=method, seed=seed, point=point, folder="", tunable=tunable, resolved=shared | own)
    for point in grid.points() if plan.tune else []:
        trial = grid.configure(plan.baseline, tuning.SEED, point | tuning.conditions(plan, point))
        jobs.plan(*trial, listener, grid.cluster)


def _try_out(
    grid: Grid, method: str, point: Point, job: jobs.Job, note: Callable[[str], None]
) -> tuple[dict[str, Any], list[str]]:
    """What the method adds to a cell's resolved settings, and what can be tuned."""
    config, _ = grid.configure(method, job.config.seed, point)
    # Without the fast path, whose kernels would be compiled for nothing.
    plain = job.config.engine.model_copy(update={"fast": False})
    config = job.config.model_copy(update={"method": config.method, "parts": config.parts, "engine": plain})
    worker = Worker(replace(job, config=config, method=grid.methods[method]), note, trains=not grid.cluster)
    combinations.check_counts(config, len(job.shards.rows), sum(worker.layout.sizes))
    parts = worker.method.parts
    # The plain server step is what a method has anyway.
    found: dict[str, Any] = {"parts": [part.name for part in parts if part.name != "fedavg"]}
    found["tensors"] = worker.layout.digest()
    if any(part.name not in registry.PARTS for part in parts):
        # The user's classes can share a name and differ.
        found["parts"].append(method if config.method == FROM_PYTHON else config.method)
    for part in parts:
        found |= {f"{part.name}.{key}": value for key, value in part.model_dump(mode="json").items()}
    return found, tuning.tunable(grid, method, parts) if grid.plan.tune else []


def _successor(old: Entry, cells: list[Entry], fresh: set[str]) -> Entry:
    """The cell that is the same computation as `old`. The settings in `fresh` are given for the first time."""

    def changes(cell: Entry) -> list[str]:
        # A setting that `old` does not know came with a later version of fedco, and counts once the user sets it.
        known = [key for key in cell.resolved if key in old.resolved or key in fresh]
        return [key for key in known if cell.resolved[key] != old.resolved.get(key)]

    alike = (cell for cell in cells if (cell.method, cell.seed) == (old.method, old.seed))
    nearest = min(alike, key=lambda cell: (len(changes(cell)), any(cell.point[k] != v for k, v in old.point.items())))
    for key in changes(nearest):
        was, now = (
            "unset" if (value := entry.resolved.get(key)) is None else spell_value(value) for entry in (old, nearest)
        )
        raise _refusal(_CHANGED.get(key, f"This comparison began with {key} = {was}, and now has {now}"))
    if differing := sorted({*old.tunable} ^ {*nearest.tunable}):
        raise _refusal(f"{differing[0]} is fixed in one command and tuned in the other")
    return nearest


def _refusal(cause: str) -> UserError:
    return UserError(f"{cause}.\nCells of both kinds would not compare. Put it back as it was, or use another --out.")


def _digest(cell: Entry) -> str:
    return hashlib.sha256(json.dumps([cell.seed, cell.resolved, cell.tunable], sort_keys=True).encode()).hexdigest()


def _folder(cell: Entry) -> str:
    name = re.sub(r"[^\w.+=-]+", "_", f"{cell.method} {spell(cell.point)}".strip(), flags=re.ASCII)
    return f"cells/{name[:100]}_seed{cell.seed}_{_digest(cell)[:8]}"
