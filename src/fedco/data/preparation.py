"""From stored samples to a model's input, in PyTorch's own operations."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Preparation(nn.Module):
    """Takes N×F vectors, or N×H×W×C images of any type whose full scale is `white`."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float], white: int, size: Sequence[int]) -> None:
        """`size` is the height and width that the model takes, and empty for vectors."""
        super().__init__()
        self.size = tuple(size)
        for name, values in ("mean", mean), ("std", std):
            self.register_buffer(name, (torch.tensor(values, dtype=torch.float64) * white).float())

    def forward(self, x: Tensor) -> Tensor:
        x = (x.float() - self.mean) / self.std  # which also makes three channels of one
        if not self.size:
            return x
        x = x.permute(0, 3, 1, 2)
        if x.shape[2:] == self.size:
            return x
        shrinks = any(have > want for have, want in zip(x.shape[2:], self.size, strict=True))
        return nn.functional.interpolate(x, self.size, mode="bilinear", antialias=shrinks)
