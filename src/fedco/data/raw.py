"""Data as a reader finds it, before it is checked, and the limits that every reader keeps."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from fedco.config import TableSettings
from fedco.errors import UserError

MAX_BYTES = 64 << 30
MAX_CHANNELS = 64
MAX_CLASSES = 50_000
MAX_PIXELS = 4096 * 4096
LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "target")


class Reading(NamedTuple):
    """What a run's settings say about how its data is read."""

    label: str | None = None
    site: str | None = None
    group: str | None = None
    table: TableSettings = TableSettings()
    sites: bool | None = None
    """Whether image folders are kept by site, if the user has said."""
    side: int = 64
    """Images of mixed sizes become squares of at most this side."""
    kept_side: int = 256
    """Images of one size stay as they are, up to the area of this square."""
    partial: bool = False
    """Whether this is one real site's part of the data, which has no owners and may have a single class."""
    form: tuple[int, int, int, bool] | None = None
    """The `Form` on which sites have agreed for their images."""


@dataclass(frozen=True)
class Encoded:
    """Images that are still files. Indexing picks rows, as it does of an array."""

    keys: np.ndarray
    content: Callable[[Any], bytes]
    where: Callable[[Any], str]
    """Names a key's image in a message."""

    @classmethod
    def of_files(cls, paths: list[str]) -> "Encoded":
        return cls(np.array(paths, object), _content, str)

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, rows: slice | np.ndarray) -> "Encoded":
        return replace(self, keys=self.keys[rows])


def _content(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123, since a Path takes as long to make as the file to read
        return file.read()


@dataclass(frozen=True)
class Rows:
    """Samples with their labels, owners and groups, which are still numbers or text."""

    x: np.ndarray | Encoded
    y: np.ndarray
    owner: np.ndarray | None = None
    group: np.ndarray | None = None

    def __getitem__(self, rows: np.ndarray) -> "Rows":
        return Rows(*(None if field is None else field[rows] for field in vars(self).values()))  # type: ignore[arg-type]


@dataclass(frozen=True)
class Raw:
    origin: str
    """What a message calls this data: its path or its name."""
    train: Rows
    test: Rows | None = None
    classes: tuple[str, ...] = ()
    """The classes in the order that the source gives them, if it does."""
    notes: list[str] = field(default_factory=list)
    kind: str = "arrays"
    columns: tuple[dict[str, Any], ...] = ()
    """Of a table, as in `Data`."""
    partial: bool = False
    """As in `Reading`."""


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
