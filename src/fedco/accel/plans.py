"""Turns a convolution's shape into the offset tables and the scratch layout that its kernels follow."""

from functools import lru_cache
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from fedco.accel.kernels.convolution import PLAN
from fedco.accel.kernels.matrix import LANEWISE, PANEL, PATCHES, product_table
from fedco.accel.kernels.simd import LANES
from fedco.accel.kernels.tiles import FILTER, PATCH, TILE_VECTORS

Pair = tuple[int, int]
BLOCK_BYTES = 192 * 1024
"""What a block of images may take of the second-level cache, unless it would have too few pixels to pay."""
BLOCK_PIXELS = 192
SLAB_PIXELS = 64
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


class _Piece:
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

    def phase(self, phase: int) -> tuple[Any, Any, Any]:
        """With a stride, each class of input lines meets its own taps. Gives lines, taps and offsets of raw lines."""
        axis = self.axis
        distance = phase + axis.padding - np.arange(axis.kernel) * axis.dilation
        taps = np.flatnonzero(distance % axis.stride == 0)[::-1]
        return np.arange(phase, self.inputs, axis.stride), taps, distance[taps] // axis.stride + self.before


class Plan(NamedTuple):
    address: int
    """Of the record that the kernels read."""
    work: Any
    """A value of the type of the product's operands."""
    tables: dict[str, Any]
    """With the record, kept alive for their addresses."""
    forward_bytes: int
    backward_bytes: int
    packed_bytes: int


def round_up(count: int, unit: int = LANES) -> int:
    return -(-count // unit) * unit


def _grid(*axes: tuple[Any, int]) -> Any:
    """The offset of every point of a grid, from each axis's positions (or their number) and pitch."""
    offsets = np.zeros((), np.int64)
    for positions, pitch in axes:
        offsets = np.add.outer(offsets, (np.arange(positions) if isinstance(positions, int) else positions) * pitch)
    return offsets.ravel()


def _pitch(channels: int) -> int:
    if channels < LANES:
        return round_up(channels, 2)
    # Pixels a power of two apart would share a few sets of the cache.
    return round_up(channels) + (LANES if round_up(channels) % 128 == 0 else 0)


def _lay_out(fields: dict[str, int], start: int, **sizes: int) -> int:
    for name, size in sizes.items():
        fields[f"{name}_at"] = start
        start += round_up(size, 64)
    return start


def _divide(shape: Geometry, size: Pair, itemsize: int) -> tuple[int, int]:
    """How many images a block has, and how many pooled rows a band has, or 0 for whole images."""
    rows, pair = shape.down.outputs(size[0]), 4 // itemsize
    raw_pixels = rows * shape.down.pool * shape.across.outputs(size[1]) * shape.across.pool
    if shape.depthwise:
        images = SLAB_PIXELS / max(raw_pixels, prod(size))
    else:
        inputs, outputs = prod(size) * _pitch(shape.inputs), raw_pixels * _pitch(shape.outputs)
        images = max(
            BLOCK_BYTES / ((inputs + outputs) * itemsize + 4 * max(inputs, outputs)), BLOCK_PIXELS / raw_pixels
        )
    # A band is several times as high as its border, which is computed twice.
    border = shape.down.dilation * (shape.down.kernel - 1) / (shape.down.stride * shape.down.pool)
    bands = int(rows / max(rows * images / pair, 4 * border, 1))
    if bands > 1:
        return pair, round_up(-(-rows // bands), PATCH[0] if shape.depthwise else 1)
    return round_up(max(int(images), 1), pair if images < 16 else 16), 0


class _Layout:
    """Pitches and offsets, in values, of a block's buffers."""

    def __init__(self, shape: Geometry, size: Pair, itemsize: int) -> None:
        self.shape, self.pair = shape, 4 // itemsize
        self.block, self.band = _divide(shape, size, itemsize)
        self.down, self.across = down, across = _Piece(shape.down, size[0], self.band), _Piece(shape.across, size[1])
        self.taps, self.window = shape.down.kernel * shape.across.kernel, shape.down.pool * shape.across.pool
        self.input_pixels, self.raw_pixels = down.inputs * across.inputs, down.outputs * across.outputs * self.window
        self.inputs, self.outputs = (LANES, LANES) if shape.depthwise else (shape.inputs, shape.outputs)
        self.staged = self._pitches(down.staged, across.staged, self.inputs)
        self.draw = self._pitches(down.draw, across.draw, self.outputs)
        self.depth = self.taps * (1 if shape.depthwise else shape.inputs)
        self.filter_row = round_up(shape.outputs)
        self.patches = shape.depthwise and all(
            (piece.axis.kernel, piece.axis.stride, piece.axis.dilation, piece.axis.pool) == (FILTER[i], 1, 1, 1)
            and piece.inputs % PATCH[i] == piece.outputs % PATCH[i] == 0
            for i, piece in enumerate((down, across))
        )

    @staticmethod
    def _pitches(height: int, width: int, channels: int) -> tuple[int, int, int]:
        return round_up(height * width * _pitch(channels)), width * _pitch(channels), _pitch(channels)

    def pixels(self, pitches: tuple[int, int, int], rows: Any, columns: Any) -> Any:
        return _grid(*zip((self.block, rows, columns), pitches, strict=True))

    def windows(self, pitches: tuple[int, int, int], rows: Any, columns: Any, strides: Pair = (1, 1)) -> Any:
        """Raw pixels in the order of pooling, from the first lines of their windows."""
        row, pixel = pitches[1] * strides[0], pitches[2] * strides[1]
        starts = self.pixels((pitches[0], row, pixel), rows, columns)
        return _grid((starts, 1), (self.shape.down.pool, row), (self.shape.across.pool, pixel))

    def words(self, channels: int) -> int:
        """The steps that a product takes over these channels."""
        return 1 if self.shape.depthwise else -(-channels // self.pair)

    def columns(self, channels: int) -> int:
        return PATCHES if self.patches else LANEWISE if self.shape.depthwise else channels

    def order(self, offsets: Any, width: int) -> Any:
        """The offsets of rows of `width` pixels, in the order in which a product takes them."""
        if not self.patches:
            return offsets
        return offsets.reshape(-1, PATCH[0], width // PATCH[1], PATCH[1]).swapaxes(1, 2).ravel()

    def tables(self) -> dict[str, Any]:
        shape, down, across, pair = self.shape, self.down, self.across, self.pair
        starts = down.own - down.before, across.own - across.before
        corners = self.windows(self.staged, *starts, (shape.down.stride, shape.across.stride))
        corners = self.order(corners, across.outputs)
        taps = _grid(
            (shape.down.kernel, shape.down.dilation * self.staged[1]),
            (shape.across.kernel, shape.across.dilation * self.staged[2]),
        )
        words, columns, paired = self.words(shape.inputs), self.columns(shape.outputs), corners.size // pair
        return {
            "places": self.pixels(self.staged, down.read, across.read).astype(np.int32),
            "raw_places": self.windows(self.draw, down.written, across.own).astype(np.int32),
            "forward": product_table(
                corners // pair,
                np.append(self.order(np.arange(corners.size), across.outputs), corners.size) * round_up(self.outputs),
                _grid((taps // pair, 1), (words, 1)),
                _grid((self.taps, 1), (words, self.taps)) * self.filter_row,
                columns,
                (self.raw_pixels, 0),
            ),
            "weight_gradient": product_table(
                _grid((self.depth // self.taps, 1), (taps, 1)),
                _grid((self.depth + 1, self.filter_row)),
                corners[:paired],
                self.order(self.windows(self.draw, down.own, across.own), across.outputs)[:paired],
                columns,
                (0, self.raw_pixels),
            ),
            "input_gradient": np.concatenate(
                [self._phase(*phase) for phase in product(range(shape.down.stride), range(shape.across.stride))]
            ),
        }

    def _phase(self, row: int, column: int) -> Any:
        (rows, row_taps, up), (columns, column_taps, back) = self.down.phase(row), self.across.phase(column)
        words, width = self.words(self.shape.outputs), round_up(self.inputs)
        outputs = self.order(self.pixels((self.input_pixels, self.across.inputs, 1), rows, columns), len(columns))
        taps = _grid((row_taps, self.shape.across.kernel), (column_taps, 1)) * self.filter_row
        return product_table(
            self.order(self.pixels(self.draw, len(rows), len(columns)), len(columns)) // self.pair,
            np.append(outputs, self.block * self.input_pixels) * width,
            _grid((up, self.draw[1] // self.pair), (back, self.draw[2] // self.pair), (words, 1)),
            taps if self.shape.depthwise else _grid((taps // self.pair, width), (words, width)),
            self.columns(self.shape.inputs),
            (len(rows) * len(columns), 0),
        )


@lru_cache(maxsize=1024)
def make_plan(shape: Geometry, size: Pair, itemsize: int) -> Plan:
    """`itemsize` is that of the product's operands."""
    layout = _Layout(shape, size, itemsize)
    down, block, paired, filter_row = layout.down, layout.block, layout.pair - 1, layout.filter_row
    height = shape.down.outputs(size[0])
    fields = {
        "inputs": shape.inputs,
        "outputs": shape.outputs,
        "depthwise": shape.depthwise,
        "taps": layout.taps,
        "depth": layout.depth,
        "window": layout.window,
        "phases": shape.down.stride * shape.across.stride,
        "block": block,
        "together": 1 if layout.band else block,
        "bands": max(-(-height // down.outputs), -(-size[0] // down.inputs)),
        "slabs": filter_row // LANES if shape.depthwise else 1,
        "input_height": size[0],
        "input_width": size[1],
        "input_band": down.inputs,
        "input_reach": len(down.read),
        "input_above": shape.down.padding if layout.band else 0,
        "output_height": height,
        "output_width": layout.across.outputs,
        "output_band": down.outputs,
        "output_reach": len(down.written),
        "output_above": down.before // shape.down.pool if layout.band else 0,
        "staged_size": layout.staged[0],
        "raw_size": layout.draw[0],
        "paired_weights": round_up(layout.depth * filter_row * itemsize, 64) * paired,
    }
    # A product reads whole vectors of its right operand, so the last pixel has one to spare.
    staged, draw = block * layout.staged[0] * itemsize, block * layout.draw[0] * itemsize + 4 * LANES
    shared = fields["forward_zeros"] = _lay_out(fields, 0, output_sums=16 * filter_row, staged=staged)
    shared = _lay_out(fields, shared, panel=4 * (PANEL + TILE_VECTORS * LANES))
    raw = 4 * (block * layout.raw_pixels + 1) * round_up(layout.outputs)
    dstaged = 4 * (block * layout.input_pixels + 1) * round_up(layout.inputs)
    forward_bytes = _lay_out(fields, shared, pivots=4 * filter_row, raw=raw)
    zeros = _lay_out(fields, shared, input_sums=16 * round_up(shape.inputs), draw=draw, dstaged=dstaged)
    fields["backward_zeros"] = zeros
    backward_bytes = _lay_out(
        fields,
        zeros,
        weights=0 if shape.depthwise else layout.taps * filter_row * round_up(shape.inputs) * itemsize,
        totals=4 * (layout.depth + 1) * filter_row,
        paired_staged=staged * paired,
        paired_draw=draw * paired,
    )
    packed_bytes = fields["paired_weights"] + 4 * layout.words(shape.inputs) * layout.taps * filter_row
    tables = layout.tables()
    fields |= {name: table.ctypes.data for name, table in tables.items()}
    tables["record"] = np.array([tuple(fields[name] for name in PLAN.names or ())], PLAN)
    return Plan(
        tables["record"].ctypes.data,
        np.uint16(0) if paired else np.float32(0),
        tables,
        forward_bytes,
        backward_bytes,
        packed_bytes,
    )
