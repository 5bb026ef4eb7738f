"""What stays resident in a process that trains: the job, the method and the models."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cached_property
from math import prod
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from fedco.accel import accelerate
from fedco.data.batches import Batcher
from fedco.engine import machine
from fedco.engine.job import Job
from fedco.engine.optimizer import Optimizer
from fedco.engine.store import ClientStore
from fedco.engine.sums import Sum
from fedco.methods import registry
from fedco.methods.context import Frozen
from fedco.models import factory
from fedco.models.network import BatchNorm, Network, Outputs
from fedco.models.weights import Binding, Weights
from fedco.seeds import Purpose, global_generators, stream

Advance = Callable[[int], None]


class Request(Protocol):
    """Work for many items, such as clients, whose results are summed. Any worker may serve any item."""

    def serve(self, worker: "Worker", item: Any, total: Sum, advance: Advance) -> None: ...


class Executor(Protocol):
    def exchange(self, request: Request, items: list[Any], advance: Advance) -> Sum:
        """Have every item served, beginning with the first."""


class Replica(NamedTuple):
    network: Network
    binding: Binding


class Worker:
    """Making one checks that the model, the method and the data fit each other."""

    store: ClientStore

    def __init__(self, job: Job, note: Callable[[str], None]) -> None:
        config = job.config
        self.job, self.device = job, config.device
        self.batcher = Batcher(job.data, config.augment)
        self._example = self.batcher.plain(job.data.train.x, np.resize(job.shards.rows[:4], 4))
        model, head = self._build()
        norms = {name: layer for name, layer in model.named_modules() if isinstance(layer, BatchNorm)}
        offers = {
            "features": head is not None,
            "batchnorm": bool(norms),
            "moments": any(layer.track_running_stats for layer in norms.values()),
            "sgd": config.optimizer == "sgd",
        }
        self.method, parts = registry.assemble(job.method, config, {need for need in offers if offers[need]}, note)
        self.config = config.model_copy(update={"parts": parts, "precision": self._precision(model)})
        self.job = replace(job, config=self.config)
        self.shards = job.shards.pooled() if self.method.reference == "pooled" else job.shards
        self.replica = self._bind(model, head, note)
        self.layout = self.replica.binding.layout
        self.initial = Weights(*(vector.to("cpu", copy=True) for vector in self.weights()))
        self.kept = self.method.keeps(self.layout, list(norms))
        self.optimizer = Optimizer(self.replica.binding, self.config)
        # Enough samples to hide the cost of a call, and few enough for a layer's output to stay in the cache.
        self.inference_batch = min(1024, max(8, 2**17 // prod(job.data.input_shape[1:])))
        self._request: Request | None = None
        self._memo: dict[Hashable, Any] = {}

    def serve(self, request: Request, item: Any, total: Sum, advance: Advance) -> None:
        if request is not self._request:
            self._request, self._memo = request, {}
        request.serve(self, item, total, advance)

    def once(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        """Share a result among the items of one request."""
        if key not in self._memo:
            self._memo[key] = compute()
        return self._memo[key]

    def load(self, weights: Weights, state: dict[str, Tensor] | None = None) -> None:
        """Put weights into the model. With a client's `state`, the tensors that clients keep are that client's."""
        if state is not None and self.kept:
            weights = Weights(*(vector.clone() for vector in weights))
            for name in self.kept:
                own = state.get(f"kept.{name}", self.layout.view(self.initial, name))
                self.layout.view(weights, name).copy_(own)
        self.replica.binding.load(weights)

    def keep(self, weights: Weights) -> dict[str, Tensor]:
        """The entries of a client's state from which `load` takes its kept tensors."""
        return {f"kept.{name}": self.layout.view(weights, name) for name in self.kept}

    def weights(self) -> Weights:
        return self.replica.binding.read()

    def own(self) -> Frozen:
        return self.replica.network.frozen()

    def broadcast(self) -> Frozen:
        request: Any = self._request
        return self.once("broadcast", lambda: _freeze(self._global_replica, request.weights))

    def other(self, weights: Weights) -> Frozen:
        return _freeze(self._spare_replica, weights)

    def outputs(self, model: Frozen, x: np.ndarray, rows: np.ndarray) -> Outputs:
        batches = np.split(rows, range(self.inference_batch, len(rows), self.inference_batch))
        found = [model(self.batcher.plain(x, batch).to(self.device)) for batch in batches]
        features = [output.features for output in found if output.features is not None]
        return Outputs(torch.cat([output.logits for output in found]), torch.cat(features) if features else None, {})

    @cached_property
    def _global_replica(self) -> Replica:
        return self._bind(*self._build(), lambda _: None)

    @cached_property
    def _spare_replica(self) -> Replica:
        return self._bind(*self._build(), lambda _: None)

    def _build(self) -> tuple[nn.Module, str | None]:
        job = self.job
        with global_generators(stream(job.config.seed, Purpose.WEIGHTS)):
            return factory.build(job.model, len(job.data.classes), self._example, job.config.projection)

    def _bind(self, model: nn.Module, head: str | None, note: Callable[[str], None]) -> Replica:
        binding = Binding(model.to(self.device))
        bf16 = self.config.precision == "bf16"
        if self.config.engine.fast and self.device == "cpu":
            return Replica(accelerate(model, head, self._example, bf16, note), binding)
        return Replica(Network(model, head, bf16), binding)

    def _precision(self, model: nn.Module) -> str:
        config = self.job.config
        if config.precision != "auto":
            return config.precision
        # Only the fused convolutions gain from bf16. Elsewhere the casts cost more than they save.
        gains = config.engine.fast and self.device == "cpu" and any(isinstance(m, nn.Conv2d) for m in model.modules())
        return "bf16" if gains and machine.has_bf16() else "fp32"


def _freeze(replica: Replica, weights: Weights) -> Frozen:
    replica.binding.load(weights)
    return replica.network.frozen()
