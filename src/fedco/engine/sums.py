"""Sums in 64-bit fixed point, which come out the same in any order and any grouping."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from fedco.errors import Diverged
from fedco.jit import kernel

SCALE = 2.0**36
"""Numbers are kept to 1.5e-11, and a sum may reach 6.7e7."""
LIMIT = 2**62


def on_grid(value: float) -> float:
    """The nearest number that a sum holds exactly."""
    return round(value * SCALE) / SCALE


@kernel
def _accumulate(total: np.ndarray, after: np.ndarray, before: np.ndarray, factor: float) -> int:
    """Add factor · (after − before), and return the largest term, or LIMIT if one is too large or no number."""
    largest = np.int64(0)
    for i in range(len(total)):
        # Equal values differ by zero even when infinite, as in an attention mask.
        exact = (np.float64(after[i]) - np.float64(before[i])) * factor if after[i] != before[i] else 0.0
        # Cutting toward zero never overshoots, so a mean of variances cannot fall below zero.
        term = np.int64(exact if abs(exact) < LIMIT else LIMIT)
        total[i] += term
        largest = max(largest, abs(term))
    return int(largest)


@dataclass
class Sum:
    """What any number of clients sent."""

    values: dict[str, np.ndarray] = field(default_factory=dict)
    reach: dict[str, int] = field(default_factory=dict)
    """The sum of each contribution's largest term. Below LIMIT, no order of addition can have overflowed."""
    records: dict[int, float] = field(default_factory=dict)
    """One figure for each client, for the report alone."""

    def add(self, key: str, value: Tensor | float, minus: Tensor | None = None, factor: float = 1.0) -> None:
        """Add factor · (value − minus). Raises OverflowError if that is not finite, or past the range."""
        value = torch.as_tensor(value, dtype=torch.float64 if isinstance(value, int | float) else None).detach()
        after = (value if value.dtype == torch.float32 else value.double()).cpu().contiguous().numpy()
        before = np.zeros_like(after) if minus is None else minus.cpu().numpy()
        if key not in self.values:
            self.values[key] = np.zeros(after.shape, np.int64)
        total = self._slot(key, after.shape)
        largest = _accumulate(total.reshape(-1), after.reshape(-1), before.reshape(-1), factor * SCALE)
        if largest >= LIMIT:
            raise OverflowError(key)
        self.reach[key] = self.reach.get(key, 0) + largest

    def merge(self, other: "Sum") -> None:
        for key, value in other.values.items():
            if key in self.values:
                np.add(self._slot(key, value.shape), value, out=self.values[key])
            else:
                self.values[key] = value.copy()
            self.reach[key] = self.reach.get(key, 0) + other.reach[key]
        self.records |= other.records

    def read(self, key: str, divisor: float = 1.0, dtype: torch.dtype = torch.float64) -> Tensor:
        if self.reach[key] >= LIMIT:
            raise Diverged(f"The sum of the clients' {key} is too large to hold.")
        return torch.from_numpy(self.values[key]).to(dtype).div_(SCALE * divisor)

    def _slot(self, key: str, shape: tuple[int, ...]) -> np.ndarray:
        if self.values[key].shape != shape:
            raise ValueError(f"Clients sent {key} in two shapes, {self.values[key].shape} and {shape}")
        return self.values[key]
