from pydantic import Field
from torch import Tensor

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
        centred = batch.features - batch.features.mean(0)
        squares = centred.square().sum(0)
        precision = (squares / (size - 1) + 1e-8).reciprocal()
        # With s the standardised features, ‖sᵀs‖ = ‖ssᵀ‖, and the second is B×B however wide the features are.
        everything = ((centred * precision) @ centred.T).square().sum()
        diagonal = (squares * precision).square().sum()
        return (everything - diagonal) * (self.weight / (size * width * (width - 1)))
