from math import exp, log
from typing import Literal

import torch
from pydantic import Field

from fedco.methods.context import Client
from fedco.methods.part import Part


class ACA(Part):
    """Count a client for more when its labels are balanced and its model agrees with the global one.

        weight = n · (e^H / C)^balance · (1 − agreement + agreement · A)

    H is the entropy of the client's labels, so e^H is its effective number of classes out of C. A is the share of
    its samples on which its trained model and the global model predict the same class. The printed form is the
    paper's Eq. 7 to 12, which gives a balanced client no weight:

        weight = n · (1 − H / log C) · A

    >>> ACA(form="printed").form
    'printed'
    """

    source = "Wu et al., FedCO"
    sends = "a weight that follows from its mix of classes, and from how far training changed its predictions"

    form: Literal["corrected", "printed"] = Field("corrected", description="The reading of the paper")
    balance: float = Field(0.5, ge=0, le=4, description="Power of the effective share of classes")
    agreement: float = Field(0.25, ge=0, le=1, description="Share of the weight that agreement decides")

    def weighting(self, client: Client) -> float:
        classes = len(client.counts)
        entropy = torch.special.entr(client.counts.double() / client.size).sum().item()
        if self.form == "printed":
            # Rounded, so that equal counts give zero and not an error of the last digit.
            return client.size * round(1 - entropy / log(classes), 12) * self._agreeing(client)
        agreed = 1 - self.agreement * (1 - self._agreeing(client)) if self.agreement else 1
        return client.size * (exp(entropy) / classes) ** self.balance * agreed

    def _agreeing(self, client: Client) -> float:
        own = client.outputs(client.models.own()).logits
        return int((own.argmax(1) == client.global_logits.argmax(1)).sum()) / client.size
