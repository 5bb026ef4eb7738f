"""What a finished run delivers: its model, and what `summary.json` says."""

import platform
from importlib.metadata import version
from typing import Any

from torch import Tensor

from fedco.engine import frozen
from fedco.engine.worker import Worker
from fedco.records import FORMAT


def model_tensors(worker: Worker) -> dict[str, Tensor]:
    """The model that `worker` has loaded, as `model.safetensors` holds it."""
    job, model = worker.job, worker.replica.network.model
    shape = tuple(job.inputs["input_shape"])
    found = frozen.whole(model, job.data, shape, worker.config) if worker.config.freeze else model.state_dict()
    return {name: value for name, value in found.items() if isinstance(value, Tensor)}


def summarise(worker: Worker, scores: dict[str, Any], metrics: list[dict[str, Any]]) -> dict[str, Any]:
    data = worker.job.data
    totals = ("seconds", "eval_seconds", "train_samples", "bytes_down", "bytes_up")
    return {
        "format": FORMAT,
        "rounds": len(metrics),
        "parts": [part.name for part in worker.method.parts],
        "parameters": worker.layout.sizes[0],
        **{key: sum(line.get(key, 0) for line in metrics) for key in totals},
        "classes": list(data.classes),
        **worker.job.inputs,
        "versions": {"python": platform.python_version()}
        | {n: version(n) for n in ("fedco", "torch", "numpy", "numba")},
        **scores,
    }
