"""One matrix product for every dense convolution, and the two rearrangements that feed it.

Operands are 32-bit words: one float32, or two bfloat16 that are neighbours along the summed axis.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fedco.accel.kernels import simd
from fedco.accel.kernels.simd import FLOATS, I16, I64, LANES, WORDS, at, load, skip, store
from fedco.jit import routine

F32, F64, INDEX, BYTE = np.float32(0), np.float64(0), np.int32(0), np.uint8(0)
# A tile of sums, a row of the right operand and one broadcast word fill the vector registers.
TILE_ROWS, TILE_VECTORS = (8 if simd.AVX512 else 4), 3
PANEL = 480 * LANES
"""Words of the right operand that are copied together, to stay in the first-level cache."""
HEADER = 4


def product_table(rows: Any, outputs: Any, left: Any, right: Any, columns: int, spare: int, per_image: int) -> Any:
    """Describes `c[outputs[i] + j] = Σₖ a[rows[i] + left[k]] · b[right[k] + j]` for `j < columns`, in words.

    Rows that only fill the last tile go to `c[spare:]`. `per_image` is how many rows, or steps of k, an image takes.
    """
    filler = np.zeros(-rows.size % TILE_ROWS, np.int64)
    header = [rows.size + filler.size, left.size, columns, per_image]
    parts = [header, rows, filler, outputs, filler + spare, left, right]
    return np.concatenate(parts, axis=None).astype(np.int32)


def _emit_tile(builder: Any, paired: bool, vectors: int, arguments: Any) -> None:
    a, rows, left, steps, panel, c, outputs, add = arguments

    def entry(table: Any, index: Any) -> Any:
        return builder.sext(builder.load(builder.gep(table, [index])), I64)

    def place(pointer: Any, index: Any) -> Any:
        return simd.lanes_at(builder, pointer, index, ir.FloatType())

    def places() -> list[Any]:
        starts = [builder.gep(c, [entry(outputs, I64(row))]) for row in range(TILE_ROWS)]
        return [place(start, I64(column * LANES)) for start in starts for column in range(vectors)]

    def zeros() -> list[Any]:
        return [cgutils.alloca_once_value(builder, ir.Constant(FLOATS, None)) for _ in range(TILE_ROWS * vectors)]

    def step(k: Any, sums: list[Any]) -> None:
        offset, first = entry(left, k), builder.mul(k, I64(vectors * LANES))
        right = [builder.load(place(panel, builder.add(first, I64(j * LANES))), align=4) for j in range(vectors)]
        for row, source in enumerate(sources):
            word = simd.broadcast(builder, builder.load(builder.gep(source, [offset])))
            for column in range(vectors):
                total = sums[row * vectors + column]
                if paired:
                    pairs = builder.bitcast(right[column], WORDS), builder.bitcast(word, WORDS)
                    result = simd.call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, builder.load(total), *pairs)
                else:
                    result = simd.multiply_add(builder, word, right[column], builder.load(total))
                builder.store(result, total)

    sums, sources = zeros(), [builder.gep(a, [entry(rows, I64(row))]) for row in range(TILE_ROWS)]
    if vectors > 1:
        with cgutils.for_range(builder, steps) as loop:
            step(loop.index, sums)
    else:
        # So few sums would wait on their own latency, so odd steps get a second set.
        odd = zeros()
        with cgutils.for_range(builder, builder.lshr(steps, I64(1))) as loop:
            step(builder.shl(loop.index, I64(1)), sums)
            step(builder.add(builder.shl(loop.index, I64(1)), I64(1)), odd)
        with builder.if_then(builder.trunc(steps, ir.IntType(1))):
            step(builder.sub(steps, I64(1)), sums)
        for total, other in zip(sums, odd, strict=True):
            builder.store(builder.fadd(builder.load(total), builder.load(other)), total)
    targets = places()
    with builder.if_then(add):
        for total, target in zip(sums, targets, strict=True):
            builder.store(builder.fadd(builder.load(total), builder.load(target, align=4)), total)
    for total, target in zip(sums, targets, strict=True):
        builder.store(builder.load(total), target, align=4)


@intrinsic
def _tile(typing: Any, like: Any, vectors: Any, operands: Any) -> Any:
    """Generated, since only unrolled code keeps a tile's sums in registers."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        arguments = cgutils.unpack_tuple(builder, values[2])
        for width in range(1, TILE_VECTORS + 1):
            with builder.if_then(builder.icmp_signed("==", values[1], I64(width))):
                _emit_tile(builder, like == types.uint16, width, arguments)

    return types.void(like, types.int64, operands), emit


@routine
def multiply(like: Any, table: Any, height: int, depth: int, a: Any, b: Any, c: Any, add: bool, panel: Any) -> None:
    """The first `height` rows and `depth` steps of a `product_table`, stored in `c` or added to it."""
    rows = skip(table, HEADER)
    outputs = skip(rows, table[0])
    left = skip(outputs, table[0])
    right = skip(left, table[1])
    total = (table[2] + LANES - 1) // LANES
    chunks = (depth * min(total, TILE_VECTORS) * LANES + PANEL - 1) // PANEL
    for chunk in range(chunks):
        first = depth * chunk // chunks
        steps = depth * (chunk + 1) // chunks - first
        done = 0
        while done < total:
            # A tile one vector wide needs a load for every product, so four are split evenly.
            vectors = 2 if total - done == 4 else min(total - done, TILE_VECTORS)
            for step in range(steps):
                source = right[first + step] + done * LANES
                for j in range(vectors):
                    store(panel, (step * vectors + j) * LANES, LANES, load(b, source + j * LANES, LANES))
            offsets, target, adding = skip(left, first), skip(c, done * LANES), add or chunk > 0
            for row in range(0, height, TILE_ROWS):
                _tile(like, vectors, (a, skip(rows, row), offsets, steps, panel, target, skip(outputs, row), adding))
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
def as_words(like: Any, source: Any, count: int, size: int, target: Any) -> Any:
    """`count` runs of `size` values as words, each of which pairs two runs in bfloat16. An odd run gets zeros."""
    if simd.per_word(like) == 1:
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
