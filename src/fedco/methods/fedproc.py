import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from fedco.methods.context import Batch, Client, Server, Total
from fedco.methods.part import Part


class FedProc(Part):
    """Draw features toward their class's global prototype early in the run, and train the classifier later.

        loss = a · CE(z, y) + (1 − a) · CE(cos(f, prototypes), y),    a = round / rounds, counted from 0

    The first round has no prototypes, and is cross-entropy alone. A prototype is the mean feature of a class under
    the clients' trained models. A class that is absent from a round keeps its old one.
    """

    source = "Mu et al. 2023"
    sends = "its rows of each class, and the sum of their features"
    needs = ("features",)

    def objective(self, batch: Batch, client: Client) -> Tensor:
        loss = cross_entropy(batch.logits, batch.labels)
        if "fedproc.prototypes" not in client.shared:
            return loss
        cosines = normalize(batch.features, eps=1e-8) @ normalize(client.shared["fedproc.prototypes"]).T
        a = (client.round - 1) / client.config.rounds
        return a * loss + (1 - a) * cross_entropy(cosines, batch.labels)

    def send(self, client: Client) -> dict[str, Tensor]:
        features = client.outputs(client.models.own()).features
        assert features is not None
        # `index_add` would add in a changing order on a GPU.
        by_class = features[client.labels.argsort(stable=True)]
        sums = torch.segment_reduce(by_class, "sum", lengths=client.counts.long())
        # Both are divided by the same number, which keeps the sums small however much data there is.
        return {"fedproc.sums": sums / client.population, "fedproc.counts": client.counts / client.population}

    def receive(self, server: Server, total: Total) -> None:
        sums, counts = total.sums["fedproc.sums"], total.sums["fedproc.counts"][:, None]
        old = server.shared.get("fedproc.prototypes", torch.zeros_like(sums))
        server.shared["fedproc.prototypes"] = torch.where(counts > 0, sums / counts, old)
