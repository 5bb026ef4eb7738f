"""Clients that misbehave on purpose, for a simulation."""

from collections.abc import Mapping
from functools import cache

import numpy as np
import torch
from torch import Tensor

from fedco.config import Config
from fedco.seeds import Purpose, stream

FLIP, NOISE, INFLATION = -5.0, 10.0, 1e6


def faulty(config: Config) -> frozenset[int]:
    return _chosen(config.seed, config.clients or 0, config.fault[0])


def fault_of(config: Config, client: int) -> str | None:
    return config.fault[1] if client in faulty(config) else None


def labels(fault: str | None, own: np.ndarray, classes: int) -> np.ndarray:
    return classes - 1 - own if fault == "label-flip" else own


def weight(fault: str | None, own: float) -> float:
    return own * INFLATION if fault == "inflated-weight" else own


def distorted(fault: str | None, tensors: Mapping[str, Tensor], rng: np.random.Generator) -> dict[str, Tensor]:
    """What the client sends in place of `tensors`. Noise is ten times as long as what it replaces."""
    found = dict(tensors)
    for key, value in found.items() if fault in ("sign-flip", "noise") else ():
        if fault == "sign-flip":
            found[key] = FLIP * value
        else:
            noise = torch.as_tensor(rng.standard_normal(value.shape), device=value.device)
            found[key] = noise * (NOISE * value.double().norm() / noise.norm())
    return found


@cache
def _chosen(seed: int, clients: int, count: int) -> frozenset[int]:
    return frozenset(stream(seed, Purpose.FAULTS).permutation(clients)[:count].tolist() if count else ())
