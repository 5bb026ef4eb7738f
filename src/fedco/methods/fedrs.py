import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import cross_entropy

from fedco.methods.context import Batch, Client
from fedco.methods.part import Part, once


class FedRS(Part):
    """Restrict the softmax, so that the classes which a client lacks are pushed down less.

    loss = CE(s_c · z_c, y),    s_c = scale for a class with no sample, and 1 otherwise
    """

    source = "Li and Zhan 2021"

    scale: float = Field(0.5, ge=0, le=1, description="Factor on the logits of missing classes")

    def objective(self, batch: Batch, client: Client) -> Tensor:
        return cross_entropy(batch.logits * self._scales(client), batch.labels)

    @once
    def _scales(self, client: Client) -> Tensor:
        return torch.where(client.counts > 0, 1.0, self.scale)
