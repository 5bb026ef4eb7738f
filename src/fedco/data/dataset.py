"""A data set in memory, as every source delivers it."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Split:
    """Training rows or test rows."""

    x: np.ndarray
    """C-contiguous, and perhaps a read-only memory map: images N×H×W×C (uint8 or float32), or vectors N×F (float32)."""
    y: np.ndarray
    """Each row's class as an int64 index into `Data.classes`."""
    owner: np.ndarray | None = None
    """Each row's owner as an int64 index into `Data.owners`."""
    group: np.ndarray | None = None
    """Rows with the same number here are held out together or not at all."""


@dataclass(frozen=True)
class Data:
    train: Split
    test: Split
    classes: tuple[str, ...]
    owners: tuple[str, ...]
    mean: tuple[float, ...]
    """Of each channel or column of the training rows. uint8 pixels are first scaled to 0..1.

    A pretrained model has its own, and so may have three for grey images.
    """
    std: tuple[float, ...]
    fingerprint: str
    """A digest of the content, by which a resumed run knows its data."""
    kind: str = "arrays"
    """Or "files" for images from Parquet; or "folders" or "table", whose runs get defaults that suit them."""
    columns: tuple[dict[str, Any], ...] = ()
    """How a table's columns became numbers: see `fedco.data.columns`."""
    side: int | None = None
    """The model takes the images resized to this square."""

    @property
    def is_images(self) -> bool:
        return self.train.x.ndim == 4

    @property
    def input_shape(self) -> tuple[int, ...]:
        """One sample as a model takes it: (C, H, W) or (F,)."""
        shape = self.train.x.shape[1:]
        return (len(self.mean), self.side or shape[0], self.side or shape[1]) if self.is_images else shape
