"""What a finishing step sees: the server puts questions to the clients, and gets the sum of their answers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from fedco.methods.context import Batch
from fedco.models.network import Outputs
from fedco.models.weights import Layout, Weights

Sums = Mapping[str, Tensor]


class Anatomy(NamedTuple):
    """What a part may know of a model."""

    layout: Layout
    head: str | None
    """The name of its final linear layer."""
    norms: Mapping[str, float]
    """The BatchNorm layers that have running statistics, each with its ε."""

    def of_head(self, kind: str) -> str:
        """The name of that layer's "weight" or "bias"."""
        return f"{self.head}.{kind}" if self.head else kind


class Ask(Protocol):
    def __call__(self, question: str, weights: Weights, given: Sums | None = None, sample: bool = False) -> Sums:
        """Have the part's `answer` run on each client, or on a fixed `sample` of many. The sums are in float64."""


@dataclass(frozen=True)
class Survey:
    """The server's side."""

    model: Anatomy
    ask: Ask
    right: Callable[[Weights], int]
    """How many of the rows that clients keep out of finishing steps a model gets right."""
    note: Callable[[str], None]
    population: int
    """The samples of all clients."""
    rounds: float
    """What training has sent, counted in questions that are answered with a model's worth of numbers."""


class Rows(Protocol):
    """The engine's side of a respondent. Rows are positions among the client's samples."""

    def infer(self, weights: Weights, rows: np.ndarray) -> Outputs:
        """The model's outputs in eval mode and in float32, without augmentation."""

    def rehearse(self, weights: Weights, rows: np.ndarray, see: Callable[[Batch], object]) -> None:
        """Show `see` each batch in training mode, without augmentation."""

    def gradient(self, weights: Weights, rows: np.ndarray, loss: Callable[[Batch], Tensor]) -> Tensor:
        """Of the mean loss over augmented batches in training mode, as a vector like `weights.parameters`."""


@dataclass(frozen=True)
class Respondent:
    """One client, asked one question."""

    model: Anatomy
    weights: Weights
    given: Sums
    labels: Tensor
    population: int
    """The samples of all clients."""
    notes: dict[str, Tensor]
    """Stays with the client until the last finishing step is over."""
    rng: np.random.Generator
    rows: Rows

    @property
    def size(self) -> int:
        return len(self.labels)

    @property
    def share(self) -> float:
        return self.size / self.population
