"""A 3×3 convolution with a quarter of the multiplications: F(4×4, 3×3) of Lavin and Gray (2016), in float32.

A tile of 4×4 outputs is Aᵀ[(G g Gᵀ) ⊙ (Bᵀ d B)]A, for the filter g and the 6×6 inputs d. Summed over channels, each of
the 36 *points* is a matrix product. The gradients use the transposes of the same three maps.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from fedco.accel.kernels import simd
from fedco.accel.kernels.matrix import F32, INDEX, NO, multiply
from fedco.accel.kernels.simd import FLOATS, I64, LANES, at, record_reader, skip
from fedco.jit import routine

SIDE, REACH, POINTS = 4, 6, 36
_FIELDS = """
    tiles chunk inputs outputs input_width output_width input_pitch output_pitch filter_pitch
    staged raw draw dstaged filters transposed forward weight_gradient input_gradient
    inputs_at outputs_at filters_at totals_at
"""
PLAN = np.dtype([(name, np.int64) for name in _FIELDS.split()])
_plan = record_reader(PLAN)


def _maps() -> tuple[Any, Any, Any]:
    """Bᵀ, A and G. These nodes, with ∞, round less than the usual 0, ±1 and ±2."""
    nodes = np.array([0, 0.625, -0.625, 1.5, -1.5])
    others = [np.poly(np.delete(nodes, i)) for i in range(len(nodes))]
    inputs = np.array([[*other[::-1], 0] for other in others] + [np.poly(nodes)[::-1]])
    outputs, filters = (np.vstack([np.vander(nodes, size, True), np.eye(size)[-1]]) for size in (SIDE, 3))
    return inputs, outputs, filters / np.array([*map(np.polyval, others, nodes), 1])[:, None]


def _factors(matrix: Any) -> list[Any]:
    """Two sparse steps: the rows of opposite nodes are the sum and the difference of an even and an odd part."""
    pairs = np.eye(REACH)
    pairs[1:5, 1:5] = np.kron(np.eye(2), [[1, 1], [1, -1]])
    return [np.linalg.solve(pairs, matrix).round(12), pairs]


def _apply(builder: Any, factors: list[Any], values: list[Any]) -> list[Any]:
    def combine(row: Any, values: list[Any]) -> Any:
        (weight, first), *rest = sorted(((row[i], i) for i in np.flatnonzero(row)), key=lambda term: term[0] != 1)
        total = builder.fmul(FLOATS(float(weight)), values[first])
        for weight, i in rest:
            total = simd.multiply_add(builder, FLOATS(float(weight)), values[i], total)
        return total

    for factor in factors:
        values = [combine(row, values) for row in factor]
    return values


def _transform(matrix: Any, back: bool = False, add: bool = False) -> Any:
    """A routine that takes squares of pixels to their points, or with `back` the points to pixels by the transpose.

    `table` has the offset of each pixel of each square. The points of a square are `pitch` apart.
    """
    factors = [factor.T for factor in _factors(matrix)[::-1]] if back else _factors(matrix)
    size, area = factors[0].shape[1], matrix.shape[1] ** 2

    @intrinsic
    def square(typing: Any, pixels: Any, table: Any, points: Any, pitch: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
            def pixel(i: int) -> Any:
                return simd.lanes_at(builder, values[0], builder.load(builder.gep(values[1], [I64(i)])), FLOATS.element)

            def point(i: int) -> Any:
                return simd.lanes_at(builder, values[2], builder.mul(values[3], I64(i)), FLOATS.element)

            source, target = (point, pixel) if back else (pixel, point)
            rows = [
                _apply(builder, factors, [builder.load(source(y * size + x), align=4) for x in range(size)])
                for y in range(size)
            ]
            for x, column in enumerate(zip(*rows, strict=True)):
                for y, value in enumerate(_apply(builder, factors, list(column))):
                    place = target(y * len(rows[0]) + x)
                    builder.store(builder.fadd(builder.load(place, align=4), value) if add else value, place, align=4)

        return types.void(pixels, table, points, types.int64), emit

    @routine
    def squares(pixels: Any, table: int, first: int, count: int, width: int, points: Any, pitch: int) -> None:
        for i in range(count):
            for c in range(0, width, LANES):
                square(skip(pixels, c), skip(at(table, INDEX), (first + i) * area), skip(points, i * width + c), pitch)

    return squares


_INPUTS, _OUTPUTS, _FILTERS = _maps()
_from_inputs, _to_inputs = _transform(_INPUTS), _transform(_INPUTS, back=True, add=True)
_from_outputs, _to_outputs = _transform(_OUTPUTS), _transform(_OUTPUTS, back=True)
_from_filters, _to_filters = _transform(_FILTERS), _transform(_FILTERS, back=True)


@routine
def pack(address: int, weights: Any, filters: Any) -> None:
    plan = _plan(address)
    _from_filters(weights, plan.filters, 0, plan.inputs, plan.output_width, filters, plan.filter_pitch)


@routine
def forward(address: int, scratch: int, images: int, operands: Any) -> None:
    plan, (staged, filters, raw, panel) = _plan(address), operands
    inputs, outputs = at(scratch + plan.inputs_at, F32), at(scratch + plan.outputs_at, F32)
    for first in range(0, images * plan.tiles, plan.chunk):
        count = min(plan.chunk, images * plan.tiles - first)
        _from_inputs(staged, plan.staged, first, count, plan.input_width, inputs, plan.input_pitch)
        for point in range(POINTS):
            x, y = skip(inputs, point * plan.input_pitch), skip(outputs, point * plan.output_pitch)
            multiply(F32, at(plan.forward, INDEX), count, (x, skip(filters, point * plan.filter_pitch), y, panel), NO)
        _to_outputs(raw, plan.raw, first, count, plan.output_width, outputs, plan.output_pitch)


@routine
def pack_transposed(address: int, scratch: int, weights: Any) -> None:
    plan = _plan(address)
    filters = at(scratch + plan.filters_at, F32)
    _from_filters(weights, plan.transposed, 0, plan.outputs, plan.input_width, filters, plan.filter_pitch)


@routine
def backward(address: int, scratch: int, images: int, operands: Any, wanted: tuple[bool, bool], add: bool) -> None:
    """`wanted` are the weights' gradient, which is stored or added as points, and the input's, which is added."""
    plan, (staged, draw, dstaged, panel) = _plan(address), operands
    inputs, outputs = at(scratch + plan.inputs_at, F32), at(scratch + plan.outputs_at, F32)
    filters, totals = at(scratch + plan.filters_at, F32), at(scratch + plan.totals_at, F32)
    for first in range(0, images * plan.tiles, plan.chunk):
        count = min(plan.chunk, images * plan.tiles - first)
        _from_outputs(draw, plan.draw, first, count, plan.output_width, outputs, plan.output_pitch)
        if wanted[0]:
            _from_inputs(staged, plan.staged, first, count, plan.input_width, inputs, plan.input_pitch)
        for point in range(POINTS):
            x, dy = skip(inputs, point * plan.input_pitch), skip(outputs, point * plan.output_pitch)
            if wanted[0]:
                product = x, dy, skip(totals, point * plan.filter_pitch), panel
                multiply(F32, at(plan.weight_gradient, INDEX), count, product, add or first > 0)
            if wanted[1]:
                product = dy, skip(filters, point * plan.filter_pitch), x, panel
                multiply(F32, at(plan.input_gradient, INDEX), count, product, NO)
        if wanted[1]:
            _to_inputs(dstaged, plan.dstaged, first, count, plan.input_width, inputs, plan.input_pitch)


@routine
def unpack(address: int, scratch: int, gradient: Any) -> None:
    plan = _plan(address)
    totals = at(scratch + plan.totals_at, F32)
    _to_filters(gradient, plan.filters, 0, plan.inputs, plan.output_width, totals, plan.filter_pitch)
