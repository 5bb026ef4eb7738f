"""A convolution's shape, and the pieces into which it is cut to fit the caches."""

from math import prod
from typing import NamedTuple

import numpy as np

from fedco.accel.kernels.simd import LANES
from fedco.accel.kernels.tiles import PATCH

Pair = tuple[int, int]
BLOCK_BYTES = 192 * 1024
"""What a block of images may take of the second-level cache, unless it would have too few pixels to pay."""
BLOCK_PIXELS = 192
SLAB_PIXELS = 48
"""One vector of channels of so many pixels stays in the first-level cache."""


class Axis(NamedTuple):
    """How a convolution, and the max-pool after it, move along the rows or the columns."""

    kernel: int
    stride: int
    padding: int
    dilation: int
    pool: int

    def outputs(self, inputs: int) -> int:
        return ((inputs + 2 * self.padding - self.dilation * (self.kernel - 1) - 1) // self.stride + 1) // self.pool


class Geometry(NamedTuple):
    inputs: int
    outputs: int
    depthwise: bool
    down: Axis
    across: Axis

    @property
    def per_pixel(self) -> bool:
        """Then every pixel can stand as an image of its own."""
        return self.down == self.across == Axis(1, 1, 0, 1, 1)


class Piece:
    """One axis of a piece: all of an image's lines, or a band of `band` pooled lines.

    The staged input and the raw output's gradient both have a border, so no tap needs a test. In a band the border
    holds the lines of its neighbours, and elsewhere zeros.
    """

    def __init__(self, axis: Axis, size: int, band: int = 0) -> None:
        self.axis = axis
        reach = axis.dilation * (axis.kernel - 1)
        self.outputs = band or axis.outputs(size)
        self.inputs = band * axis.pool * axis.stride or size
        raw = self.outputs * axis.pool
        self.staged = (raw - 1) * axis.stride + reach + 1 if band else size + 2 * axis.padding
        self.before = round_up(max(0, reach - axis.padding) // axis.stride, axis.pool)
        self.draw = self.before + round_up(max(raw, (self.inputs - 1 + axis.padding) // axis.stride + 1), axis.pool)
        self.read = np.arange(self.staged) if band else np.arange(size) + axis.padding
        """The staged lines that come from the input."""
        self.own = np.arange(self.outputs) * axis.pool + self.before
        self.written = np.arange(0, self.draw, axis.pool) if band else self.own
        """Where the windows start whose gradients come from the output."""

        sources = np.add.outer(np.arange(raw) * axis.stride - axis.padding, np.arange(axis.kernel) * axis.dilation)
        self.meets = (sources >= 0) & (sources < size) | bool(band)
        """By raw line and tap: whether the tap falls on the image, and not on its zeros."""
        distance = np.subtract.outer(np.arange(self.inputs) + axis.padding, np.arange(axis.kernel) * axis.dilation)
        self.in_phase = distance % axis.stride == 0
        """By input line and tap: whether the stride lets them meet."""
        self.reaches = self.in_phase & ((distance >= 0) & (distance < raw * axis.stride) | bool(band))
        self.back = (
            axis.padding - np.arange(axis.kernel) * axis.dilation + axis.stride - 1
        ) // axis.stride + self.before
        """By tap: the line of the raw gradient that it meets, less the input line's number over the stride."""


def round_up(count: int, unit: int = LANES) -> int:
    return -(-count // unit) * unit


def pitch_of(channels: int) -> int:
    if channels < LANES:
        return round_up(channels, 2)
    # Pixels a power of two apart would share a few sets of the cache.
    return round_up(channels) + (LANES if round_up(channels) % 128 == 0 else 0)


def divide(shape: Geometry, size: Pair, itemsize: int) -> tuple[int, int]:
    """How many images a block has, and how many pooled rows a band has, or 0 for whole images."""
    rows, pair = shape.down.outputs(size[0]), 4 // itemsize
    raw_pixels = rows * shape.down.pool * shape.across.outputs(size[1]) * shape.across.pool
    if shape.depthwise:
        images = SLAB_PIXELS / max(raw_pixels, prod(size))
    else:
        inputs, outputs = prod(size) * pitch_of(shape.inputs), raw_pixels * pitch_of(shape.outputs)
        images = max(
            BLOCK_BYTES / ((inputs + outputs) * itemsize + 4 * max(inputs, outputs)), BLOCK_PIXELS / raw_pixels
        )
    # A band is several times as high as its border, which is computed twice.
    border = shape.down.dilation * (shape.down.kernel - 1) / (shape.down.stride * shape.down.pool)
    bands = int(rows / max(rows * images / pair, 4 * border, 1))
    if bands > 1:
        return pair, round_up(-(-rows // bands), PATCH[0] if shape.depthwise else 1)
    return round_up(max(int(images), 1), pair if images < 6 else 8), 0
