from pydantic import Field
from torch import Tensor
from torch.nn.functional import normalize, softplus

from fedco.methods.context import Batch, Client, Frozen
from fedco.methods.part import Part, once
from fedco.models.weights import Weights


class MOON(Part):
    """Draw a client's features toward the global model's, and away from those of its own previous model.

        penalty = −μ · log(e^{cos(f, f_global)/T} / (e^{cos(f, f_global)/T} + e^{cos(f, f_previous)/T}))

    A client that trains for the first time has no previous model, and no penalty. Its authors' projection head is
    the setting `projection` of the run, so that all methods of a comparison can share one architecture.
    """

    source = "Li, He and Song 2021"
    sends = ""
    per_record = True
    needs = ("features",)

    mu: float = Field(1.0, ge=0, description="μ")
    temperature: float = Field(0.5, gt=0, description="T")

    def penalty(self, batch: Batch, client: Client) -> Tensor | None:
        if "moon.parameters" not in client.state:
            return None
        near, far = client.models.broadcast()(batch.x).features, self._previous(client)(batch.x).features
        assert near is not None and far is not None
        lead = (normalize(batch.features, eps=1e-8) * (normalize(far) - normalize(near))).sum(1)
        return self.mu * softplus(lead / self.temperature).mean()

    def send(self, client: Client) -> dict[str, Tensor]:
        client.state |= {f"moon.{kind}": vector for kind, vector in client.models.weights()._asdict().items()}
        return {}

    @once
    def _previous(self, client: Client) -> Frozen:
        return client.models.other(Weights(*(client.state[f"moon.{kind}"] for kind in Weights._fields)))
