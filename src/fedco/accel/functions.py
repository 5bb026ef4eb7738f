"""The kernels as autograd functions.

BatchNorm is split between two of them: the producer returns its output's moments, and the reader takes them as an
input. Autograd then joins the halves, and adds whatever gradient a penalty puts on the moments.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function

from fedco.accel.kernels import convolution, pointwise
from fedco.accel.kernels.channels import IDENTITY, Activation
from fedco.accel.plans import round_up

LIKE = {torch.float32: np.float32(0), torch.bfloat16: np.uint16(0)}


def addresses(*tensors: Tensor | None) -> tuple[int, ...]:
    return tuple([0 if tensor is None else tensor.data_ptr() for tensor in tensors])


def floats(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32)


def scratch(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8)


def pixels(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x` as the kernels read it."""
    if x.dtype != dtype:
        x = x.to(dtype, memory_format=torch.channels_last)
    return x.contiguous(memory_format=torch.channels_last)


def images(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, memory_format=torch.channels_last)


def _sums(channels: int) -> Tensor:
    return torch.zeros(2 * round_up(channels), dtype=torch.float64)


def _norm_gradients(dnorm: Tensor | None, needed: tuple[bool, ...]) -> tuple[Tensor | None, ...]:
    if dnorm is None:
        return None, None, None
    return dnorm[:2] if needed[1] else None, dnorm[2] if needed[2] else None, dnorm[3] if needed[3] else None


class Convolve(Function):
    """BatchNorm, activation, convolution and max-pool. Returns the result and, if asked, its moments.

    As in `Apply`, the kernels read BatchNorm from `affine`. Its three inputs are passed to receive their gradients.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, *inputs: Any) -> tuple[Tensor, Tensor | None]:
        weight, bias, affine, activation, layer, measured = inputs[3:]
        plan, batch, shape = layer.arrange(x)
        packed = layer.packed(plan)
        y, moments = images(shape, x.dtype), floats(2, shape[1]) if measured else None
        choices = scratch(y.numel() // shape[1] * round_up(shape[1])) if layer.pools else None
        memory = scratch(plan.forward_bytes)
        places = addresses(memory, x, affine, packed, bias, y, choices, moments)
        convolution.forward(LIKE[x.dtype], plan.work, plan.record, batch, activation, places)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, affine, packed, y if measured else None, choices, moments)
        ctx.call = plan, batch, activation, shape, weight.shape
        return y, moments

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        x, affine, *_ = saved = ctx.saved_tensors
        plan, batch, activation, shape, weight_shape = ctx.call
        needed = ctx.needs_input_grad
        dy, dmoments = gradients
        dy = images(shape, x.dtype).zero_() if dy is None else pixels(dy, x.dtype)
        dmoments = None if dmoments is None else dmoments.contiguous()
        dx = images(x.shape, x.dtype) if any(needed[:4]) else None
        dnorm = None if affine is None else floats(4, x.shape[1])
        dweight, dbias = floats(*weight_shape) if needed[4] else None, floats(shape[1]) if needed[5] else None
        memory = scratch(plan.backward_bytes)
        places = addresses(memory, *saved, dy, dmoments, dx, dnorm, dweight, dbias)
        convolution.backward(LIKE[x.dtype], plan.work, plan.record, batch, activation, places)
        return dx, *_norm_gradients(dnorm, needed), dweight, dbias, None, None, None, None


class Apply(Function):
    """BatchNorm, a residual sum and an activation, and with `averaged` each image's mean, in float32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *inputs: Any) -> Tensor:
        residual, affine, activation, averaged = inputs[3:]
        batch, channels, height, width = x.shape
        y = None if averaged else images(x.shape, x.dtype)
        means = floats(batch, channels, 1, 1).zero_() if averaged else None
        ctx.call = (batch, height * width, channels), activation, averaged
        pointwise.forward(LIKE[x.dtype], ctx.call[0], activation, addresses(x, affine, residual, y, means))
        ctx.save_for_backward(x, affine, None if activation is IDENTITY else residual)
        return means if y is None else y

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        x, affine, residual = ctx.saved_tensors
        activation: Activation
        shape, activation, averaged = ctx.call
        needed = ctx.needs_input_grad
        dy, dmeans = (None, gradients[0].contiguous()) if averaged else (pixels(gradients[0], x.dtype), None)
        passes = activation is IDENTITY and not averaged
        dx, dresidual = images(x.shape, x.dtype), images(x.shape, x.dtype) if needed[4] and not passes else None
        dnorm, sums = None if affine is None else floats(4, shape[2]), _sums(shape[2])
        places = addresses(x, affine, residual, dy, dmeans, dx, dresidual, dnorm, sums)
        pointwise.backward(LIKE[x.dtype], shape, activation, places)
        return dx, *_norm_gradients(dnorm, needed), dy if needed[4] and passes else dresidual, None, None, None


class Measure(Function):
    """Returns its input and that input's moments, as `Convolve` does for its output."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        channels = x.shape[1]
        moments, sums = floats(2, channels), _sums(channels)
        pointwise.measure(LIKE[x.dtype], x.numel() // channels, channels, addresses(x, moments, sums))
        ctx.save_for_backward(x, moments)
        return x.view_as(x), moments

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Tensor:
        x, moments = ctx.saved_tensors
        dy, dmoments, dx = pixels(gradients[0], x.dtype), gradients[1].contiguous(), images(x.shape, x.dtype)
        places = addresses(x, dy, dx, moments, dmoments)
        pointwise.measure_backward(LIKE[x.dtype], x.numel() // x.shape[1], x.shape[1], places)
        return dx
