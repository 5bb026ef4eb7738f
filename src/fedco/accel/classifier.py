"""Linear layers and dropout, where they are faster than PyTorch's."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from torch.nn import functional
from torch.overrides import has_torch_function_unary

from fedco.accel.geometry import round_up
from fedco.accel.kernels import classifier
from fedco.accel.kernels.simd import LANES
from fedco.accel.patterns import hooked

FEW_ROWS, FEW_PRODUCTS = 16, 2**21
LARGE = 2**16
"""On fewer values than this, PyTorch is as fast."""


def _addresses(*tensors: Tensor | None) -> tuple[int, ...]:
    return tuple(0 if tensor is None else tensor.data_ptr() for tensor in tensors)


class _Product(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        outputs, inputs = weight.shape
        # An odd number of vectors spreads the rows over the cache's sets.
        x = functional.pad(x, (0, round_up(inputs, 2 * LANES) + LANES - inputs))
        sums = x.new_zeros(len(x), round_up(outputs, 4), LANES)
        classifier.forward(*x.shape, inputs, outputs, _addresses(x, weight, sums))
        ctx.save_for_backward(x, weight)
        return sums[:, :outputs].sum(2)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, Tensor]:
        x, weight = ctx.saved_tensors
        outputs, inputs = weight.shape
        dy = functional.pad(gradients[0], (0, -outputs % 4)).contiguous()
        dx, dweight = torch.zeros_like(x) if ctx.needs_input_grad[0] else None, torch.empty_like(weight)
        classifier.backward(*x.shape, inputs, outputs, _addresses(x, weight, dy, dx, dweight))
        return None if dx is None else dx[:, :inputs], dweight


def linear(layer: Any, x: Tensor) -> Tensor:
    """Stays in float32 where casting the weights, and their gradient, would cost more than bfloat16 saves."""
    weight, few = layer.weight, x.numel() <= FEW_ROWS * layer.in_features
    if weight.dtype != torch.float32 or (not few and x.numel() * layer.out_features > FEW_PRODUCTS):
        return layer(x)
    with torch.autocast("cpu", enabled=False):
        if not few or weight.numel() < LARGE or x.shape[1:] != weight.shape[1:] or hooked(layer):
            return layer(x.float())
        y = _Product.apply(x.float().contiguous(), weight.contiguous())
        return y if layer.bias is None else y + layer.bias


def dropout(x: Tensor, p: float, training: bool, inplace: bool) -> Tensor:
    """The mask is a hash of one draw from PyTorch's generator, which is slow to draw a number for every value."""
    ours = x.dtype in (torch.float32, torch.bfloat16) and x.numel() >= LARGE and not has_torch_function_unary(x)
    if not (ours and training and 0 < p < 1):
        return functional.dropout(x, p, training, inplace)
    mask = torch.empty_like(x)
    scale = torch.tensor(1 / (1 - p), dtype=x.dtype).view(torch.int32 if x.element_size() == 4 else torch.int16)
    seed = int(torch.randint(2**62, ()))
    classifier.fill_mask(np.asarray(scale)[()], x.numel(), seed, round(p * 2**32), mask.data_ptr())
    return x.mul_(mask) if inplace else x * mask
