"""A channel shuffle, written as view, transpose and `contiguous`, that leaves its tensor channels-last."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function

from fedco.jit import kernel

_BITS = {2: torch.int16, 4: torch.int32}


@kernel
def _transpose(x: np.ndarray, y: np.ndarray) -> None:
    for pixel in range(len(x)):
        for group in range(x.shape[1]):
            for channel in range(x.shape[2]):
                y[pixel, channel, group] = x[pixel, group, channel]


class _Shuffle(Function):
    """Swaps the last two axes in memory."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        y = x.new_empty(x.mT.shape)
        _transpose(*(tensor.detach().contiguous().view(_BITS[x.itemsize]).flatten(0, -3).numpy() for tensor in (x, y)))
        return y

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Tensor:
        return _Shuffle.apply(gradients[0])


def contiguous(x: Tensor) -> Tensor:
    """Stands for `x.contiguous()` in a graph whose views may copy, and which therefore takes any layout."""
    if x.ndim == 5 and x.itemsize in _BITS and x.numel() and (pixels := x.permute(0, 3, 4, 2, 1)).is_contiguous():
        return _Shuffle.apply(pixels).permute(0, 3, 4, 1, 2)
    return x.contiguous()
