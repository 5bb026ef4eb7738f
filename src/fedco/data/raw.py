"""Data as a reader finds it, before it is checked, and the limits that every reader keeps."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from fedco.errors import UserError

MAX_BYTES = 64 << 30
MAX_CHANNELS = 64
MAX_CLASSES = 50_000
MAX_PIXELS = 4096 * 4096


@dataclass(frozen=True)
class Rows:
    """Samples with their labels and owners, which are still numbers or text."""

    x: np.ndarray
    y: np.ndarray
    owner: np.ndarray | None = None


@dataclass(frozen=True)
class Raw:
    origin: str
    """What a message calls this data: its path or its name."""
    train: Rows
    test: Rows | None = None
    classes: tuple[str, ...] = ()
    """The classes in the order that the source gives them, if it does."""
    notes: list[str] = field(default_factory=list)


def check_size(origin: str, size: int) -> None:
    if size > MAX_BYTES:
        raise UserError(
            f"{origin} holds {size / 2**30:,.0f} GiB of samples, and the limit is {MAX_BYTES >> 30} GiB. "
            "Use fewer or smaller samples."
        )


def listed(names: Iterable[object], most: int = 6) -> str:
    """A few of `names`, for a message."""
    shown = [repr(str(name)[:40]) for name in names]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most:,} more" if len(shown) > most else "") or "nothing"


def by(shape: Iterable[int]) -> str:
    return "×".join(map(str, shape)) or "a single value"
