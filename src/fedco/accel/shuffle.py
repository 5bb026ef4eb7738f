"""A channel shuffle, written as view, transpose and `contiguous`, that leaves its tensor channels-last."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from fedco.jit import kernel

_BITS = {2: torch.int16, 4: torch.int32}


@kernel
def _transpose(x: np.ndarray, y: np.ndarray) -> None:
    for pixel in range(len(x)):
        for group in range(x.shape[1]):
            for channel in range(x.shape[2]):
                y[pixel, channel, group] = x[pixel, group, channel]


@kernel
def _weave(first: np.ndarray, second: np.ndarray, both: np.ndarray, apart: bool) -> None:
    for i in range(len(first)):
        if apart:
            first[i], second[i] = both[2 * i], both[2 * i + 1]
        else:
            both[2 * i], both[2 * i + 1] = first[i], second[i]


def _bits(x: Tensor) -> Tensor:
    return x.detach().contiguous().view(_BITS[x.itemsize])


class _Weave(Function):
    """`torch.stack` along a new last axis."""

    @staticmethod
    def forward(ctx: Any, first: Tensor, second: Tensor) -> Tensor:
        both = first.new_empty(*first.shape, 2)
        _weave(*(_bits(x).view(-1).numpy() for x in (first, second, both)), False)
        return both

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor, ...]:
        halves = tuple(gradients[0].new_empty(gradients[0].shape[:-1]) for _ in range(2))
        _weave(*(_bits(x).view(-1).numpy() for x in (*halves, gradients[0])), True)
        return halves


class _Shuffle(Function):
    """Swaps the last two axes in memory."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        y = x.new_empty(x.mT.shape)
        _transpose(*(_bits(tensor).flatten(0, -3).numpy() for tensor in (x, y)))
        return y

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Tensor:
        return _Shuffle.apply(gradients[0])


def contiguous(x: Tensor) -> Tensor:
    """Stands for `x.contiguous()` in a graph whose views may copy, and which therefore takes any layout."""
    if x.ndim == 5 and x.itemsize in _BITS and x.numel() and (pixels := x.permute(0, 3, 4, 2, 1)).is_contiguous():
        return _Shuffle.apply(pixels).permute(0, 3, 4, 1, 2)
    return x.contiguous()


def outline(*parts: Tensor) -> Tensor:
    """Has the shape of `torch.cat(parts, 1)` and none of its values, which `joined` puts in place at the end."""
    batch, _, *size = parts[0].shape
    return parts[0].new_empty(()).expand(batch, sum(part.shape[1] for part in parts), *size)


def joined(swapped: Tensor, *parts: Tensor) -> Tensor:
    """The shuffled parts, from their `outline` after its view and its transpose."""
    alike = len(parts) == 2 and (parts[0].shape, parts[0].dtype) == (parts[1].shape, parts[1].dtype)
    halved = swapped.ndim == 5 and swapped.shape == (*parts[0].shape[:2], 2, *parts[0].shape[2:])
    if alike and halved and swapped.itemsize in _BITS:
        return _Weave.apply(*(part.permute(0, 2, 3, 1) for part in parts)).permute(0, 3, 4, 1, 2)
    return contiguous(torch.cat(parts, 1).reshape(swapped.transpose(1, 2).shape).transpose(1, 2))
