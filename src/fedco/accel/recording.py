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
from fedco.accel.threads import Cut, Pooled, Scratch, Summed, spread

LEAST_VALUES = 2**17
"""A pass over fewer values is over before another thread has woken."""
PRODUCTS_A_VALUE = 32
"""So many multiplications take as long as a pass over one value."""
LEAST_PIXELS = 48
"""Each thread makes its own gradient of a convolution's weights, which fewer pixels do not repay."""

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
    def norm_gradients(self) -> tuple[Summed, Summed, Summed]:
        """What its reader finds for BatchNorm: the gradients of the moments, the weight and the bias."""
        channels = self.raw.shape[1]
        weight, bias = (Summed(one, channels) for one in self.dnorm)
        return Summed(self.moments[1], 2 * channels, added=True), weight, bias

    @property
    def plain(self) -> bool:
        return not self.affine and not self.residual and self.activation is IDENTITY


def uses_batch(norm: Any) -> bool:
    return norm.training or norm.running_mean is None


class Recording:
    def __init__(self, bf16: bool, learning: bool, threads: int) -> None:
        self.like, self.learning, self.threads = np.uint16(0) if bf16 else np.float32(0), learning, threads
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
        work = prod(x.raw.shape) + prod(y.shape) * prod(pool) * (1 + layer.weight[0].numel() / PRODUCTS_A_VALUE)
        threads = min(self._threads(work), _pixels(y) // LEAST_PIXELS)
        plan = self._plan(shape, (height, width), -(-batch // max(threads, 1)))
        packed, arguments = Buffer(plan.packed_bytes), (self.like, plan.work, plan.address, x.activation)
        # Nothing in the set-up reads another call's result.
        beside = self.threads > 1 and layer.weight.numel() >= LEAST_VALUES
        self.setup.add(convolution.pack, (plan.work, plan.address), weight, packed, beside=beside)
        inputs = self._cut(x.raw.buffer, x.raw, batch), x.affine, packed
        chosen = Cut(choices, choices.size // batch if choices else 0)
        outputs = self._cut(y.buffer, y, batch), chosen, Pooled(moments, shape.outputs)
        scratch = Scratch(plan.forward_bytes)
        spread(self.forward, convolution.forward, batch, threads, arguments, scratch, *inputs, bias, *outputs)

        def reverse() -> None:
            dx = self._like(x.raw) if x.learns else None
            own, dy = self._cut(y.buffer if moments else None, y, batch), self._cut(y.gradient, y, batch)
            reads = Scratch(plan.backward_bytes), *inputs, own, chosen, moments, dy, dmoments
            learnt = Summed(dweight, layer.weight.numel()), Summed(dbias, shape.outputs)
            writes = self._cut(dx, x.raw, batch), *x.norm_gradients, *learnt
            spread(self.backward, convolution.backward, batch, threads, (*arguments, batch), *reads, *writes)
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
        arguments = self.like, (height * width, channels), x.activation, averaged
        threads, inputs = self._threads(prod(x.raw.shape)), (_sums(channels), self._cut(x.raw.buffer, x.raw), x.affine)
        operands = *inputs, self._cut(residual, x.raw), self._cut(y.buffer, y)
        spread(self.forward, pointwise.forward, batch, threads, arguments, *operands)

        def reverse() -> None:
            linear = x.activation is IDENTITY
            dx, dresidual = self._like(x.raw), self._like(x.raw) if joins and (averaged or not linear) else None
            reads = self._cut(None if linear else residual, x.raw), self._cut(y.gradient, y)
            writes = self._cut(dx, x.raw), self._cut(dresidual, x.raw), *x.norm_gradients
            spread(self.backward, pointwise.backward, batch, threads, arguments, *inputs, *reads, *writes)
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
            total, (batch, channels, height, width) = self._like(x), x.shape
            arguments = self.like, (height * width, channels), IDENTITY, False
            operands = _sums(channels), self._cut(x.gradient, x), None, self._cut(gradient, x), self._cut(total, x)
            spread(self.backward, pointwise.forward, batch, self._threads(prod(x.shape)), arguments, *operands)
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

    def _plan(self, shape: Geometry, size: Pair, images: int) -> Plan:
        """For a thread that has so many images."""
        # Winograd's transforms would magnify bfloat16's rounding.
        tiled = self.like.itemsize == 4 and winograd.pays(shape, size, images)
        most = 1 << (images - 1).bit_length()  # so that batches of many sizes share a few plans
        self._plans.append(make_plan(shape, size, 4 if shape.depthwise else self.like.itemsize, most * tiled))
        return self._plans[-1]

    def _measure(self, x: Stored, norm: Any) -> Pending:
        moments, dmoments = self._moments(norm, x)
        if not moments:
            return Pending(x)
        arguments, y = (self.like, _pixels(x), x.shape[1]), Stored(x.buffer, x.shape, x.learns)
        self.forward.add(pointwise.measure, arguments, Buffer(*_sums(x.shape[1])), x.buffer, moments)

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

    def _threads(self, values: float) -> int:
        return min(self.threads, int(values // LEAST_VALUES))

    def _cut(self, buffer: Buffer | None, x: Stored, items: int = 0) -> Cut:
        """`buffer` is shaped like `x`, and its items are images unless their number is given."""
        return Cut(buffer, prod(x.shape) * self.like.itemsize // (items or x.shape[0]))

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


def _sums(channels: int) -> Scratch:
    return Scratch(16 * round_up(channels))
