from math import log

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

from fedco.methods.context import Batch, Client
from fedco.methods.distill import divergence
from fedco.methods.part import Part


class FedVLS(Part):
    """Distil the classes that a client lacks from the global model, and suppress the logits of wrong classes.

        loss = CE(z + log p, y) + distillation · KL(softmax(g_U) ‖ softmax(z_U))
               + suppression · Σ_c p_c · log mean_batch(1[y ≠ c] · e^{z_c})

    p_c = n_c/n, g are the global model's logits, and U the classes with no sample. The last sum skips a class that
    fills the batch.
    """

    source = "Guo et al. 2025"

    distillation: float = Field(0.1, ge=0, description="Weight of the divergence over missing classes")
    suppression: float = Field(0.005, ge=0, description="Weight of the suppression of wrong classes")

    def objective(self, batch: Batch, client: Client) -> Tensor:
        z, prior, missing = batch.logits, client.counts / client.size, client.missing
        own = one_hot(batch.labels, len(prior)).bool()
        skipped = own.all(0)
        # A skipped class keeps its logits, since a column of −∞ would have no gradient, only NaN.
        wrong = z.masked_fill(own & ~skipped, -torch.inf).logsumexp(0) - log(len(z))
        loss = cross_entropy(z + prior.log(), batch.labels) + self.suppression * (prior * ~skipped) @ wrong
        if self.distillation and len(missing) > 1:
            teacher = client.models.broadcast()(batch.x).logits
            loss = loss + self.distillation * divergence(teacher[:, missing], z.index_select(1, missing))
        return loss
