"""A model's tensors as three flat vectors, one for each kind."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Weights(NamedTuple):
    parameters: Tensor
    """What training moves, in float32. Server optimisers and norms touch nothing else."""
    statistics: Tensor
    """Float buffers, such as BatchNorm's running statistics, and frozen parameters. They are averaged."""
    counters: Tensor
    """Integer and bool buffers, in int64. They are averaged and rounded."""

    def to(self, device: str) -> "Weights":
        return Weights(*(vector.to(device) for vector in self))


class Place(NamedTuple):
    kind: int
    """The index of the vector in `Weights`."""
    span: slice
    shape: torch.Size

    def view(self, vector: Tensor) -> Tensor:
        return vector[self.span].view(self.shape)


class Layout:
    """Where each of a model's tensors lies in `Weights`. Tied tensors lie there once."""

    def __init__(self, model: nn.Module) -> None:
        self.places: dict[str, Place] = {}
        self.sizes = [0, 0, 0]
        trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
        for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
            kind = 0 if name in trained else 1 if tensor.is_floating_point() else 2
            start = self.sizes[kind]
            self.sizes[kind] += tensor.numel()
            self.places[name] = Place(kind, slice(start, self.sizes[kind]), tensor.shape)

    def digest(self) -> str:
        described = [(name, place.kind, tuple(place.shape)) for name, place in self.places.items()]
        return hashlib.sha256(repr(described).encode()).hexdigest()

    def view(self, weights: Weights, name: str) -> Tensor:
        place = self.places[name]
        return place.view(weights[place.kind])

    def parameter_views(self, vector: Tensor) -> list[Tensor]:
        """A vector like `Weights.parameters`, cut into the trained tensors."""
        return [place.view(vector) for place in self.places.values() if place.kind == 0]

    def positions(self, layers: Iterable[str], buffer: str) -> Tensor:
        """Where these layers' buffers of one name lie in their vector."""
        spans = [place.span for layer in layers if (place := self.places.get(f"{layer}.{buffer}"))]
        return torch.cat([torch.arange(0), *(torch.arange(span.start, span.stop) for span in spans)])

    def within(self, layers: Iterable[str]) -> list[str]:
        """The names of these layers' own tensors."""
        wanted = set(layers)
        return [name for name in self.places if name.rpartition(".")[0] in wanted]


class Binding:
    """Makes a model's trained parameters views of one vector, and moves `Weights` in and out of the model."""

    def __init__(self, model: nn.Module) -> None:
        self.layout = Layout(model)
        self.trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.parameters = torch.cat([parameter.detach().reshape(-1) for parameter in self.trained])
        for parameter, view in zip(self.trained, self.layout.parameter_views(self.parameters), strict=True):
            parameter.data = view
        # A model may replace a buffer where it could have changed it, so each is looked up afresh on its layer.
        self._others = [
            (model.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2], place)
            for name, place in self.layout.places.items()
            if place.kind
        ]

    @torch.no_grad()
    def load(self, weights: Weights) -> None:
        self.parameters.copy_(weights.parameters)
        for own, views in self._pairs(weights):
            torch._foreach_copy_(own, views)

    @torch.no_grad()
    def read(self) -> Weights:
        """The model's weights. The parameters are the live vector, not a copy."""
        sizes, new = self.layout.sizes, self.parameters.new_empty
        weights = Weights(self.parameters, new(sizes[1]), new(sizes[2], dtype=torch.int64))
        for own, views in self._pairs(weights):
            torch._foreach_copy_(views, own)
        return weights

    def _pairs(self, weights: Weights) -> Iterable[tuple[list[Tensor], list[Tensor]]]:
        """The model's other tensors beside their views in `weights`. Each dtype is one launch on a GPU."""
        pairs: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
        for layer, name, place in self._others:
            tensor = getattr(layer, name)
            pairs[tensor.dtype][0].append(tensor)
            pairs[tensor.dtype][1].append(place.view(weights[place.kind]))
        return pairs.values()
