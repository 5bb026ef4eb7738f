"""The innermost loops of a product. They are generated, since only unrolled code keeps its sums in registers."""

from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fedco.accel.kernels import simd
from fedco.accel.kernels.simd import FLOATS, I64, LANES, WORDS

# A tile of sums, a row of the right operand and one broadcast word fill the vector registers.
TILE_ROWS, TILE_VECTORS = (8 if simd.AVX512 else 4), 3
PATCH, FILTER = (2, 4), (3, 3)
"""A lanewise tile has as many rows as a patch has pixels, or as this filter has taps."""
PIXEL_ROWS, TAP_ROWS = PATCH[0] * PATCH[1], FILTER[0] * FILTER[1]


class _Tile:
    def __init__(self, builder: Any, height: int, vectors: int, a: Any, rows: Any) -> None:
        self.builder, self.height, self.vectors = builder, height, vectors
        self.sources = [builder.gep(a, [self.entry(rows, I64(row))]) for row in range(height)]
        self.sums = self.zeros()

    def zeros(self) -> list[Any]:
        zero = ir.Constant(FLOATS, None)
        return [cgutils.alloca_once_value(self.builder, zero) for _ in range(self.height * self.vectors)]

    def entry(self, table: Any, index: Any) -> Any:
        return self.builder.sext(self.builder.load(self.builder.gep(table, [index])), I64)

    def place(self, pointer: Any, index: Any) -> Any:
        return simd.lanes_at(self.builder, pointer, index, ir.FloatType())

    def vector(self, pointer: Any, index: Any) -> Any:
        return self.builder.load(self.place(pointer, index), align=4)

    def lanewise(self, left: Any, right: Any, steps: Any, b: Any) -> None:
        builder = self.builder
        with cgutils.for_range(builder, steps) as loop:
            offset, factor = self.entry(left, loop.index), self.vector(b, self.entry(right, loop.index))
            for source, total in zip(self.sources, self.sums, strict=True):
                builder.store(
                    simd.multiply_add(builder, self.vector(source, offset), factor, builder.load(total)), total
                )

    def patches(self, left: Any, right: Any, steps: Any, b: Any) -> None:
        """As `lanewise`, where rows and steps are a patch and a filter of adjacent pixels, whose loads overlap."""
        builder = self.builder
        own, other = (PATCH, FILTER) if self.height == PIXEL_ROWS else (FILTER, PATCH)
        with cgutils.for_range_slice(builder, I64(0), steps, I64(other[0] * other[1])) as (first, _):
            lines = [self.entry(left, builder.add(first, I64(y * other[1]))) for y in range(other[0])]
            factors = [
                self.vector(b, self.entry(right, builder.add(first, I64(k)))) for k in range(other[0] * other[1])
            ]
            for y in range(own[0] + other[0] - 1):
                nearest = min(y, own[0] - 1)
                line = builder.gep(self.sources[nearest * own[1]], [lines[y - nearest]])
                for x in range(own[1] + other[1] - 1):
                    value = self.vector(line, I64(x * LANES))
                    for total, (row, column) in zip(self.sums, product(*map(range, own)), strict=True):
                        if 0 <= y - row < other[0] and 0 <= x - column < other[1]:
                            factor = factors[(y - row) * other[1] + x - column]
                            builder.store(simd.multiply_add(builder, value, factor, builder.load(total)), total)

    def dense(self, left: Any, steps: Any, panel: Any, paired: bool, source: Any) -> None:
        """With a `source`, the right operand and its table, it fills the panel as it goes."""
        builder, vectors = self.builder, self.vectors

        def factors(k: Any) -> list[Any]:
            places = [
                self.place(panel, builder.add(builder.mul(k, I64(vectors * LANES)), I64(j * LANES)))
                for j in range(vectors)
            ]
            if not source:
                return [builder.load(place, align=4) for place in places]
            row = builder.gep(source[0], [self.entry(source[1], k)])
            simd.request(builder, builder.gep(row, [I64(2 * vectors * LANES - 1)]))
            values = [self.vector(row, I64(j * LANES)) for j in range(vectors)]
            for value, place in zip(values, places, strict=True):
                builder.store(value, place, align=4)
            return values

        def step(k: Any, sums: list[Any]) -> None:
            offset, right = self.entry(left, k), factors(k)
            words = (simd.broadcast(builder, builder.load(builder.gep(row, [offset]))) for row in self.sources)
            for total, (word, factor) in zip(sums, ((word, factor) for word in words for factor in right), strict=True):
                if paired:
                    pairs = builder.bitcast(factor, WORDS), builder.bitcast(word, WORDS)
                    result = simd.call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, builder.load(total), *pairs)
                else:
                    result = simd.multiply_add(builder, word, factor, builder.load(total))
                builder.store(result, total)

        if vectors > 1:
            with cgutils.for_range(builder, steps) as loop:
                step(loop.index, self.sums)
            return
        # So few sums would wait on their own latency, so odd steps get a second set.
        odd = self.zeros()
        with cgutils.for_range(builder, builder.lshr(steps, I64(1))) as loop:
            step(builder.shl(loop.index, I64(1)), self.sums)
            step(builder.add(builder.shl(loop.index, I64(1)), I64(1)), odd)
        with builder.if_then(builder.trunc(steps, ir.IntType(1))):
            step(builder.sub(steps, I64(1)), self.sums)
        self.add([builder.load(total) for total in odd])

    def add(self, values: list[Any]) -> None:
        for total, value in zip(self.sums, values, strict=True):
            self.builder.store(self.builder.fadd(self.builder.load(total), value), total)

    def targets(self, c: Any, outputs: Any) -> list[Any]:
        starts = [self.builder.gep(c, [self.entry(outputs, I64(row))]) for row in range(self.height)]
        return [self.place(start, I64(j * LANES)) for start in starts for j in range(self.vectors)]

    def write(self, c: Any, outputs: Any, add: Any) -> None:
        builder, targets = self.builder, self.targets(c, outputs)
        with builder.if_then(add):
            self.add([builder.load(target, align=4) for target in targets])
        for total, target in zip(self.sums, targets, strict=True):
            builder.store(builder.load(total), target, align=4)


@intrinsic
def dense_tile(typing: Any, work: Any, vectors: Any, operands: Any, source: Any) -> Any:
    """`source` is whether this tile is the first to use its panel, the right operand, and that one's table."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        a, rows, left, steps, panel, *result = cgutils.unpack_tuple(builder, values[2])
        fills, *origin = cgutils.unpack_tuple(builder, values[3])
        for width in range(1, TILE_VECTORS + 1):
            with builder.if_then(builder.icmp_signed("==", values[1], I64(width))):
                tile = _Tile(builder, TILE_ROWS, width, a, rows)
                with builder.if_then(builder.icmp_signed(">", steps, I64(32))):
                    for target in tile.targets(*result[:2]):
                        simd.request(builder, target)
                with builder.if_else(fills) as branches:
                    for branch, given in zip(branches, (origin, None), strict=True):
                        with branch:
                            tile.dense(left, steps, panel, work == types.uint16, given)
                tile.write(*result)

    return types.void(work, types.int64, operands, source), emit


@intrinsic
def lanewise_tile(typing: Any, height: Any, patches: Any, operands: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        a, rows, left, right, steps, b, *result = cgutils.unpack_tuple(builder, values[2])
        for choice in PIXEL_ROWS, TAP_ROWS:
            chosen = builder.icmp_signed("==", values[0], I64(choice))
            with builder.if_then(chosen), builder.if_else(values[1]) as branches:
                for branch, loop in zip(branches, (_Tile.patches, _Tile.lanewise), strict=True):
                    with branch:
                        tile = _Tile(builder, choice, 1, a, rows)
                        loop(tile, left, right, steps, b)
                        tile.write(*result)

    return types.void(types.int64, types.boolean, operands), emit
