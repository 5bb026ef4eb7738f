"""From settings to a job: the data loaded and split, and the open settings worked out."""

from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike, fspath
from typing import Any

import numpy as np
import torch

from fedco import config as settings
from fedco.config import FROM_PYTHON, Config
from fedco.data import sources
from fedco.data.dataset import Data
from fedco.data.feature_skew import with_feature_skew
from fedco.data.partition import hold_out, partition
from fedco.engine import frozen, machine, suiting
from fedco.engine.measures import MOST_CLASSES
from fedco.errors import UserError, extra
from fedco.events import Listener
from fedco.methods import registry
from fedco.methods.registry import MethodSource
from fedco.models import factory
from fedco.models.factory import ModelSource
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

    def class_counts(self) -> np.ndarray:
        """Clients × classes."""
        clients, classes = len(self.shards), len(self.data.classes)
        cells = (
            np.repeat(np.arange(clients), np.diff(self.shards.bounds)) * classes + self.data.train.y[self.shards.rows]
        )
        return np.bincount(cells, minlength=clients * classes).reshape(clients, classes)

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
        if isinstance(values.get(key), str) and key not in objects:
            values[key] = locate(values[key])
    # A method that is neither text nor an object is a number, which `build` refuses.
    named = values["method"] if isinstance(values.get("method"), str) else []
    parts = registry.sections(objects.get("method", named))
    return settings.build(values, parts), objects


def plan(config: Config, objects: Mapping[str, Any], listener: Listener) -> Job:
    device = _device(config.device)
    if config.freeze:
        frozen.check(config)
    if config.tensorboard:
        extra("tensorboard")
    data = sources.load(objects.get("data", config.data), listener, suiting.reading(config))
    config, rng = suiting.with_partition(config, data), stream(config.seed, Purpose.VALIDATION)
    rows, validation = hold_out(data.train.y, config.validation, rng, data.train.group)
    parts = partition(data, rows, config, stream(config.seed, Purpose.PARTITION), listener)
    if strength := config.split.feature_skew:
        owned = config.partition == "natural"
        data = with_feature_skew(data, parts, strength, owned, stream(config.seed, Purpose.FEATURES))
    data = suiting.for_model(data, config)
    config = suiting.with_training(config, data, len(parts))
    if config.alone and max(len(parts), len(data.classes)) > MOST_CLASSES:
        raise UserError(f"--alone takes at most {MOST_CLASSES} clients and classes. Use --method local.")
    shards = Shards(np.concatenate(parts), np.cumsum([0, *map(len, parts)]))
    per_round = config.per_round or len(shards)
    if per_round > len(shards):
        raise UserError(f"per_round is {per_round}, and there are only {len(shards)} clients.")
    method = objects.get("method", config.method)
    at_once = 1 if any(choice.kind.reference == "pooled" for choice in registry.choices(method)) else per_round
    # Threads can change a result's last bits, so their number must not follow the number of workers.
    threads = config.engine.threads or max(1, machine.cores() // at_once)
    room = GPU_WORKERS * len(machine.gpus()) if device == "cuda" else machine.cores() // threads
    workers = max(1, min(room, at_once))
    config = config.model_copy(
        update={
            "clients": len(shards),
            "per_round": per_round,
            "lr": config.lr or {"sgd": 0.01, "adamw": 0.001}[config.optimizer],
            "device": device,
            "workers": config.workers or workers,
            "engine": config.engine.model_copy(update={"threads": threads}),
        }
    )
    inputs, model = _inputs(data), objects.get("model", config.model)
    if config.freeze:
        data, model = frozen.features(data, config, device, listener), "linear"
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


def _device(wanted: str) -> str:
    if wanted != "cpu" and torch.cuda.is_available():
        return "cuda"
    if wanted == "cuda":
        raise UserError("PyTorch finds no CUDA device on this machine. Use --device cpu.")
    return "cpu"
