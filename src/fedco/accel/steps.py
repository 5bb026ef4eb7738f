"""What a rewritten graph calls in place of stock layers. Steps pass a `Pending` value to each other."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fedco.accel.functions import Apply, Convolve, Measure, addresses, floats, pixels, scratch
from fedco.accel.kernels import convolution
from fedco.accel.kernels.channels import IDENTITY, Activation, prepare_norm
from fedco.accel.plans import Axis, Geometry, Pair, Plan, make_plan
from fedco.models.network import Moments

FEW_ROWS, FEW_PRODUCTS = 16, 2**21


@dataclass
class Pass:
    """What all steps of a network share during one call."""

    dtype: torch.dtype = torch.float32
    moments: Moments | None = None
    kept: dict[object, Tensor] | None = None
    """Packed weights and BatchNorm tables by step, while the weights do not change."""


@dataclass(slots=True)
class Pending:
    """`activation(norm(raw) + residual)`, which the next kernel computes as it reads."""

    raw: Tensor
    moments: Tensor | None = None
    norm: tuple[Tensor | None, Tensor | None, Tensor | None] = (None, None, None)
    """The moments, weight and bias that `affine` was made from."""
    affine: Tensor | None = None
    residual: Tensor | None = None
    activation: Activation = field(default=IDENTITY)


def _pending(x: Tensor | Pending, state: Pass) -> Pending:
    if isinstance(x, Pending):
        return x
    if x.ndim != 4 or not x.is_cpu or not x.numel():
        raise ValueError(f"the fast path needs a batch of images on the CPU, and got the shape {tuple(x.shape)}")
    return Pending(pixels(x, state.dtype))


def settle(x: Pending) -> Tensor:
    if x.affine is None and x.residual is None and x.activation is IDENTITY:
        return x.raw
    return Apply.apply(x.raw, *x.norm, x.residual, x.affine, x.activation, False)


def average(x: Pending) -> Tensor:
    return Apply.apply(x.raw, *x.norm, x.residual, x.affine, x.activation, True)


def activate(x: Pending, activation: Activation) -> Pending:
    x.activation = activation
    return x


def add(x: Pending, other: Any) -> Pending:
    if isinstance(other, Tensor) and other.shape == x.raw.shape:
        x.residual = pixels(other, x.raw.dtype)
        return x
    return Pending(pixels(settle(x) + other, x.raw.dtype))


def linear(layer: Any, x: Tensor) -> Tensor:
    """Stays in float32 where casting the weights, and their gradient, would cost more than bfloat16 saves."""
    if x.numel() > FEW_ROWS * layer.in_features and x.numel() * layer.out_features > FEW_PRODUCTS:
        return layer(x)
    with torch.autocast("cpu", enabled=False):
        return layer(x.float())


class Convolution:
    def __init__(self, state: Pass, layer: Any, pool: Pair, norm: nn.Module | None) -> None:
        """`norm` is the BatchNorm that reads the result."""
        self.state, self.layer, self.norm, self.pools = state, layer, norm, pool != (1, 1)
        axes = zip(layer.kernel_size, layer.stride, layer.padding, layer.dilation, pool, strict=True)
        down, across = (Axis(*axis) for axis in axes)
        self.shape = Geometry(layer.in_channels, layer.out_channels, layer.groups > 1, down, across)

    def run(self, value: Tensor | Pending) -> Pending:
        x, layer = _pending(value, self.state), self.layer
        measured = self.norm is not None and _uses_batch(self.norm)
        return Pending(
            *Convolve.apply(x.raw, *x.norm, layer.weight, layer.bias, x.affine, x.activation, self, measured)
        )

    def arrange(self, x: Tensor) -> tuple[Plan, int, tuple[int, ...]]:
        """The plan, the number of images in the plan's sense, and the output's shape."""
        batch, channels, height, width = x.shape
        size = self.shape.down.outputs(height), self.shape.across.outputs(width)
        if channels != self.shape.inputs or min(size) < 1:
            raise ValueError(f"{self.layer} cannot take the shape {tuple(x.shape)}")
        shape = batch, self.shape.outputs, *size
        if self.shape.per_pixel:
            batch, height, width = batch * height * width, 1, 1
        itemsize = 4 if self.shape.depthwise else x.element_size()
        return make_plan(self.shape, (height, width), itemsize), batch, shape

    def packed(self, plan: Plan) -> Tensor:
        kept = self.state.kept
        if kept is not None and self in kept:
            return kept[self]
        weight, packed = self.layer.weight.contiguous(), scratch(plan.packed_bytes)
        convolution.pack(plan.work, plan.record, *addresses(weight, packed))
        if kept is not None:
            kept[self] = packed
        return packed


def _uses_batch(norm: Any) -> bool:
    return norm.training or norm.running_mean is None


class Normalisation:
    def __init__(self, state: Pass, layer: Any, name: str) -> None:
        self.state, self.layer, self.name = state, layer, name

    def run(self, value: Tensor | Pending) -> Pending:
        x, layer, kept = _pending(value, self.state), self.layer, self.state.kept
        if x.raw.shape[1] != layer.num_features:
            raise ValueError(f"{layer} cannot take the shape {tuple(x.raw.shape)}")
        count = x.raw.numel() // layer.num_features
        if _uses_batch(layer) and (count > 1 or layer.running_mean is None):
            raw, moments = (x.raw, x.moments) if x.moments is not None else Measure.apply(x.raw)
            if layer.training and self.state.moments is not None:
                mean, variance = moments.unbind()
                self.state.moments[self.name] = mean, variance
            return Pending(raw, None, (moments, layer.weight, layer.bias), self._affine(moments, count))
        affine = kept[self] if kept is not None and self in kept else self._affine(None, count)
        if kept is not None:
            kept[self] = affine
        return Pending(x.raw, None, (None, layer.weight, layer.bias), affine)

    def _affine(self, moments: Tensor | None, count: int) -> Tensor:
        layer, momentum = self.layer, 0.0
        running = layer.running_mean, layer.running_var
        if moments is not None and not layer.track_running_stats:
            running = None, None
        elif moments is not None and layer.num_batches_tracked is not None:
            tracked = layer.num_batches_tracked.numpy()
            tracked += 1
            momentum = 1 / int(tracked) if layer.momentum is None else float(layer.momentum)
        affine = floats(4, layer.num_features)
        places = addresses(moments, affine, layer.weight, layer.bias, *running)
        prepare_norm(layer.num_features, count, float(layer.eps), momentum, places)
        return affine
