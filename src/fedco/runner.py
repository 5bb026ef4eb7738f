"""One run from its configuration to its finished folder."""

import shlex
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from torch import nn

from fedco.callbacks import Callback, tensorboard
from fedco.config import AT_SITES, FROM_PYTHON, PLACEMENT, Config, merge, setting_names
from fedco.data.raw import by, listed
from fedco.engine import machine
from fedco.engine.census import Census
from fedco.engine.folder import RunFolder, next_free
from fedco.engine.job import Job, plan
from fedco.engine.rounds import Federation
from fedco.engine.worker import Machines, Worker
from fedco.errors import Diverged, RunError, UserError, describe
from fedco.events import Listener
from fedco.executors.local import LocalExecutor
from fedco.executors.ray.cluster import connected
from fedco.executors.ray.executor import RayExecutor
from fedco.protect import combinations
from fedco.protect.budget import Ledger
from fedco.records import CHECKPOINT, Result

CHANGEABLE = ("rounds", "eval_every", "precision", "alone", "tensorboard", *PLACEMENT)
RESUMABLE = (*CHANGEABLE, "data", "model", "method")
"""The settings that may differ when a run is resumed. The last three may move, and are checked by content."""


def execute(
    config: Config,
    objects: Mapping[str, Any],
    out: Path | None,
    listener: Listener,
    fresh: bool,
    one_gpu: bool = False,
    on_round: Callback | None = None,
) -> Result:
    """Train in `out`, or in the next numbered folder. Unless `fresh`, go on from the checkpoint there."""
    if fresh and out is not None:
        RunFolder(out).refuse_if_used()
    on_ray = config.executor == "ray"
    with connected(config.ray_address) if on_ray else nullcontext() as cluster:
        job = plan(config, objects, listener, cluster, None if fresh else Ledger.read(out).scale)
        device, workers = job.config.device, job.config.workers
        assert workers is not None
        gpus = machine.gpus()[1:] if device == "cuda" and not (one_gpu or on_ray) else []
        with closing(RayExecutor() if on_ray else LocalExecutor(workers, device, gpus)) as executor:
            return conduct(job, Census.of(job), executor, out, listener, fresh, on_round)


def conduct(
    job: Job,
    census: Census,
    executor: Machines,
    out: Path | None,
    listener: Listener,
    fresh: bool,
    on_round: Callback | None,
) -> Result:
    """The server's side of a run, wherever `executor` has the clients train."""
    trains = isinstance(executor, LocalExecutor)
    with machine.tuned(job.config.engine.threads or 1, job.config.device if trains else "cpu"):
        listener.begin("Preparing the model", 0)
        worker = Worker(job, listener.note, trains)
        combinations.check_counts(worker.config, int(census.sizes.sum()), sum(worker.layout.sizes))
        # Only now is the run known to be sound, so that a mistake leaves no folder behind.
        folder = RunFolder(out or _numbered())
        with folder.locked():
            if fresh:
                folder.refuse_if_used()
            with _explained(folder.path, worker.config):
                worker.store = folder.store
                executor.start(worker, listener.note)
                if job.config.private and not ((folder.path / CHECKPOINT).exists() or Ledger.read(folder.path).rounds):
                    Ledger(scale=job.scale).write(folder.path)
                server = folder.open(worker.config, census.describe(), worker.initial, _identity(worker))
                for line in _introduce(worker, census, folder.path, server.round):
                    listener.note(line)
                with tensorboard(folder.path, folder.metrics()) if job.config.tensorboard else nullcontext() as log:
                    callbacks = [*filter(None, (log, on_round))]
                    Federation(worker, census, executor, folder, listener).run(server, callbacks)
    return Result.read(folder.path)


def _numbered() -> Path:
    try:
        return next_free()
    except OSError as error:
        raise UserError(f"Cannot make a folder under runs/: {error.strerror}. Name one with --out.") from None


def _identity(worker: Worker) -> dict[str, Any]:
    """What must not change between a run and its continuation."""
    parts = {part.name: part.model_dump(mode="json") for part in worker.method.parts}
    contents: dict[str, Any] = {
        "data": worker.job.data.fingerprint,
        "model": worker.layout.digest(),
        "method": "+".join(parts),
    }
    if worker.config.private:  # the noise was chosen for them
        contents["rounds"] = worker.config.rounds
    # A setting that was there and is now unset has changed too.
    unset = dict.fromkeys(name for name in setting_names(Config) if name not in RESUMABLE)
    return unset | contents | merge(worker.config.model_dump(mode="json", exclude={*RESUMABLE, "parts"}), parts)


def _introduce(worker: Worker, census: Census, folder: Path, done: int) -> list[str]:
    config, job = worker.config, worker.job
    data, sizes = job.data, census.sizes
    held = f", {census.validation_rows:,} validation" if census.validation_rows else ""
    rows = f"{sizes.sum():,} training{held} and {census.test_rows:,} test rows"
    span = "" if config.hides_clients else f" of {sizes.min():,} to {sizes.max():,} rows"
    split = config.partition + (f" with α = {config.alpha:g}" if config.partition in ("dirichlet", "quantity") else "")
    named = f": {listed(data.owners)}" if config.partition == "natural" else ""
    where = f"{config.precision} on {config.device}, workers: {config.workers}"
    where = "trained at the sites" if config.data == AT_SITES else where
    parts = "+".join(part.name for part in worker.method.parts)
    method = config.method if config.method == parts else f"{config.method} ({parts})"
    return [
        f"Data     {config.data}: {rows} of {by(job.inputs['input_shape'])}",
        f"Classes  {len(data.classes):,}: {listed(data.classes)}",
        f"Clients  {len(sizes):,}{span}, {split}, {config.per_round:,} a round" + named,
        f"Model    {config.model}: {worker.layout.sizes[0]:,} parameters{' to train' * config.freeze}, {where}",
        f"Method   {method}, rounds: {config.rounds}, local epochs: {config.epochs}",
        f"Steps    batches of {config.batch_size}, {config.optimizer} at {config.lr:g}, augment: {config.augment}",
        *_protections(worker, int(sizes.sum())),
        f"Folder   {folder}" + (f", going on after round {done}" if done else ""),
    ]


def _protections(worker: Worker, rows: int) -> Iterator[str]:
    config, job = worker.config, worker.job
    if config.robust != "none":
        yield f"Robust   {config.robust}, for up to {combinations.tolerated(config)} faulty clients a round"
    if config.private:
        public = "" if job.tests_in_private() else ". No client owns the test rows, so they are taken to be public"
        noise = f"noise {worker.budget(rows).noise:.3g} times the clip"
        promise = f"ε = {config.dp_epsilon:g} and δ = {config.dp_delta:g} for each {config.private}"
        yield f"Privacy  {promise}, {noise}{public}"
    if config.private == "record" and any(isinstance(m, nn.GroupNorm) for m in worker.replica.network.model.modules()):
        yield "         BatchNorm would mix records, so any that trains is GroupNorm here. Use the model by fedco.load"
    if config.secure_sum:
        real = config.data == AT_SITES
        yield "Secure   " + (
            "only sums reach the coordinator" if real else "a simulation gives the same sums, unmasked"
        )


@contextmanager
def _explained(folder: Path, config: Config) -> Iterator[None]:
    """Say, with whatever stops a run, how to go on."""
    if FROM_PYTHON in (config.data, config.model, config.method):
        how = f"Continue with fedco.resume({str(folder)!r}), passing the same Python objects."
    else:
        how = f"Continue with: fedco resume {shlex.quote(str(folder))}"
    try:
        yield
    except UserError:
        raise
    except Diverged as error:
        raise Diverged(f"{error}\nThe last good checkpoint is in {folder}. Try a lower --lr in a new run.") from None
    except RunError as error:
        raise RunError(f"{error}\n{how}") from None
    except KeyboardInterrupt as interrupt:
        interrupt.add_note(how)
        raise
    except Exception as error:
        raise RunError(f"The run stopped. {describe(error)}\n{how}") from error
