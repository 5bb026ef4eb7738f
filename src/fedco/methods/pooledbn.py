from pydantic import Field
from torch import Tensor

from fedco.methods.context import Server
from fedco.methods.part import Part
from fedco.methods.pooling import Pooling, pooled
from fedco.methods.safeguards import better, drawn_rows
from fedco.methods.survey import Respondent, Survey
from fedco.models.weights import Weights


class PooledBN(Part):
    """Measure BatchNorm's running statistics anew, for the final model on all clients' samples.

        M = Σ p·m,    V = Σ p·(v + m²) − M²

    m and v are the mean and variance of a layer's input on a client, and p is its share of the samples. The mean of
    the clients' own running statistics describes their models, and not the mean of those.
    """

    source = "fedco"
    sends = "each BatchNorm channel's mean and variance"
    needs = ("moments",)
    stage = 1
    costs = ("passes", "samples")

    passes: int = Field(3, ge=1, description="Exchanges, each of which makes one more layer exact")
    samples: int = Field(256, ge=1, description="About how many samples a client runs in a pass")

    def answer(self, question: str, client: Respondent) -> dict[str, Tensor]:
        pooling = Pooling(client)
        # The same rows in every pass, so that the offsets hold no sampling noise.
        if "pooledbn.rows" not in client.notes:
            client.notes["pooledbn.rows"] = client.labels.new_tensor(drawn_rows(client, self.samples))
        if len(rows := client.notes["pooledbn.rows"]):
            client.rows.rehearse(pooling.weights, rows.cpu().numpy(), pooling.see)
        return pooling.answer()

    def finish(self, server: Server, weights: Weights, survey: Survey) -> Weights:
        measured = weights
        for _ in range(self.passes):
            measured = pooled(survey.model, measured, survey.ask("moments", measured, sample=True))
        return better(self.name, survey, weights, measured, margin=0)
