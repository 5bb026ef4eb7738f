from pydantic import Field
from torch import Tensor

from fedco.methods.context import Server, Total
from fedco.methods.part import Part


class FedAvg(Part):
    """Move the global model to the weighted mean of the clients' models.

        x += Σ pΔ

    A method that names no server step takes this one.
    """

    source = "McMahan et al. 2017"

    def step(self, server: Server, total: Total) -> Tensor:
        return total.delta


class FedAvgM(Part):
    """Give the server's step momentum.

        m = βm + Σ pΔ;  x += m

    >>> import torch
    >>> server, total = Server(weights=None), Total(torch.ones(1), weight=1, clients=1, sums={})
    >>> [round(FedAvgM().step(server, total).item(), 2) for _ in range(3)]
    [1.0, 1.9, 2.71]
    """

    source = "Hsu et al. 2019"

    beta: float = Field(0.9, ge=0, lt=1, description="β, the server's momentum")

    def step(self, server: Server, total: Total) -> Tensor:
        server.state["fedavgm.m"] = self.beta * server.state.get("fedavgm.m", 0) + total.delta
        return server.state["fedavgm.m"]


class ServerMomentum(FedAvgM):
    """`fedavgm` with a short memory, which overshoots less in a run of few rounds.

        m = βm + Σ pΔ;  x += m

    >>> import torch
    >>> server, total = Server(weights=None), Total(torch.ones(1), weight=1, clients=1, sums={})
    >>> [ServerMomentum().step(server, total).item() for _ in range(3)]
    [1.0, 1.5, 1.75]
    """

    beta: float = Field(0.5, ge=0, lt=1, description="β, the server's momentum")
