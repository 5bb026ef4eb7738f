"""Dropout's mask, and a linear layer on so few rows that the cost is reading its weights, four rows at a time.

The rows of `x` and `dx` are `pitch` apart, and padded with zeros to whole vectors.
"""

from typing import Any

import numpy as np

from fedco.accel.kernels.matrix import F32
from fedco.accel.kernels.simd import LANES, at, fma, load, prefetch, splat, store
from fedco.jit import inlined, kernel

CHUNK = 512
"""So many columns of the input stay in the first-level cache."""


@kernel
def fill_mask(value: Any, size: int, seed: int, threshold: int, address: int) -> None:
    """`value` where SplitMix64's hash of the position reaches `threshold` in its upper half, and zero elsewhere."""
    mask = at(address, value)
    for i in range(size):
        bits = np.uint64(seed) + np.uint64(i) * np.uint64(0x9E3779B97F4A7C15)
        bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        mask[i] = value * (np.int64(bits >> np.uint64(32)) >= threshold)


@inlined
def _weights(weight: Any, o: int, i: int, outputs: int, inputs: int) -> tuple[Any, Any, Any, Any]:
    """A vector from each of four rows, with zeros beyond the matrix."""
    count, first = inputs - i, o * inputs + i
    for row in range(4, 8):
        prefetch(weight, first + row * inputs)
    return (
        load(weight, first, count),
        load(weight, first + inputs, count * (o + 1 < outputs)),
        load(weight, first + 2 * inputs, count * (o + 2 < outputs)),
        load(weight, first + 3 * inputs, count * (o + 3 < outputs)),
    )


@kernel
def forward(rows: int, pitch: int, inputs: int, outputs: int, addresses: Any) -> None:
    """Adds to `sums`: rows × outputs, rounded up to four, × lanes. The caller adds the lanes together."""
    x, weight, sums = at(addresses[0], F32), at(addresses[1], F32), at(addresses[2], F32)
    width = (outputs + 3) // 4 * 4
    for start in range(0, inputs, CHUNK):
        for o in range(0, outputs, 4):
            # Two rows at a time; an odd row is paired with zeros.
            for row in range(0, rows, 2):
                a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = splat(0.0)
                for i in range(start, min(start + CHUNK, inputs), LANES):
                    w0, w1, w2, w3 = _weights(weight, o, i, outputs, inputs)
                    a = load(x, row * pitch + i, LANES)
                    b = load(x, (row + 1) * pitch + i, LANES * (row + 1 < rows))
                    a0, a1, a2, a3 = fma(a, w0, a0), fma(a, w1, a1), fma(a, w2, a2), fma(a, w3, a3)
                    b0, b1, b2, b3 = fma(b, w0, b0), fma(b, w1, b1), fma(b, w2, b2), fma(b, w3, b3)
                totals = a0, a1, a2, a3, b0, b1, b2, b3
                for j in range(8 if row + 1 < rows else 4):
                    place = ((row + j // 4) * width + o + j % 4) * LANES
                    store(sums, place, LANES, load(sums, place, LANES) + totals[j])


@kernel
def backward(rows: int, pitch: int, inputs: int, outputs: int, addresses: Any) -> None:
    """Adds to `dx`. The rows of `dy` are padded to a multiple of four."""
    x, weight, dy = at(addresses[0], F32), at(addresses[1], F32), at(addresses[2], F32)
    dx, dweight = at(addresses[3], F32), at(addresses[4], F32)
    width = (outputs + 3) // 4 * 4
    for start in range(0, inputs, CHUNK):
        for o in range(0, outputs, 4):
            for i in range(start, min(start + CHUNK, inputs), LANES):
                w0, w1, w2, w3 = _weights(weight, o, i, outputs, inputs)
                d0 = d1 = d2 = d3 = splat(0.0)
                for row in range(rows):
                    j, place = row * width + o, row * pitch + i
                    g0, g1, g2, g3 = splat(dy[j]), splat(dy[j + 1]), splat(dy[j + 2]), splat(dy[j + 3])
                    value = load(x, place, LANES)
                    d0, d1, d2, d3 = fma(value, g0, d0), fma(value, g1, d1), fma(value, g2, d2), fma(value, g3, d3)
                    store(dx, place, LANES, fma(w0, g0, fma(w1, g1, fma(w2, g2, fma(w3, g3, load(dx, place, LANES))))))
                totals = d0, d1, d2, d3
                for j in range(min(4, outputs - o)):
                    prefetch(dweight, (o + j + 4) * inputs + i)
                    store(dweight, (o + j) * inputs + i, inputs - i, totals[j])
