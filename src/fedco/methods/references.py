"""The two ends between which a federation falls."""

from torch import Tensor

from fedco.methods.context import Client, Server, Total
from fedco.methods.part import Part
from fedco.models.weights import Layout


class Central(Part):
    """Pool all clients' data, and train on it as one client.

    It takes the same rounds and epochs, and like any client starts each round with a fresh optimiser.
    """

    source = "Reference"
    reference = "pooled"


class Local(Part):
    """Train each client alone, with no federation.

    The delivered model is that of the last round's largest client. The summary also gives the accuracy of each
    client's own model.
    """

    source = "Reference"
    reference = "alone"

    def keeps(self, layout: Layout, norms: list[str]) -> list[str]:
        return list(layout.places)

    def weighting(self, client: Client) -> float:
        return client.size if client.rank == 0 else 0

    def step(self, server: Server, total: Total) -> Tensor:
        # Filled so that a server optimiser, which would deliver a model that no client has, is refused by name.
        return total.delta
