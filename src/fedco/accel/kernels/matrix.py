"""One matrix product for every convolution, and the two rearrangements that feed it.

Operands are 32-bit words: one float32, or two bfloat16 that are neighbours along the summed axis.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fedco.accel.kernels import simd
from fedco.accel.kernels.simd import I16, I64, LANES, WORDS, at, skip
from fedco.accel.kernels.tiles import PIXEL_ROWS, TAP_ROWS, TILE_ROWS, TILE_VECTORS, dense_tile, lanewise_tile
from fedco.jit import inlined, routine

F32, F64, COUNT, INDEX, BYTE = np.float32(0), np.float64(0), np.int64(0), np.int32(0), np.uint8(0)
NO = np.False_
"""A literal `False` would compile a routine a second time."""
PANEL = 480 * LANES
"""Words of the right operand that are copied together, to stay in the first-level cache."""
LANEWISE, PATCHES = 0, -1
HEADER = 6


def product_table(rows: Any, outputs: Any, left: Any, right: Any, columns: int, units: tuple[int, int]) -> Any:
    """Describes `c[outputs[i] + j] = Σₖ a[rows[i] + left[k]] · b[right[k] + j]` for `j < columns`, in words.

    With `LANEWISE` for `columns`, `j` runs over one vector, and is added to the index of `a` too. `PATCHES` is the
    same, and promises that pixels come patch by patch and that taps are those of the filter, both in rising order.
    `units` is how many rows, or else how many steps of k, each image adds.
    `outputs` has one more entry than `rows`, for rows that only fill the last tile.
    """
    tile = TILE_ROWS if columns > 0 else PIXEL_ROWS if units[0] else TAP_ROWS
    filler = np.zeros(-rows.size % tile, np.int64)
    header = [rows.size + filler.size, left.size, columns, tile, *units]
    parts = [header, rows, filler, outputs[:-1], filler + outputs[-1], left, right]
    return np.concatenate(parts, axis=None).astype(np.int32)


def chain(tables: list[Any]) -> Any:
    """Products that `multiply` computes one after another."""
    return np.concatenate([*tables, np.zeros(1, np.int32)])


@routine
def multiply(work: Any, table: Any, images: int, operands: Any, add: bool) -> None:
    """What the first `images` take of a `chain` of products, stored in `c` or added to it."""
    while table[0]:
        _multiply_one(work, table, images, operands, add)
        table = skip(table, HEADER + 2 * (table[0] + table[1]))


@inlined
def _multiply_one(work: Any, table: Any, images: int, operands: Any, add: bool) -> None:
    a, b, c, panel = operands
    rows = skip(table, HEADER)
    outputs = skip(rows, table[0])
    left = skip(outputs, table[0])
    right = skip(left, table[1])
    height, depth = (table[0] + 0, images * table[5]) if table[4] == 0 else (images * table[4], table[1] + 0)
    if table[2] <= LANEWISE:
        for row in range(0, height, table[3]):
            pieces = a, skip(rows, row), left, right, depth, b, c, skip(outputs, row), add
            lanewise_tile(table[3], table[2] == PATCHES, pieces)
        return
    total = (table[2] + LANES - 1) // LANES
    chunks = max((depth * min(total, TILE_VECTORS) * LANES + PANEL - 1) // PANEL, 1)
    for chunk in range(chunks):
        first = depth * chunk // chunks
        steps = depth * (chunk + 1) // chunks - first
        done = 0
        while done < total:
            # A tile one vector wide needs a load for every product, so four are split evenly.
            vectors = 2 if total - done == 4 else min(total - done, TILE_VECTORS)
            offsets, target, adding = skip(left, first), skip(c, done * LANES), add or chunk > 0
            for row in range(0, height, TILE_ROWS):
                tile = a, skip(rows, row), offsets, steps, panel, target, skip(outputs, row), adding
                dense_tile(work, vectors, tile, (row == 0, skip(b, done * LANES), skip(right, first)))
            done += vectors


@intrinsic
def _zip(typing: Any, first: Any, second: Any, both: Any, target: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        low, high = (builder.load(simd.lanes_at(builder, pointer, I64(0), I16), align=2) for pointer in values[:2])
        high = builder.select(values[2], high, ir.Constant(high.type, None))
        pairs = simd.shuffle(builder, low, high, [i // 2 + i % 2 * LANES for i in range(2 * LANES)])
        builder.store(builder.bitcast(pairs, WORDS), simd.lanes_at(builder, values[3], I64(0), simd.I32), align=4)

    return types.void(first, second, types.boolean, target), emit


@routine
def as_words(work: Any, source: Any, count: int, size: int, target: Any) -> Any:
    """`count` runs of `size` values as words, each of which pairs two runs in bfloat16. An odd run gets zeros."""
    if simd.per_word(work) == 1:
        return at(source, F32)
    for run in range(0, count, 2):
        both = run + 1 < count
        first, words = skip(source, run * size), skip(target, run // 2 * size)
        second = skip(first, size * both)
        for i in range(0, size, LANES):
            _zip(skip(first, i), skip(second, i), both, skip(words, i))
    return target


@intrinsic
def _transpose_square(typing: Any, source: Any, target: Any, sizes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        rows, columns, stride, width, pitch = cgutils.unpack_tuple(builder, values[2])

        def limit(index: int, end: Any, count: Any) -> Any:
            return builder.select(builder.icmp_signed("<", I64(index), end), count, I64(0))

        square = [
            simd.read(builder, source, values[0], builder.mul(I64(i), stride), limit(i, rows, columns))
            for i in range(LANES)
        ]
        half = LANES // 2
        for _ in range(half.bit_length()):
            square = [
                simd.shuffle(
                    builder, square[i], square[i + half], [j // 2 + j % 2 * LANES + side for j in range(LANES)]
                )
                for i in range(half)
                for side in (0, half)
            ]
        for i, column in enumerate(square):
            simd.write(builder, target, values[1], builder.mul(I64(i), pitch), limit(i, columns, width), column)

    return types.void(source, target, sizes), emit


@routine
def transpose(source: Any, rows: int, columns: int, stride: int, target: Any, pitch: int) -> None:
    """Rows lie `stride` apart in `source`. Zeros fill each row of `target` up to `pitch`, within a vector."""
    for band in range(0, columns, 4 * LANES):
        for i in range(0, rows, LANES):
            for j in range(band, min(band + 4 * LANES, columns), LANES):
                sizes = rows - i, columns - j, stride, pitch - i, pitch
                _transpose_square(skip(source, i * stride + j), skip(target, j * pitch + i), sizes)
