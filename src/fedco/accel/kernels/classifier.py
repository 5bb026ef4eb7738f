"""Dropout's mask, and a linear layer on so few rows that the cost is reading its weights, four rows at a time.

The rows of `x` and `dx` are `pitch` apart, and padded with zeros to whole vectors.
"""

from typing import Any

import numpy as np

from fedco.accel.kernels.matrix import F32
from fedco.accel.kernels.simd import LANES, at, fma, given, load, prefetch, splat, store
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
    """A vector from each of four rows. The last row stands in for those beyond it."""
    return (
        load(weight, o * inputs + i, inputs - i),
        load(weight, min(o + 1, outputs - 1) * inputs + i, inputs - i),
        load(weight, min(o + 2, outputs - 1) * inputs + i, inputs - i),
        load(weight, min(o + 3, outputs - 1) * inputs + i, inputs - i),
    )


@kernel
def forward(rows: int, pitch: int, inputs: int, outputs: int, addresses: Any) -> None:
    """Adds to `sums`: rows × outputs, rounded up to four, × lanes. The caller adds the lanes together."""
    x, weight, sums = at(addresses[0], F32), at(addresses[1], F32), at(addresses[2], F32)
    width = (outputs + 3) // 4 * 4
    for start in range(0, inputs, CHUNK):
        for o in range(0, outputs, 4):
            # Two rows at a time; an odd row is paired with itself.
            for row in range(0, rows, 2):
                a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = splat(0.0)
                for i in range(start, min(start + CHUNK, inputs), LANES):
                    w0, w1, w2, w3 = _weights(weight, o, i, outputs, inputs)
                    a = load(x, row * pitch + i, LANES)
                    b = load(x, min(row + 1, rows - 1) * pitch + i, LANES)
                    prefetch(weight, (o + 4 + row // 2 % 4) * inputs + i)
                    a0, a1, a2, a3 = fma(a, w0, a0), fma(a, w1, a1), fma(a, w2, a2), fma(a, w3, a3)
                    b0, b1, b2, b3 = fma(b, w0, b0), fma(b, w1, b1), fma(b, w2, b2), fma(b, w3, b3)
                totals = a0, a1, a2, a3, b0, b1, b2, b3
                for j in range(8 if row + 1 < rows else 4):
                    place = ((row + j // 4) * width + o + j % 4) * LANES
                    store(sums, place, LANES, load(sums, place, LANES) + totals[j])


@kernel
def backward(rows: int, pitch: int, inputs: int, outputs: int, addresses: Any) -> None:
    """Adds to `dx`, unless that is null. The rows of `dy` are padded to a multiple of four."""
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
                    if given(dx):
                        store(
                            dx, place, LANES, fma(w0, g0, fma(w1, g1, fma(w2, g2, fma(w3, g3, load(dx, place, LANES)))))
                        )
                totals = d0, d1, d2, d3
                for j in range(min(4, outputs - o)):
                    prefetch(weight, (o + j + 4) * inputs + i)
                    prefetch(dweight, (o + j + 4) * inputs + i)
                    store(dweight, (o + j) * inputs + i, inputs - i, totals[j])
