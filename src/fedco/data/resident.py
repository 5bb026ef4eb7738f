"""Batches for a GPU, cut from a copy of the data that stays on it."""

from collections.abc import Iterator
from functools import cached_property
from math import prod

import numpy as np
import torch
from torch import Tensor

from fedco.data.batches import Batcher
from fedco.data.dataset import Data

RUN = 1 << 23
"""About how many numbers are augmented in one go."""


def upload(array: np.ndarray | Tensor, device: str) -> Tensor:
    """The array on the device, without waiting for the work that is queued there."""
    tensor = torch.as_tensor(array)
    return tensor if device == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


class ResidentBatcher(Batcher):
    """Gives `Batcher`'s bytes. AutoAugment, and data over `room` bytes, are prepared on the host and sent over."""

    def __init__(self, data: Data, augment: str, device: str, room: int) -> None:
        super().__init__(data, augment)
        self._device, self._numbers = device, max(prod(data.input_shape), prod(self._sample_shape))
        if self._preparation:
            self._preparation.to(device)
        self._arrays = [data.train.x, data.test.x] if data.train.x.nbytes + data.test.x.nbytes <= room else []
        self._affine = [torch.tensor(vector, device=device) for vector in (self._centre, self._scale)]

    @cached_property
    def _copies(self) -> list[Tensor]:
        return [torch.tensor(x, device=self._device) for x in self._arrays]

    def epoch(self, x: np.ndarray, rows: np.ndarray, sizes: list[int], rng: np.random.Generator) -> Iterator[Tensor]:
        if self._augment == "autoaugment":  # its draws depend on where batches begin
            yield from super().epoch(x, rows, sizes, rng)
            return
        together = max(1, RUN // (sizes[0] * self._numbers))
        runs = [sizes[start : start + together] for start in range(0, len(sizes), together)]
        for run, inputs in zip(runs, super().epoch(x, rows, list(map(sum, runs)), rng), strict=True):
            yield from inputs.split(run)

    def _tensor(self, x: np.ndarray, rows: np.ndarray, moves: np.ndarray) -> Tensor:
        copy = next((copy for array, copy in zip(self._arrays, self._copies, strict=True) if array is x), None)
        if copy is None:
            return upload(super()._tensor(x, rows, moves), self._device)
        plan = upload(np.column_stack([rows, moves]), self._device)
        values = _moved(copy, *plan.T[:, :, None]) if moves.any() else copy[plan[:, 0]]
        centre, scale = self._affine
        return (values.view(len(rows), *self._lines) - centre).mul_(scale).view(values.shape)


def _moved(images: Tensor, row: Tensor, down: Tensor, right: Tensor, mirror: Tensor) -> Tensor:
    """N×H×W×C images, each shifted over black and perhaps mirrored. The other arguments are N×1."""
    height, width = images.shape[1:3]
    lines, columns = (torch.arange(size, device=images.device) for size in (height, width))
    lines = (lines + down)[:, :, None]
    columns = (torch.where(mirror > 0, width - 1 - columns, columns) + right)[:, None, :]
    line, column = lines.clamp(0, height - 1), columns.clamp(0, width - 1)
    outside = (line != lines) | (column != columns)
    return images[row[:, :, None], line, column].masked_fill_(outside[..., None], 0)
