from pydantic import Field
from torch import Tensor
from torch.nn.functional import batch_norm

from fedco.methods.context import Batch, Client
from fedco.methods.part import Part


class FedDecorr(Part):
    """Keep the features uncorrelated, so that they do not collapse onto a few directions.

        penalty = weight · (B − 1)²/B · mean_{i≠j} r_ij²

    r is the correlation matrix of the features over a batch of B. The factor in B follows its authors' code.
    """

    source = "Shi et al. 2023"
    needs = ("features",)

    weight: float = Field(0.1, ge=0, description="Weight of the penalty")

    def penalty(self, batch: Batch, client: Client) -> Tensor | None:
        size, width = batch.features.shape
        if size == 1 or width == 1:
            return None
        # The authors divide by the unbiased deviation, and BatchNorm by the biased one.
        bias = (size - 1) / size
        s = batch_norm(batch.features, None, None, training=True, eps=1e-8 * bias)
        # ‖sᵀs‖ = ‖ssᵀ‖, and the second is B×B however wide the features are.
        products, diagonal = (s @ s.T).flatten(), (s * s).sum(0)
        return (products @ products - diagonal @ diagonal) * (self.weight * bias**2 / (size * width * (width - 1)))
