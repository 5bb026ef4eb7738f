"""Sums in 64-bit fixed point, which come out the same in any order and any grouping."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedco.errors import Diverged
from fedco.jit import kernel
from fedco.protect.compress import Packed

SCALE = 2.0**36
"""Numbers are kept to 1.5e-11, and a sum may reach 6.7e7."""
LIMIT = 2**62
BYTES_PER_NUMBER = 4
LARGE = 1 << 16
"""Fewer numbers than this are added sooner on the host."""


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
    singles: dict[int, "Sum"] = field(default_factory=dict)
    """Each client's own, in place of `values`, for a robust rule."""
    failed: bool = False
    """Whether a client's numbers could not be held."""
    packed: dict[str, Packed] = field(default_factory=dict)
    """Of a single client: the compressed form of some `values`."""
    sent: int = 0
    """The bytes of compressed uploads."""
    facts: dict[str, Any] = field(default_factory=dict)
    """What the executor adds to a round's metrics. Where clients can be absent, "clients" are those in the sum."""

    def add(self, key: str, value: Tensor | float, minus: Tensor | None = None, factor: float = 1.0) -> None:
        """Add factor · (value − minus). Raises OverflowError if that is not finite, or past the range."""
        value = torch.as_tensor(value, dtype=torch.float64 if isinstance(value, int | float) else None).detach()
        after = (value if value.dtype == torch.float32 else value.double()).cpu().contiguous().numpy()
        before = np.zeros_like(after) if minus is None else minus.cpu().numpy()
        if key not in self.values:
            self.values[key] = np.zeros(after.shape, np.int64)
        total = _matching(key, self.values[key], after.shape)
        largest = _accumulate(total.reshape(-1), after.reshape(-1), before.reshape(-1), factor * SCALE)
        self._extend(key, largest)

    def merge(self, other: "Sum") -> None:
        for key, value in other.values.items():
            if key in self.values:
                np.add(_matching(key, self.values[key], value.shape), value, out=self.values[key])
            else:
                self.values[key] = value.copy()
            self.reach[key] = self.reach.get(key, 0) + other.reach[key]
        self.records |= other.records
        self.singles |= other.singles
        self.failed |= other.failed
        self.sent += other.sent

    def put(self, key: str, value: np.ndarray) -> None:
        """Whole numbers as they are."""
        self.values[key] = value
        self._extend(key, max(int(value.max(initial=0)), -int(value.min(initial=0))))

    def read(self, key: str, divisor: float = 1.0, dtype: torch.dtype = torch.float64) -> Tensor:
        if self.reach[key] >= LIMIT:
            raise Diverged(f"The sum of the clients' {key} is too large to hold.")
        return torch.from_numpy(self.values[key]).to(dtype).div_(SCALE * divisor)

    def _extend(self, key: str, largest: int) -> None:
        if largest >= LIMIT:
            raise OverflowError(key)
        self.reach[key] = self.reach.get(key, 0) + largest


@dataclass
class DeviceSum(Sum):
    """Adds large tensors on the device where they are, to the same bits. `fetched` completes it."""

    large: dict[str, Tensor] = field(default_factory=dict)

    def add(self, key: str, value: Tensor | float, minus: Tensor | None = None, factor: float = 1.0) -> None:
        if not isinstance(value, Tensor) or value.numel() < LARGE:
            return super().add(key, value, minus, factor)
        after, before = value.detach().double(), 0 if minus is None else minus
        exact = (after - before).mul_(factor * SCALE).masked_fill_(after == before, 0)
        if key not in self.large:
            self.large[key] = torch.zeros_like(exact, dtype=torch.int64, memory_format=torch.contiguous_format)
        _matching(key, self.large[key], value.shape).add_(exact.long())
        # Reading waits for the addition above, which another stream's can therefore never overlap.
        largest = float(exact.abs_().max())
        self._extend(key, int(largest) if largest < LIMIT else LIMIT)

    def fetched(self) -> Sum:
        large = {key: value.cpu().numpy() + self.values.get(key, 0) for key, value in self.large.items()}
        return Sum(self.values | large, self.reach, self.records, self.singles, self.failed, self.packed, self.sent)


def traffic(total: Sum, down: int, up: int) -> dict[str, int]:
    """The bytes of an exchange as the executor has counted them, or else those of so many numbers."""
    sizes = {"bytes_down": BYTES_PER_NUMBER * down, "bytes_up": total.sent or BYTES_PER_NUMBER * up}
    return {key: total.facts.get(key, size) for key, size in sizes.items()}


def _matching[Slot: (np.ndarray, Tensor)](key: str, total: Slot, shape: tuple[int, ...]) -> Slot:
    if total.shape != shape:
        raise ValueError(f"Clients sent {key} in two shapes, {tuple(total.shape)} and {tuple(shape)}")
    return total
