from types import MappingProxyType

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import cross_entropy

from fedco.methods.context import Batch, Client
from fedco.methods.part import Part, once


class FeSA(Part):
    """Pull the statistics of each BatchNorm layer's input toward the global model's.

        penalty = λ Σ_layers ‖μ_batch − μ_x‖₂ + ‖σ²_batch − σ²_x‖₂

    μ_x and σ²_x are the global model's running statistics, which stay fixed for the round. With a `share`, λ sets
    itself at each step, so that the penalty is that share of the batch's cross-entropy.

    >>> FeSA().weight
    0.005
    """

    source = "Wu et al., FedCO"
    needs = ("moments",)
    # Its variances may be in the thousands, where the paper's λ would drown the loss.
    if_trained = MappingProxyType({"share": 0.1})

    weight: float = Field(0.005, ge=0, description="λ")
    share: float = Field(0.0, ge=0, description="Above 0, λ sets itself. For a model that comes trained, 0.1")

    def penalty(self, batch: Batch, client: Client) -> Tensor | None:
        layers, target, bounds = self._targets(client, tuple(batch.moments))
        if not layers:
            return None
        # One vector for all layers, since a norm for each would cost a deep model hundreds of small operations.
        gap = torch.cat([moment for layer in layers for moment in batch.moments[layer]]) - target
        squares = torch.segment_reduce(gap * gap, "sum", offsets=bounds, unsafe=True)
        # The floor gives a norm of zero the gradient zero.
        distance = squares.clamp(min=1e-24).sqrt().sum()
        if self.share:
            return distance * (self.share * cross_entropy(batch.logits.detach(), batch.labels) / distance.detach())
        return self.weight * distance

    @once
    def _targets(self, client: Client, seen: tuple[str, ...]) -> tuple[list[str], Tensor, Tensor]:
        """The layers that have running statistics, those statistics end to end, and where each begins and ends."""
        layout = client.models.layout
        layers = [layer for layer in seen if f"{layer}.running_mean" in layout.places]
        pieces = [layout.view(client.start, f"{layer}.running_{kind}") for layer in layers for kind in ("mean", "var")]
        bounds = client.labels.new_tensor([0, *map(len, pieces)]).cumsum(0)
        return layers, torch.cat([client.counts[:0], *pieces]), bounds
