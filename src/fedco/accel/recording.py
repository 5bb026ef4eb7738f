"""Records layers, for one shape of input, as tapes of kernel calls: set-up, the forward pass and the backward pass.

BatchNorm is split in two. A layer stores its raw output with that output's moments, and the reader normalises as it
reads. Backwards, the reader finds the moments' gradient, and the producer adds its effect as it reads its own.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np
from torch import nn

from fedco.accel import winograd
from fedco.accel.geometry import Axis, Geometry, Pair, round_up
from fedco.accel.kernels import convolution, pointwise
from fedco.accel.kernels.channels import IDENTITY, Activation, prepare_norm
from fedco.accel.plans import Plan, make_plan
from fedco.accel.tape import Buffer, Tape

Slot = tuple[nn.Module, str]
"""A layer, and the name of one of its tensors."""


class Unsupported(Exception):
    """The kernels cannot take these shapes."""


@dataclass(eq=False)
class Stored:
    buffer: Buffer
    shape: tuple[int, ...]
    learns: bool
    """Whether it needs a gradient."""
    gradient: Buffer | None = None


@dataclass(frozen=True)
class Pending:
    """`activation(affine(raw) + residual)`, which the next kernel computes as it reads."""

    raw: Stored
    affine: Buffer | None = None
    residual: Stored | None = None
    activation: Activation = IDENTITY
    moments: tuple[Buffer | None, Buffer | None] = None, None
    """Those of `raw` and their gradient, where BatchNorm uses them."""
    dnorm: tuple[Buffer | None, Buffer | None] = None, None
    """The gradients of BatchNorm's weight and bias."""

    @property
    def learns(self) -> bool:
        return self.raw.learns or any(self.dnorm)

    @property
    def plain(self) -> bool:
        return not self.affine and not self.residual and self.activation is IDENTITY


def uses_batch(norm: Any) -> bool:
    return norm.training or norm.running_mean is None


class Recording:
    def __init__(self, bf16: bool, learning: bool) -> None:
        self.like, self.learning = np.uint16(0) if bf16 else np.float32(0), learning
        self.setup, self.forward, self.backward = Tape(pooled=False), Tape(), Tape()
        self.tensors: list[tuple[Slot, Buffer]] = []
        self.gradients: list[tuple[Slot, Buffer]] = []
        self.moments, self.dmoments = Buffer(), Buffer()
        self.measured: list[tuple[nn.Module, int]] = []
        """BatchNorm layers and their widths, in the order of their means and variances in `moments`."""
        self._plans: list[Plan] = []
        self._reversals: list[Callable[[], None]] = []

    def convolve(self, x: Pending, layer: Any, pool: Pair, norm: Any) -> Pending:
        """`norm` is the BatchNorm that reads the result, if one does."""
        x = self.settle(x) if x.residual else x
        axes = zip(layer.kernel_size, layer.stride, layer.padding, layer.dilation, pool, strict=True)
        shape = Geometry(layer.in_channels, layer.out_channels, layer.groups > 1, *(Axis(*axis) for axis in axes))
        batch, channels, height, width = x.raw.shape
        size = shape.down.outputs(height), shape.across.outputs(width)
        if channels != shape.inputs or min(size) < 1:
            raise Unsupported
        (weight, dweight), (bias, dbias) = self._parameter(layer, "weight"), self._parameter(layer, "bias")
        y = self._stored((batch, shape.outputs, *size), x.learns or bool(dweight or dbias))
        moments, dmoments = self._moments(norm, y)
        choices = Buffer(batch * prod(size) * round_up(shape.outputs)) if pool != (1, 1) else None
        if shape.per_pixel:
            batch, height, width = batch * height * width, 1, 1
        # Winograd's transforms would magnify bfloat16's rounding.
        tiled = self.like.itemsize == 4 and winograd.pays(shape, (height, width), batch)
        plan = make_plan(shape, (height, width), 4 if shape.depthwise else self.like.itemsize, tiled)
        self._plans.append(plan)
        packed, arguments = Buffer(plan.packed_bytes), (self.like, plan.work, plan.address, batch, x.activation)
        self.setup.add(convolution.pack, (plan.work, plan.address), weight, packed)
        inputs = x.raw.buffer, x.affine, packed
        self.forward.add(
            convolution.forward, arguments, Buffer(plan.forward_bytes), *inputs, bias, y.buffer, choices, moments
        )

        def reverse() -> None:
            dx = self._like(x.raw) if x.learns else None
            outputs = y.buffer if moments else None, choices, moments, y.gradient, dmoments
            gradients = dx, x.moments[1], *x.dnorm, dweight, dbias
            self.backward.add(
                convolution.backward, arguments, Buffer(plan.backward_bytes), *inputs, *outputs, *gradients
            )
            self.give(x.raw, dx)

        self._on_reverse(y, reverse)
        return Pending(y, moments=(moments, dmoments))

    def normalise(self, x: Pending, layer: Any) -> Pending:
        x = self.settle(x)
        if x.raw.shape[1] != layer.num_features:
            raise Unsupported
        x = x if x.moments[0] else self._measure(x.raw, layer)
        (weight, dweight), (bias, dbias) = self._parameter(layer, "weight"), self._parameter(layer, "bias")
        moments, affine = x.moments[0], Buffer(16 * layer.num_features)
        names = "running_mean", "running_var", "num_batches_tracked"
        running = [self._tensor(layer, name) if layer.track_running_stats or not moments else None for name in names]
        momentum = -1.0 if layer.momentum is None else float(layer.momentum)
        arguments = layer.num_features, _pixels(x.raw), float(layer.eps), momentum
        (self.forward if moments else self.setup).add(prepare_norm, arguments, moments, affine, weight, bias, *running)
        return replace(x, affine=affine, dnorm=(dweight, dbias))

    def activate(self, x: Pending, activation: Activation) -> Pending:
        return replace(x if x.activation is IDENTITY else self.settle(x), activation=activation)

    def add(self, x: Pending, other: Pending) -> Pending:
        if x.raw.shape != other.raw.shape:
            raise Unsupported
        if x.plain:
            x, other = other, x
        if x.residual or x.activation is not IDENTITY:
            x = self.settle(x)
        return replace(x, residual=self.settle(other).raw)

    def settle(self, x: Pending, averaged: bool = False) -> Pending:
        """Store the value, or with `averaged` the mean of each image."""
        if x.plain and not averaged:
            return x
        batch, channels, height, width = x.raw.shape
        residual, joins = x.residual.buffer if x.residual else None, bool(x.residual and x.residual.learns)
        y = self._stored((batch, channels, 1, 1) if averaged else x.raw.shape, x.learns or joins)
        arguments = self.like, (batch, height * width, channels), x.activation, averaged
        self.forward.add(pointwise.forward, arguments, _sums(channels), x.raw.buffer, x.affine, residual, y.buffer)

        def reverse() -> None:
            linear = x.activation is IDENTITY
            dx, dresidual = self._like(x.raw), self._like(x.raw) if joins and (averaged or not linear) else None
            inputs = x.raw.buffer, x.affine, None if linear else residual, y.gradient
            gradients = dx, dresidual, x.moments[1], *x.dnorm
            self.backward.add(pointwise.backward, arguments, _sums(channels), *inputs, *gradients)
            self.give(x.raw, dx)
            if x.residual:
                self.give(x.residual, dresidual or y.gradient)

        self._on_reverse(y, reverse)
        return Pending(y)

    def give(self, x: Stored, gradient: Buffer | None) -> None:
        """Add to the gradient of `x`."""
        if not x.learns:
            return
        if x.gradient:
            total, channels = self._like(x), x.shape[1]
            arguments = self.like, (1, _pixels(x), channels), IDENTITY, False
            self.backward.add(pointwise.forward, arguments, _sums(channels), x.gradient, None, gradient, total)
            gradient = total
        x.gradient = gradient

    def reverse(self) -> None:
        """Record the backward pass, once the outputs have been given their gradients."""
        while self._reversals:
            self._reversals.pop()()

    def seal(self) -> None:
        later = self.backward.buffers()
        self.setup.seal(later | self.forward.buffers())
        self.forward.seal(later)
        self.backward.seal()

    def _measure(self, x: Stored, norm: Any) -> Pending:
        moments, dmoments = self._moments(norm, x)
        if not moments:
            return Pending(x)
        arguments, y = (self.like, _pixels(x), x.shape[1]), Stored(x.buffer, x.shape, x.learns)
        self.forward.add(pointwise.measure, arguments, _sums(x.shape[1]), x.buffer, moments)

        def reverse() -> None:
            dx = self._like(x)
            self.backward.add(pointwise.measure_backward, arguments, x.buffer, y.gradient, dx, moments, dmoments)
            self.give(x, dx)

        self._on_reverse(y, reverse)
        return Pending(y, moments=(moments, dmoments))

    def _moments(self, norm: Any, x: Stored) -> tuple[Buffer | None, Buffer | None]:
        if norm is None or not uses_batch(norm) or (_pixels(x) == 1 and norm.running_mean is not None):
            return None, None
        offset = 8 * sum(width for _, width in self.measured)
        self.measured.append((norm, x.shape[1]))
        return Buffer(0, self.moments, offset), Buffer(0, self.dmoments, offset)

    def _on_reverse(self, y: Stored, reverse: Callable[[], None]) -> None:
        if y.learns:
            self._reversals.append(reverse)

    def _stored(self, shape: tuple[int, ...], learns: bool) -> Stored:
        return Stored(Buffer(prod(shape) * self.like.itemsize), shape, learns)

    def _like(self, x: Stored) -> Buffer:
        return Buffer(prod(x.shape) * self.like.itemsize)

    def _tensor(self, layer: nn.Module, name: str) -> Buffer | None:
        if getattr(layer, name) is None:
            return None
        self.tensors.append(((layer, name), Buffer()))
        return self.tensors[-1][1]

    def _parameter(self, layer: nn.Module, name: str) -> tuple[Buffer | None, Buffer | None]:
        """Its value and its gradient. A tied parameter gets a gradient for each use."""
        value = self._tensor(layer, name)
        if not (value and self.learning and getattr(layer, name).requires_grad):
            return value, None
        self.gradients.append(((layer, name), Buffer()))
        return value, self.gradients[-1][1]


def _pixels(x: Stored) -> int:
    return prod(x.shape) // x.shape[1]


def _sums(channels: int) -> Buffer:
    return Buffer(16 * round_up(channels))
