from pydantic import Field
from torch import Tensor

from fedco.methods.context import Client, Server, Total
from fedco.methods.part import Part
from fedco.models.weights import Weights


class FedExP(Part):
    """Lengthen the server's step when the clients' changes cancel each other.

        x += s · Σ pΔ,    s = max(1, Σ p‖Δ‖² / (2(‖Σ pΔ‖² + Mε)))

    M is the round's number of clients. The iterates oscillate, so the delivered model is the mean of the last two,
    while training goes on from the last.
    """

    source = "Jhunjhunwala et al. 2023"
    sends = "the length of the change"
    per_record = True

    epsilon: float = Field(1e-3, gt=0, description="ε, which bounds the step")

    def send(self, client: Client) -> dict[str, Tensor]:
        return {"fedexp.square": client.weight * client.delta.square().sum()}

    def step(self, server: Server, total: Total) -> Tensor:
        # The initial model is no result of training, so it stays out of the mean.
        if server.round:
            server.state["fedexp.parameters"] = server.weights.parameters
            server.state["fedexp.statistics"] = server.weights.statistics
        spread = total.sums["fedexp.square"] / total.weight
        length = spread / (2 * (total.delta.square().sum() + total.clients * self.epsilon))
        return length.clamp(min=1) * total.delta

    def deliver(self, server: Server, weights: Weights) -> Weights:
        if "fedexp.parameters" not in server.state:
            return weights
        return weights._replace(
            parameters=(weights.parameters + server.state["fedexp.parameters"]) / 2,
            statistics=weights.statistics / 2 + server.state["fedexp.statistics"] / 2,
        )
