"""Rows of a data set as the normalised tensor that a model takes."""

from collections.abc import Iterator

import numpy as np
import torch

from fedco.data.autoaugment import autoaugment
from fedco.data.dataset import Data
from fedco.data.preparation import Preparation
from fedco.errors import UserError, unknown
from fedco.jit import kernel

AUGMENTATIONS = ("none", "crop", "crop-flip", "autoaugment")
PADDING = 4


class Batcher:
    """Makes batches of `data`. It keeps the statistics and none of the rows, so it is cheap to send to a worker."""

    def __init__(self, data: Data, augment: str) -> None:
        if augment not in AUGMENTATIONS:
            raise UserError(unknown("augment", augment, AUGMENTATIONS))
        if augment != "none" and not data.is_images:
            raise UserError(f"--augment {augment} needs images, and this data has vectors. Use --augment none.")
        x = data.train.x
        if augment == "autoaugment" and (x.dtype != np.uint8 or x.shape[3] not in (1, 3)):
            raise UserError(
                f"AutoAugment needs 8-bit grey or RGB images, and these are {x.dtype} with {x.shape[3]} channels. "
                "Use --augment crop-flip."
            )
        self._augment = augment
        self._sample_shape = x.shape[1:]
        # A vector is an image of one line and one channel.
        height, width, channels = x.shape[1:] if data.is_images else (1, x.shape[1], 1)
        self._lines = (height, width * channels)
        # A tuple's length is part of its type, so the kernel is compiled for this number of channels.
        self._channels = (0,) * channels
        full_scale = 255 if x.dtype == np.uint8 else 1
        centre, deviation = np.multiply(data.mean, full_scale), np.multiply(data.std, full_scale)
        self._preparation: Preparation | None = None
        if data.is_images and data.input_shape != (channels, height, width):
            # The model takes another size or more channels, and PyTorch normalises as it makes those.
            self._preparation = Preparation(data.mean, data.std, full_scale, data.input_shape[1:])
            centre, deviation = np.zeros(1), np.ones(1)
        self._centre = np.resize(centre, width * channels).astype(np.float32)
        self._scale = np.resize(1 / deviation, width * channels).astype(np.float32)

    def plain(self, x: np.ndarray, rows: np.ndarray) -> torch.Tensor:
        """`x[rows]`, normalised: N×C×H×W with channels-last strides, or N×F."""
        return self._shaped(self._tensor(x, rows, np.zeros((len(rows), 3), dtype=np.int64)))

    def augmented(self, x: np.ndarray, rows: np.ndarray, rng: np.random.Generator) -> torch.Tensor:
        """As `plain`, with each image changed in its own way, drawn from `rng` alone."""
        if self._augment == "none":
            return self.plain(x, rows)
        moves = _moves(rng.random((len(rows), 3)))
        moves[:, 2] *= self._augment != "crop"
        if self._augment != "autoaugment":
            return self._shaped(self._tensor(x, rows, moves))
        images = np.empty((len(rows), *self._sample_shape), dtype=np.uint8)
        self._fill(images, x, rows, moves, np.zeros_like(self._centre), np.ones_like(self._scale))
        autoaugment(images, rng)
        return self.plain(images, np.arange(len(rows)))

    def epoch(
        self, x: np.ndarray, rows: np.ndarray, sizes: list[int], rng: np.random.Generator
    ) -> Iterator[torch.Tensor]:
        """`rows`, augmented, in batches of these sizes."""
        return (self.augmented(x, batch, rng) for batch in np.split(rows, np.cumsum(sizes[:-1], dtype=int)))

    def _tensor(self, x: np.ndarray, rows: np.ndarray, moves: np.ndarray) -> torch.Tensor:
        out = torch.empty((len(rows), *self._sample_shape), dtype=torch.float32, device="cpu")
        self._fill(out.numpy(), x, rows, moves, self._centre, self._scale)
        return out

    def _shaped(self, x: torch.Tensor) -> torch.Tensor:
        if self._preparation:
            return self._preparation(x)
        return x.permute(0, 3, 1, 2) if x.ndim == 4 else x

    def _fill(
        self, out: np.ndarray, x: np.ndarray, rows: np.ndarray, moves: np.ndarray, centre: np.ndarray, scale: np.ndarray
    ) -> None:
        if x.shape[1:] != self._sample_shape:
            raise ValueError(f"Samples of shape {x.shape[1:]} are not this data's {self._sample_shape}.")
        source = np.asarray(x).reshape(len(x), *self._lines)
        # Numba compiles once for writable arrays and again for read-only ones.
        source.flags.writeable = False
        rows = np.ascontiguousarray(rows, dtype=np.int64)
        _gather(out.reshape(len(rows), *self._lines), source, rows, moves, centre, scale, self._channels)


def _moves(uniform: np.ndarray) -> np.ndarray:
    """For each image: the crop's offset down and to the right, and whether it is then mirrored."""
    return (uniform * (2 * PADDING + 1, 2 * PADDING + 1, 2)).astype(np.int64) - (PADDING, PADDING, 0)


@kernel
def _gather(
    out: np.ndarray,
    x: np.ndarray,
    rows: np.ndarray,
    moves: np.ndarray,
    centre: np.ndarray,
    scale: np.ndarray,
    channel_tuple: tuple[int, ...],
) -> None:
    """out = (x[rows], shifted over black and perhaps mirrored, − centre) · scale. Both arrays are N×H×(W·C)."""
    channels = len(channel_tuple)
    _, height, length = out.shape
    width = length // channels
    margin = PADDING * channels
    # Unsigned indices spare the test for negative ones, which would stop the loops from being vectorised.
    at = np.uint64
    padded = np.zeros(length + 2 * margin, dtype=x.dtype)
    for image in range(len(rows)):
        row = rows[image]
        if not 0 <= row < len(x):
            raise IndexError("a row is outside the data")
        down, right, mirror = moves[image, 0], moves[image, 1], moves[image, 2]
        start = margin + (-right if mirror else right) * channels
        for line in range(height):
            source = line + down
            if not 0 <= source < height:
                for i in range(length):
                    out[image, line, i] = -centre[i] * scale[i]
                continue
            if mirror:
                for pixel in range(width):
                    to, of = margin + pixel * channels, (width - 1 - pixel) * channels
                    for c in range(channels):
                        padded[at(to + c)] = x[row, source, at(of + c)]
            else:
                for i in range(length):
                    padded[at(margin + i)] = x[row, source, i]
            for i in range(length):
                out[image, line, i] = (np.float32(padded[at(start + i)]) - centre[i]) * scale[i]
