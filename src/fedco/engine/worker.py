"""What stays resident in a process that trains: the job, the method and the models."""

from collections.abc import Callable, Generator, Hashable
from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from fedco.accel import accelerate
from fedco.data.batches import Batcher
from fedco.data.resident import ResidentBatcher, upload
from fedco.engine import machine
from fedco.engine.job import Job
from fedco.engine.optimizer import Optimizer
from fedco.engine.step import ReplayedStep, Step
from fedco.engine.store import ClientStore
from fedco.engine.sums import Sum
from fedco.methods import registry
from fedco.methods.context import Frozen
from fedco.methods.method import Method
from fedco.methods.survey import Anatomy
from fedco.models import factory
from fedco.models.network import BatchNorm, Network, Outputs, example_of, inference_batch
from fedco.models.weights import Binding, Weights
from fedco.protect import combinations, faults, scaling
from fedco.protect.budget import Budget
from fedco.protect.clipping import Clipping
from fedco.protect.records import RowGradients
from fedco.seeds import Purpose, global_generators, stream

Advance = Callable[[int], None]
Work = Generator[int, None, None]
"""Yields its progress, and 0 before it reads a result from the device. An executor may turn to other work at either."""


def batch_bounds(samples: int, batch_size: int) -> list[int]:
    """Where each batch starts, and the last ends. A lone last sample joins the batch before it."""
    starts = list(range(0, samples, batch_size))
    if batch_size > 1 and samples > 1 and samples % batch_size == 1:
        starts.pop()
    return [*starts, samples]


class Request(Protocol):
    """Work for many items, such as clients, whose results are summed. Any worker may serve any item."""

    def serve(self, worker: "Worker", item: Any, total: Sum) -> Work: ...

    def owner(self, item: Any) -> int | None:
        """The client whose rows and state the item needs, if there is one."""


class Executor(Protocol):
    def exchange(self, request: Request, items: list[Any], advance: Advance) -> Sum:
        """Have every item served, beginning with the first."""


class Machines(Executor, Protocol):
    def start(self, worker: "Worker", note: Callable[[str], None]) -> None:
        """`worker` is the server's own, whose job the others take."""


class Replica(NamedTuple):
    network: Network
    binding: Binding


class Worker:
    """Making one checks that the model, the method and the data fit each other."""

    store: ClientStore
    global_weights: Weights
    """What `broadcast` runs for the client in training."""

    def __init__(self, job: Job, note: Callable[[str], None], trains: bool = True) -> None:
        """A server whose clients train on other machines leaves the device and the precision to those."""
        config = job.config
        self.job, self.device = job, config.device if trains else "cpu"
        self.batcher = Batcher(job.data, config.augment)
        self._example = example_of(job.data.input_shape)
        model, head = self._build()
        norms = {name: layer for name, layer in model.named_modules() if isinstance(layer, BatchNorm)}
        tracking = {name: layer.eps for name, layer in norms.items() if layer.track_running_stats and layer.training}
        offers = {
            "features": head is not None,
            "batchnorm": bool(norms),
            "moments": bool(tracking),
            "trained": any(layer.running_mean is not None and layer.running_mean.any() for layer in norms.values()),
            "sgd": config.optimizer == "sgd",
        }
        self.method, parts = registry.assemble(job.method, config, {need for need in offers if offers[need]}, note)
        combinations.check_parts(config, [type(part) for part in self.method.parts])
        precision = self._precision(model) if trains else config.precision
        self.config = config.model_copy(update={"parts": parts, "precision": precision})
        self.shards = job.shards.pooled() if self.method.reference == "pooled" else job.shards
        if self.device == "cuda":
            self.batcher = ResidentBatcher(job.data, config.augment, "cuda", torch.cuda.mem_get_info()[0] // 4)
        binding = Binding(model.to(self.device))
        self.replica = Replica(self._network(model, head, note) if trains else Network(model, head), binding)
        if trains and precision == "bf16" and not self.replica.network.bf16:
            note("Computing in fp32, since this processor has no bf16 arithmetic for the fast path.")
            self.config = self.config.model_copy(update={"precision": "fp32"})
        self.job = replace(job, config=self.config)
        self.layout = self.replica.binding.layout
        self.anatomy = Anatomy(self.layout, head, tracking)
        self.clipping = Clipping.of(self.layout, list(tracking), self.method.weighs)
        self.initial = Weights(*(vector.to("cpu", copy=True) for vector in self.weights()))
        self.kept = self.method.keeps(self.layout, list(norms))
        self.inference_batch = inference_batch(job.data.input_shape, self.device)
        self._replays = self.replica.network.replayable
        if self._replays and (others := [part.name for part in self.method.parts if not part.replayable]):
            note(f"Clients train one at a time, since the part {others[0]} does not declare itself replayable.")
            self._replays = False
        self._equip()

    def twin(self) -> "Worker":
        """Another worker in this process, which shares the job and the data and repeats no check."""
        twin = copy(self)
        twin.replica = self._another_replica()
        twin._equip()
        return twin

    def plain(self) -> "Worker":
        """A twin that trains the job's own clients on cross-entropy alone."""
        twin = self.twin()
        twin.method, twin.shards, twin.kept, twin._replays = Method([]), self.job.shards, [], False
        twin._equip()
        return twin

    def _equip(self) -> None:
        network, binding = self.replica
        kind = ReplayedStep if self._replays else Step
        self.step = kind(network, Optimizer(binding, self.config), self.method, self.device)
        if self.config.private == "record":
            self.row_gradients = RowGradients(network.model, self._example.to(self.device))
        self._spares: dict[str, Replica] = {}
        self._frozen: tuple[Weights, Frozen] | None = None
        self._request: Request | None = None
        self._memo: dict[Hashable, Any] = {}

    def serve(self, request: Request, item: Any, total: Sum) -> Work:
        if request is not self._request:
            self._request, self._memo = request, {}
        return request.serve(self, item, total)

    def labels(self, client: int) -> Tensor:
        """Of its training rows, as it believes them."""
        data, fault = self.job.data, faults.fault_of(self.config, client)
        return upload(faults.labels(fault, data.train.y[self.shards[client]], len(data.classes)), self.device)

    def budget(self, rows: int) -> Budget:
        """Under privacy, for clients with so many rows in all."""
        inputs = self.job.inputs
        numbers = sum("flagged" in column for column in inputs["columns"])
        scaled = scaling.width(inputs["data_kind"], inputs["sample_type"], numbers) > 0
        return Budget.of(self.config, rows, scaled, self.job.tests_in_private())

    def once(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        """Share a result among the items of one request."""
        if key not in self._memo:
            self._memo[key] = compute()
        return self._memo[key]

    def personal(self, weights: Weights, state: dict[str, Tensor]) -> Weights:
        """`weights`, with the tensors that clients keep taken from a client's state."""
        if self.kept:
            weights = Weights(*(vector.clone() for vector in weights))
            for name in self.kept:
                own = state.get(f"kept.{name}", self.layout.view(self.initial, name))
                self.layout.view(weights, name).copy_(own)
        return weights

    def load(self, weights: Weights) -> None:
        self.replica.binding.load(weights)

    def keep(self, weights: Weights) -> dict[str, Tensor]:
        """The entries of a client's state from which `personal` takes its kept tensors."""
        return {f"kept.{name}": self.layout.view(weights, name) for name in self.kept}

    def weights(self) -> Weights:
        return self.replica.binding.read()

    def parameters(self) -> Tensor:
        binding = self.replica.binding
        if torch.is_grad_enabled():
            return torch.cat([parameter.reshape(-1) for parameter in binding.trained])
        return binding.parameters

    def own(self) -> Frozen:
        return self.replica.network.frozen()

    def exact(self, weights: Weights) -> Frozen:
        """In float32, for evaluation. It takes the place of the model in training."""
        self.load(weights)
        return self.replica.network.frozen(exact=True)

    def broadcast(self) -> Frozen:
        if self._frozen is None or self._frozen[0] is not self.global_weights:
            self._frozen = self.global_weights, self._freeze("global", self.global_weights)
        return self._frozen[1]

    def other(self, weights: Weights) -> Frozen:
        return self._freeze("other", weights)

    def outputs(self, model: Frozen, x: np.ndarray, rows: np.ndarray) -> Outputs:
        batches = np.split(rows, batch_bounds(len(rows), self.inference_batch)[1:-1])
        found = [model(self.batcher.plain(x, batch)) for batch in batches]
        features = [output.features for output in found if output.features is not None]
        return Outputs(torch.cat([output.logits for output in found]), torch.cat(features) if features else None, {})

    def _freeze(self, role: str, weights: Weights) -> Frozen:
        if role not in self._spares:
            self._spares[role] = self._another_replica()
        network, binding = self._spares[role]
        binding.load(weights)
        return network.frozen()

    def _another_replica(self) -> Replica:
        model = self._build()[0].to(self.device)
        binding = Binding(model)
        return Replica(self.replica.network.twin(model), binding)

    def _build(self) -> tuple[nn.Module, str | None]:
        job, by_row = self.job, self.job.config.private == "record"
        with global_generators(stream(job.config.seed, Purpose.WEIGHTS), self.device):
            return factory.build(job.model, len(job.data.classes), self._example, job.config.projection, by_row)

    def _network(self, model: nn.Module, head: str | None, note: Callable[[str], None]) -> Network:
        bf16 = self.config.precision == "bf16"
        if self.config.engine.fast:
            return accelerate(model, head, self._example.to(self.device), bf16, note)
        return Network(model, head, bf16)

    def _precision(self, model: nn.Module) -> str:
        config = self.job.config
        if config.precision != "auto":
            return config.precision
        # Only convolutions on the fast path gain from bf16. Elsewhere the casts cost more than they save.
        gains = config.engine.fast and any(isinstance(m, nn.Conv2d) for m in model.modules())
        return "bf16" if gains and machine.has_bf16(self.device) else "fp32"
