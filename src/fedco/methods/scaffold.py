from torch import Tensor

from fedco.methods.context import Client, Server, Total
from fedco.methods.part import Part, once


class Scaffold(Part):
    """Cancel a client's drift with control variates.

        gradient += c − c_i;    c_i ← c_i − c − Δ/(η·a)

    a is the effective number of local steps, which allows for momentum. c is the mean of all clients' c_i,
    weighted by their sizes, and every c_i starts at zero.
    """

    source = "Karimireddy et al. 2020"
    sends = "the change of its control variate, which is of the model's size"
    per_record = True
    needs = ("sgd",)

    @once
    def correction(self, client: Client) -> Tensor | None:
        if "scaffold.c" not in client.shared:
            return None
        return client.shared["scaffold.c"] - client.state.get("scaffold.c", 0)

    def send(self, client: Client) -> dict[str, Tensor]:
        assert client.config.lr is not None
        change = client.delta / -(client.config.lr * client.effective_steps) - client.shared.get("scaffold.c", 0)
        client.state["scaffold.c"] = client.state.get("scaffold.c", 0) + change
        return {"scaffold.change": change * (client.size / client.population)}

    def receive(self, server: Server, total: Total) -> None:
        server.shared["scaffold.c"] = server.shared.get("scaffold.c", 0) + total.sums["scaffold.change"]
