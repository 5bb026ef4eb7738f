import torch
from torch import Tensor

from fedco.methods.context import Client, Server, Total
from fedco.methods.part import Part


class FedNova(Part):
    """Average the clients' changes per step, so that a client does not count for more by taking more steps.

        x += (Σ p·a) · Σ pΔ/a,    a = (K − ρ(1 − ρ^K)/(1 − ρ)) / (1 − ρ)

    a is the effective number of K local steps with momentum ρ.
    """

    source = "Wang et al. 2020"
    sends = "its number of steps"
    per_record = True
    needs = ("sgd",)

    def rescale(self, client: Client) -> float:
        return 1 / client.effective_steps

    def send(self, client: Client) -> dict[str, Tensor]:
        return {"fednova.steps": torch.tensor(client.weight * client.effective_steps)}

    def step(self, server: Server, total: Total) -> Tensor:
        return total.sums["fednova.steps"] / total.weight * total.delta
