"""Adaptive server optimisers, which differ only in how they track the size of the updates."""

from abc import abstractmethod

import torch
from pydantic import Field
from torch import Tensor

from fedco.methods.context import Server, Total
from fedco.methods.part import Part


class Adaptive(Part):
    """m = β₁m + (1 − β₁)d and x += rate · m / (√v + τ), for d = Σ pΔ. Both moments start at zero, uncorrected."""

    source = "Reddi et al. 2021"

    rate: float = Field(0.01, gt=0, description="The server's learning rate")
    tau: float = Field(1e-3, gt=0, description="τ, which bounds the adaptivity")
    beta1: float = Field(0.9, ge=0, lt=1, description="β₁, the decay of the first moment")

    @abstractmethod
    def second_moment(self, v: Tensor, square: Tensor) -> Tensor: ...

    def step(self, server: Server, total: Total) -> Tensor:
        d, zero = total.delta, torch.zeros(())
        m = self.beta1 * server.state.get("fedopt.m", zero) + (1 - self.beta1) * d
        v = self.second_moment(server.state.get("fedopt.v", zero), d * d)
        server.state |= {"fedopt.m": m, "fedopt.v": v}
        return self.rate * m / (v.sqrt() + self.tau)


class FedAdam(Adaptive):
    """Take an Adam step on the server.

    v = β₂v + (1 − β₂)d²
    """

    beta2: float = Field(0.99, ge=0, lt=1, description="β₂, the decay of the second moment")

    def second_moment(self, v: Tensor, square: Tensor) -> Tensor:
        return self.beta2 * v + (1 - self.beta2) * square


class FedYogi(FedAdam):
    """Take a Yogi step on the server, whose second moment changes additively.

    v = v − (1 − β₂) d² sign(v − d²)
    """

    def second_moment(self, v: Tensor, square: Tensor) -> Tensor:
        return v - (1 - self.beta2) * square * (v - square).sign()


class FedAdagrad(Adaptive):
    """Take an Adagrad step on the server.

    v = v + d²
    """

    beta1: float = Field(0.0, ge=0, lt=1, description="β₁, the decay of the first moment")

    def second_moment(self, v: Tensor, square: Tensor) -> Tensor:
        return v + square
