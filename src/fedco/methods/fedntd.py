from pydantic import Field
from torch import Tensor

from fedco.methods.context import Batch, Client
from fedco.methods.distill import divergence
from fedco.methods.part import Part

# Low enough to have no probability, and finite, so that its term is 0 · 0.
EXCLUDED = -1e9


class FedNTD(Part):
    """Keep the global model's view of the classes other than the true one.

        penalty = weight · T² · KL(softmax(g_¬y / T) ‖ softmax(z_¬y / T))

    g are the global model's logits for the same batch.
    """

    source = "Lee et al. 2022"
    per_record = True

    weight: float = Field(1.0, ge=0, description="Weight of the divergence")
    temperature: float = Field(1.0, gt=0, description="T")

    def penalty(self, batch: Batch, client: Client) -> Tensor:
        teacher, student = (
            (logits / self.temperature).scatter(1, batch.labels[:, None], EXCLUDED)
            for logits in (client.models.broadcast()(batch.x).logits, batch.logits)
        )
        return self.weight * self.temperature**2 * divergence(teacher, student)
