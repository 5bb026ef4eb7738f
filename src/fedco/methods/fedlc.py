import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import cross_entropy

from fedco.methods.context import Batch, Client
from fedco.methods.part import Part, once


class FedLC(Part):
    """Calibrate the logits by the client's own class counts.

        loss = CE(z_c − τ · n_c^(−1/4), y)

    A class with no sample is out of the softmax.
    """

    source = "Zhang et al. 2022"

    tau: float = Field(0.1, ge=0, description="τ")

    def objective(self, batch: Batch, client: Client) -> Tensor:
        return cross_entropy(batch.logits - self._margins(client), batch.labels)

    @once
    def _margins(self, client: Client) -> Tensor:
        return torch.where(client.counts > 0, self.tau * client.counts**-0.25, torch.inf)
