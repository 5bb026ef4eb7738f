"""What a part sees: a batch and a client while training, the server and the round's sums afterwards."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from fedco.config import Config
from fedco.models.network import Moments, Outputs
from fedco.models.weights import Layout, Weights

Frozen = Callable[[Tensor], Outputs]
"""A model in eval mode, without gradients."""


class Batch(NamedTuple):
    x: Tensor
    """Normalised and augmented."""
    labels: Tensor
    rows: Tensor
    """Each sample's position among its client's samples."""
    logits: Tensor
    features: Tensor
    """The input of the final linear layer, for a part that needs "features"."""
    moments: Moments
    """BatchNorm's batch statistics, for a part that needs "moments"."""


class Models(Protocol):
    """The engine's side of a client. Nothing here costs anything until it is called."""

    layout: Layout

    def weights(self) -> Weights:
        """The client's model as it now stands."""

    def parameters(self) -> Tensor:
        """Its trained parameters as one vector."""

    def own(self) -> Frozen:
        """The client's model as it now stands."""

    def broadcast(self) -> Frozen:
        """The round's global model."""

    def other(self, weights: Weights) -> Frozen:
        """A model with any weights, good until the next call."""


@dataclass
class Client:
    """One client in one round."""

    index: int
    round: int
    """Counted from 1."""
    rank: int
    """The client's place by size among the round's clients: 0 is the largest."""
    config: Config
    labels: Tensor
    counts: Tensor
    """Its samples of each class, as floats."""
    population: int
    """The samples of all clients, in this round or not."""
    steps: int
    """The optimiser steps of its local training."""
    start: Weights
    """x, with which it begins: the global model, but for tensors that clients keep."""
    shared: Mapping[str, Tensor]
    """What the server broadcasts beside the model."""
    state: dict[str, Tensor]
    """Stays with the client from round to round, and is checkpointed."""
    models: Models
    outputs: Callable[[Frozen], Outputs]
    """Runs a model over all of the client's samples, without augmentation."""
    weight: float = 0.0
    """What its update is multiplied by in the sum. Known once training is over."""
    memo: dict[Any, Any] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return len(self.labels)

    @cached_property
    def missing(self) -> Tensor:
        """The classes of which it has no sample."""
        return torch.nonzero(self.counts == 0).flatten()

    @cached_property
    def global_logits(self) -> Tensor:
        """The global model's logits for all of its samples, without augmentation."""
        return self.outputs(self.models.broadcast()).logits

    @property
    def parameters(self) -> Tensor:
        """y, its own parameters as they now stand. In an objective or a penalty, gradients flow through them."""
        return self.models.parameters()

    @property
    def delta(self) -> Tensor:
        """y − x."""
        return self.parameters - self.start.parameters

    @property
    def effective_steps(self) -> float:
        """How many times a constant gradient is applied by `steps` steps of SGD with momentum."""
        rho = self.config.momentum
        return (self.steps - rho * (1 - rho**self.steps) / (1 - rho)) / (1 - rho)


@dataclass
class Server:
    """All that the server knows. It is what a checkpoint holds."""

    weights: Weights
    round: int = 0
    """The rounds that are over."""
    state: dict[str, Tensor] = field(default_factory=dict)
    """Stays on the server."""
    shared: dict[str, Tensor] = field(default_factory=dict)
    """Goes to every client with the model."""


@dataclass(frozen=True)
class Total:
    """A round's updates, added up."""

    delta: Tensor
    """Σ pΔ over the parameters, where the shares p add up to 1."""
    weight: float
    """The sum of `Client.weight`."""
    clients: int
    sums: Mapping[str, Tensor]
    """The sum of each tensor that parts sent, in float32."""
