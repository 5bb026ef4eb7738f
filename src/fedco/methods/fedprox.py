from pydantic import Field
from torch import Tensor

from fedco.methods.context import Client
from fedco.methods.part import Part


class FedProx(Part):
    """Hold a client near the global model.

        loss += (μ/2) ‖y − x‖²

    Its gradient μ(y − x) is added directly, so the term is not in the logged loss.
    """

    source = "Li et al. 2020"
    per_record = True

    mu: float = Field(1e-3, ge=0, description="μ")

    def correction(self, client: Client) -> Tensor | None:
        return client.delta.mul_(self.mu) if self.mu else None
