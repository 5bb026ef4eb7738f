"""The randomness on which privacy rests. It comes from the operating system, and no seed repeats it."""

import os
from collections.abc import Sequence
from math import prod

import numpy as np
import torch
from torch import Tensor


def uniform(count: int) -> np.ndarray:
    """Strictly between 0 and 1."""
    return ((np.frombuffer(os.urandom(8 * count), np.uint64) >> 12) + 0.5) / 2**52


def normal(shape: Sequence[int]) -> Tensor:
    return torch.special.ndtri(torch.from_numpy(uniform(prod(shape)))).view(tuple(shape))


def poisson(count: int, rate: float) -> np.ndarray:
    """Each of `count` positions, with the probability `rate`."""
    return np.flatnonzero(uniform(count) < rate)


def subset(count: int, size: int) -> np.ndarray:
    return np.sort(uniform(count).argsort()[:size])
