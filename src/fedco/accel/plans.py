"""Turns a convolution's shape into the offset tables and the scratch layout that its kernels follow."""

from functools import lru_cache
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from fedco.accel.kernels.matrix import PANEL, product_table
from fedco.accel.kernels.simd import LANES

Pair = tuple[int, int]
BLOCK_BYTES = 192 * 1024
"""What a block of images may take of the second-level cache, unless it would have too few pixels to pay."""
BLOCK_PIXELS = 256


class Geometry(NamedTuple):
    inputs: int
    outputs: int
    kernel: Pair
    stride: Pair
    padding: Pair
    dilation: Pair
    pool: Pair

    def raw_size(self, size: Pair) -> Pair:
        height, width = (
            (size[i] + 2 * self.padding[i] - self.dilation[i] * (self.kernel[i] - 1) - 1) // self.stride[i] + 1
            for i in range(2)
        )
        return height, width

    def output_size(self, size: Pair) -> Pair:
        height, width = self.raw_size(size)
        return height // self.pool[0], width // self.pool[1]

    @property
    def per_pixel(self) -> bool:
        """Then every pixel can stand as an image of its own."""
        return self.kernel == self.stride == self.pool == (1, 1) and self.padding == (0, 0)


class Plan(NamedTuple):
    record: Any
    tables: dict[str, Any]
    """Kept alive, since the record holds their addresses."""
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


def _record(fields: dict[str, int], tables: dict[str, Any]) -> Any:
    fields = fields | {name: table.ctypes.data for name, table in tables.items()}
    return np.array([tuple(fields.values())], [(name, np.int64) for name in fields])[0]


@lru_cache(maxsize=1024)
def dense_plan(shape: Geometry, size: Pair, itemsize: int) -> Plan:
    inputs, outputs, kernel, stride, padding, dilation, pool = shape
    pair, taps, window = 4 // itemsize, prod(kernel), prod(pool)
    pooled, input_width, output_width = shape.output_size(size), round_up(inputs), round_up(outputs)
    input_pixels, raw_pixels = prod(size), prod(pooled) * window

    # The staged input and the raw output's gradient both have a border of zeros, so no tap needs a test.
    pixel, raw_pixel = _pitch(inputs), _pitch(outputs)
    row = (size[1] + 2 * padding[1]) * pixel
    image = round_up((size[0] + 2 * padding[0]) * row)
    before = [max(0, dilation[i] * (kernel[i] - 1) - padding[i]) // stride[i] for i in range(2)]
    extent = [before[i] + max(shape.raw_size(size)[i], (size[i] - 1 + padding[i]) // stride[i] + 1) for i in range(2)]
    raw_row = extent[1] * raw_pixel
    raw_image = round_up(extent[0] * raw_row)
    raw_origin = before[0] * raw_row + before[1] * raw_pixel

    footprint = (image + raw_image) * itemsize + 4 * max(raw_pixels * output_width, input_pixels * input_width)
    block = max(BLOCK_BYTES // footprint, -(-BLOCK_PIXELS // raw_pixels))
    block = round_up(block, pair if block < 16 else 16)

    def windows(image: int, down: int, across: int) -> Any:
        """Raw pixels in the order of pooling."""
        outer = (pooled[0], pool[0] * down), (pooled[1], pool[1] * across)
        return _grid((block, image), *outer, (pool[0], down), (pool[1], across))

    corners = windows(image, stride[0] * row, stride[1] * pixel)
    raw_places = windows(raw_image, raw_row, raw_pixel) + raw_origin
    tap_axes = (kernel[0], dilation[0] * row), (kernel[1], dilation[1] * pixel)
    input_words, output_words = -(-inputs // pair), -(-outputs // pair)

    def in_order(rows: Any, left: Any, right: Any) -> Any:
        outs = _grid((rows.size, output_width))
        return product_table(rows, outs, left, right, outputs, rows.size * output_width, raw_pixels)

    # With a stride, each class of input pixels meets its own subset of the taps.
    phases = []
    for phase in product(range(stride[0]), range(stride[1])):
        lines = [np.arange(phase[i], size[i], stride[i]) for i in range(2)]
        reach = [phase[i] + padding[i] - np.arange(kernel[i]) * dilation[i] for i in range(2)]
        met = [np.flatnonzero(reach[i] % stride[i] == 0) for i in range(2)]
        rows = _grid((block, raw_image), (len(lines[0]), raw_row), (len(lines[1]), raw_pixel)) + raw_origin
        outs = _grid((block, input_pixels), (lines[0], size[1]), (lines[1], 1)) * input_width
        steps = [reach[i][met[i]] // stride[i] for i in range(2)]
        left = _grid((steps[0], raw_row), (steps[1], raw_pixel), (output_words, pair))
        right = _grid((met[0], kernel[1] * output_width), (met[1], output_width), (output_words, pair)) // pair
        spare = block * input_pixels * input_width
        phases.append(
            product_table(rows // pair, outs, left // pair, right * input_width, inputs, spare, rows.size // block)
        )

    paired = block // pair * raw_pixels
    places = _grid((block, image), (size[0], row), (size[1], pixel)) + padding[0] * row + padding[1] * pixel
    tables = {
        "places": places.astype(np.int32),
        "raw_places": raw_places.astype(np.int32),
        "forward": in_order(
            corners // pair,
            _grid(*tap_axes, (input_words, pair)) // pair,
            _grid((taps, output_width), (input_words, taps * output_width)),
        ),
        "weight_gradient": in_order(_grid((inputs, 1), *tap_axes), corners[:paired], raw_places[:paired]),
        "input_gradient": np.concatenate(phases),
    }

    weight_bytes = inputs * taps * output_width * itemsize
    fields = {
        "inputs": inputs,
        "outputs": outputs,
        "taps": taps,
        "window": window,
        "phases": len(phases),
        "block": block,
        "input_pixels": input_pixels,
        "output_pixels": prod(pooled),
        "staged_size": image,
        "raw_size": raw_image,
        "paired_weights": round_up(weight_bytes, 64) if pair == 2 else 0,
    }
    staged_bytes, raw_bytes = block * image * itemsize, block * raw_image * itemsize + 4 * LANES
    shared = _lay_out(fields, 0, panel=4 * (PANEL + 3 * LANES), output_sums=16 * output_width, staged=staged_bytes)
    fields["forward_zeros"] = shared
    forward_bytes = _lay_out(fields, shared, pivots=4 * output_width, raw=4 * (block * raw_pixels + 1) * output_width)
    fields["backward_zeros"] = _lay_out(
        fields,
        shared,
        input_sums=16 * input_width,
        draw=raw_bytes,
        dstaged=4 * (block * input_pixels + 1) * input_width,
    )
    backward_bytes = _lay_out(
        fields,
        fields["backward_zeros"],
        weights=taps * output_width * input_width * itemsize,
        totals=4 * (inputs * taps + 1) * output_width,
        paired_staged=staged_bytes * (pair - 1),
        paired_draw=raw_bytes * (pair - 1),
    )
    packed_bytes = fields["paired_weights"] + 4 * input_words * taps * output_width
    return Plan(_record(fields, tables), tables, forward_bytes, backward_bytes, packed_bytes)
