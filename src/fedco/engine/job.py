"""From settings to a job: the data loaded and split, and the open settings worked out."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike, fspath
from typing import Any

import numpy as np
import torch

from fedco import config as settings
from fedco.config import AT_SITES, FROM_PYTHON, Config, EngineSettings
from fedco.data import sources
from fedco.data.dataset import Data, Split
from fedco.data.feature_skew import with_feature_skew
from fedco.data.partition import are_sites, hold_out, hold_out_at_sites, partition
from fedco.engine import frozen, machine, rescaling, suiting
from fedco.engine.machine import Room
from fedco.engine.measures import MOST_CLASSES
from fedco.errors import UserError, extra
from fedco.events import Listener
from fedco.methods import registry
from fedco.methods.registry import MethodSource
from fedco.models import factory
from fedco.models.factory import ModelSource
from fedco.protect import combinations
from fedco.seeds import Purpose, stream

GPU_WORKERS = 16
_LOCATE = {"data": sources.locate, "model": factory.locate, "method": registry.canonical}


@dataclass(frozen=True)
class Shards:
    """Each client's training rows, end to end."""

    rows: np.ndarray
    bounds: np.ndarray

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, client: int) -> np.ndarray:
        return self.rows[self.bounds[client] : self.bounds[client + 1]]

    def pooled(self) -> "Shards":
        return Shards(np.sort(self.rows), self.bounds[[0, -1]])


@dataclass(frozen=True)
class Job:
    """All that a worker needs to take part in a run."""

    config: Config
    data: Data
    shards: Shards
    validation: np.ndarray
    model: ModelSource
    method: MethodSource
    inputs: dict[str, Any]
    """What the delivered model takes, as `summary.json` says it. Under `freeze`, `data` holds features instead."""
    scale: rescaling.Scale | None = None
    """Under privacy, the noisy estimate from which `data` has its scale."""

    def tests_in_private(self) -> bool:
        """Test rows that no client owns are taken to be public."""
        return bool(self.config.private) and self.config.partition == "natural" and self.data.test.owner is not None

    def test_owners(self) -> np.ndarray | None:
        """Each test row's client, where they have one."""
        return self.data.test.owner if self.config.partition == "natural" or self.config.split.feature_skew else None

    def client_names(self) -> list[str]:
        natural = self.config.partition == "natural"
        return list(self.data.owners) if natural else [str(client) for client in range(len(self.shards))]


def configure(*layers: Mapping[str, Any]) -> tuple[Config, dict[str, Any]]:
    """The configuration that layers of settings describe, and the data, model or method that came as objects."""
    objects: dict[str, Any] = {}
    plain = []
    for layer in layers:
        layer = {key: fspath(value) if isinstance(value, PathLike) else value for key, value in layer.items()}
        if isinstance(names := layer.get("method"), list | tuple) and all(isinstance(name, str) for name in names):
            layer["method"] = "+".join(names)
        for key in _LOCATE:
            if not isinstance(layer.get(key), str | int | float | None):
                objects[key], layer[key] = layer[key], FROM_PYTHON
        plain.append(layer)
    values = settings.merge(*plain)
    objects = {key: value for key, value in objects.items() if values[key] == FROM_PYTHON}
    for key, locate in _LOCATE.items():
        if values.get(key) == FROM_PYTHON and key not in objects:
            raise UserError(f"This run's {key} was a Python object. Pass it again, from Python, as {key}=...")
        if isinstance(values.get(key), str) and key not in objects and values[key] != AT_SITES:
            values[key] = locate(values[key])
    # A method that is neither text nor an object is a number, which `build` refuses.
    named = values["method"] if isinstance(values.get("method"), str) else []
    parts = registry.sections(objects.get("method", named))
    return settings.build(values, parts), objects


def plan(
    config: Config,
    objects: Mapping[str, Any],
    listener: Listener,
    cluster: Room | None = None,
    scale: rescaling.Scale | None = None,
) -> Job:
    """`scale` is the one that a private run has released already."""
    check(config, cluster)
    if config.data == AT_SITES:
        raise UserError("This run's data lies at its sites. Use `fedco serve`, or simulate it with --data.")
    data = sources.load(objects.get("data", config.data), listener, suiting.reading(config))
    config = suiting.with_partition(config, data)
    rows, validation = validation_split(data.train, config)
    parts = partition(data, rows, config, stream(config.seed, Purpose.PARTITION), listener)
    if strength := config.split.feature_skew:
        owned = config.partition == "natural"
        data = with_feature_skew(data, parts, strength, owned, stream(config.seed, Purpose.FEATURES))
    if config.private:
        if config.partition == "natural" and len(validation) and data.test.owner is None:
            raise UserError(
                "The clients' validation rows are private, and the test rows public. Leave out --validation."
            )
        scale = rescaling.estimated(data, parts, config) if scale is None else scale
        data = rescaling.rescaled(data, scale)
    data = suiting.for_model(data, config)
    config = suiting.with_training(config, data, len(parts), len(data.train.y))
    return replace(equip(config, objects, data, parts, validation, listener, cluster), scale=scale)


def check(config: Config, cluster: Room | None = None) -> None:
    """What can be refused before any data is read."""
    _device(config.device, cluster)
    combinations.check_settings(config)
    if config.freeze:
        frozen.check(config)
    if config.tensorboard:
        extra("tensorboard")


def validation_split(train: Split, config: Config) -> tuple[np.ndarray, np.ndarray]:
    """The rows to train on, and the validation rows."""
    rng, owners = partial(stream, config.seed, Purpose.VALIDATION), train.owner
    if config.partition == "natural" and owners is not None and are_sites(owners, train.y, train.group):
        return hold_out_at_sites(train.y, config.validation, rng, train.group, owners)
    return hold_out(train.y, config.validation, rng(), train.group)


def equip(
    config: Config,
    objects: Mapping[str, Any],
    data: Data,
    parts: list[np.ndarray],
    validation: np.ndarray,
    listener: Listener,
    cluster: Room | None = None,
) -> Job:
    """The job for clients with these `parts` of the training rows, and the settings that follow from the machines."""
    if config.alone and max(len(parts), len(data.classes)) > MOST_CLASSES:
        raise UserError(f"--alone takes at most {MOST_CLASSES} clients and classes. Use --method local.")
    shards = Shards(np.concatenate(parts), np.cumsum([0, *map(len, parts)]))
    per_round = config.per_round or len(shards)
    if per_round > len(shards):
        raise UserError(f"per_round is {per_round}, and there are only {len(shards)} clients.")
    method, device = objects.get("method", config.method), _device(config.device, cluster)
    at_once = 1 if any(choice.kind.reference == "pooled" for choice in registry.choices(method)) else per_round
    room = cluster or Room(machine.cores(), machine.cores(), len(machine.gpus()) if device == "cuda" else 0)
    # Threads can change a result's last bits, so their number must not follow the number of workers.
    threads = config.engine.threads or max(1, min(room.widest, room.cores // at_once))
    seats = GPU_WORKERS * room.gpus if device == "cuda" else room.cores // threads
    config = config.model_copy(
        update={
            "clients": len(shards),
            "per_round": per_round,
            "lr": config.lr or {"sgd": 0.01, "adamw": 0.001}[config.optimizer],
            "device": device,
            "workers": config.workers or max(1, min(seats, at_once)),
            "engine": config.engine.model_copy(update={"threads": threads}),
        }
        # Opacus follows stock layers, in float32.
        | (
            {"precision": "fp32", "engine": EngineSettings(fast=False, threads=threads)}
            if config.private == "record"
            else {}
        )
    )
    inputs, model = _inputs(data), objects.get("model", config.model)
    if config.freeze:
        here = "cpu" if device == "cpu" else _device("auto")
        data, model = frozen.features(data, config, here, listener), "linear"
        data = rescaling.rescaled(data, [[0.0, 1.0]]) if config.private else data
    return Job(config, data, shards, validation, model, method, inputs)


def _inputs(data: Data) -> dict[str, Any]:
    return {
        "data_kind": data.kind,
        "sample_shape": list(data.train.x.shape[1:]),
        "sample_type": str(data.train.x.dtype),
        "input_shape": list(data.input_shape),
        "normalize": {"mean": list(data.mean), "std": list(data.std)},
        "columns": list(data.columns),
    }


def _device(wanted: str, cluster: Room | None = None) -> str:
    if wanted != "cpu" and (cluster.gpus if cluster else torch.cuda.is_available()):
        return "cuda"
    if wanted == "cuda":
        lack = "The cluster has no free GPU" if cluster else "PyTorch finds no CUDA device on this machine"
        raise UserError(f"{lack}. Use --device cpu.")
    return "cpu"
